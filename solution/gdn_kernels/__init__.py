"""`harness_kernels.gdn` under a shorter name."""

from harness_kernels.gdn import *  # noqa: F403
from harness_kernels.gdn import __all__ as __all__
from harness_kernels.gdn.flashinfer_paths import register

register(__name__)
