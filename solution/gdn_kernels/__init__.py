"""The public names of `harness_kernels.gdn`."""

from typing import Any

from harness_kernels import gdn

__all__ = gdn.__all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(gdn, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
