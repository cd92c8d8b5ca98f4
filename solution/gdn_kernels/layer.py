"""Where a pickled layer or cache may look for its class."""

from harness_kernels.gdn.layer import GatedDeltaNet, LayerCache

__all__ = ["GatedDeltaNet", "LayerCache"]
