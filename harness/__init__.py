"""Judge, time, rank and submit GPU kernels for FlashInfer-Bench. Names load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.bench import Bench, evaluate
    from harness.render.report import Report
    from harness.schema.errors import InputError
    from harness.schema.source import Source
    from harness.serving.apply import apply
    from harness.serving.capture import capture
    from harness.serving.operator import operator

__version__ = "0.2.0"
__all__ = ["Bench", "InputError", "Report", "Source", "apply", "capture", "evaluate", "operator"]

_HOMES = {"Bench": "bench", "evaluate": "bench", "InputError": "schema.errors", "Report": "render.report"}
_HOMES |= {"Source": "schema.source"} | {name: f"serving.{name}" for name in ("apply", "capture", "operator")}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"harness.{_HOMES[name]}"), name)
