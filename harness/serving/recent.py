"""Recognises a call that is like a recent one, more cheaply than by making its key.

It uses the guards that `torch.compile` uses. One call of C++ compares each tensor's type, dtype, device,
sizes, strides, `requires_grad` and dispatch keys, which show inference mode, tracing and dispatch modes too.
"""

from operator import itemgetter
from typing import Any, Generic, TypeVar

from torch._C._dynamo.guards import TensorGuards

from harness.serving.calls import NUMBERS, TENSORS, torch_state
from harness.serving.operator import Operator

T = TypeVar("T")

_MOST_ALIKE = 4  # calls that differ beyond their first tensor's size are tried in turn


class Recent(Generic[T]):
    """For calls that start with a tensor and otherwise have tensors and numbers."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], list[tuple[Any, ...]]] = {}

    def find(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> T | None:
        try:
            if kwargs:
                args = (*args, *kwargs.values())
                alike = self._entries[operator, len(args), args[0].nbytes, *kwargs]
            else:
                alike = self._entries[operator, len(args), args[0].nbytes]
        except (LookupError, AttributeError, RuntimeError):
            return None
        for tensors_of, same_tensors, same_state, numbers, on_gpu, value in alike:
            for place, number in numbers:
                if (x := args[place]) is not number and (type(x) is not type(number) or x != number):
                    break
            else:
                if same_tensors(*tensors_of(args)) and same_state():
                    return None if on_gpu and _misaligned(tensors_of(args)) else value
        return None

    def add(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], value: T) -> None:
        """The call's tensors are dense."""
        args = (*args, *kwargs.values())
        places = [place for place, x in enumerate(args) if type(x) in TENSORS]
        numbers = [(place, x) for place, x in enumerate(args) if type(x) in NUMBERS]
        if 0 not in places or len(places) + len(numbers) < len(args):
            return
        tensors_of = itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))
        tensors, on_gpu = tensors_of(args), args[0].is_cuda
        alike = self._entries.setdefault((operator, len(args), args[0].nbytes, *kwargs), [])
        if len(alike) < _MOST_ALIKE and not (on_gpu and _misaligned(tensors)):
            guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            alike.append((tensors_of, guards.check, torch_state().check, numbers, on_gpu, value))


def _misaligned(tensors: tuple[Any, ...]) -> bool:
    bits = 0
    for x in tensors:
        bits |= x.data_ptr()
    return bits & 15 != 0
