"""What the reference returns, for a definition that declares no outputs yet."""

from torch import Tensor, as_tensor

from harness.engine.referee.run import Run
from harness.judge.tensors import dtype_name, is_host_value
from harness.schema.result import Outcome, ReferenceReport, Returned

_NUMBERS = {bool: "bool", int: "int64", float: "float32"}


def probe(run: Run) -> Outcome:
    returned = run.reference.returned(run.maker.trial(0))
    values = list(returned) if isinstance(returned, tuple | list) and returned else [returned]
    return Outcome(
        reference=ReferenceReport(
            verdict="pass", stands_alone=run.reference.stands_alone, returned=list(map(_form, values))
        )
    )


def _form(value: object) -> Returned:
    if type(value) in _NUMBERS:
        return Returned(dtype=_NUMBERS[type(value)], shape=None)
    if not isinstance(value, Tensor) and not is_host_value(value):
        return Returned(dtype="None" if value is None else f"a {type(value).__name__}", shape=None)
    tensor = as_tensor(value)
    return Returned(dtype=dtype_name(tensor.dtype).removesuffix("fn_x2"), shape=list(tensor.shape))
