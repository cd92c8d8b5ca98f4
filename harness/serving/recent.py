"""Recognises a call that is like a recent one, more cheaply than by making its key.

It uses the guards that `torch.compile` uses, which compare type, dtype, device, sizes, strides and
`requires_grad` in one call of C++. They are private to torch: without them, every call is keyed.
"""

from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, is_grad_enabled

from harness.serving.operator import Operator

T = TypeVar("T")
Pick = Callable[[tuple[Any, ...]], tuple[Any, ...]]

_MOST_ALIKE = 4  # calls that differ beyond their first tensor's shape are tried in turn


class Recent(Generic[T]):
    """For calls by position that start with a tensor and otherwise have tensors and numbers."""

    def __init__(self) -> None:
        self._entries: dict[
            tuple[Any, ...], list[tuple[Callable[..., bool], Pick, Pick, object, bool, T]]
        ] = {}

    def find(self, operator: Operator, args: tuple[Any, ...]) -> T | None:
        try:
            alike = self._entries[operator, is_grad_enabled(), args[0].shape, *map(type, args)]
        except (LookupError, AttributeError, RuntimeError):
            return None
        for check, tensors_of, numbers_of, numbers, on_gpu, value in alike:
            if check(*(tensors := tensors_of(args))) and numbers_of(args) == numbers:
                return None if on_gpu and _misaligned(tensors) else value
        return None

    def add(self, operator: Operator, args: tuple[Any, ...], value: T) -> None:
        places = [place for place, x in enumerate(args) if type(x) in (Tensor, torch.nn.Parameter)]
        others = [place for place in range(len(args)) if place not in places]
        if 0 not in places or any(type(args[place]) not in (int, float, bool) for place in others):
            return
        with suppress(ImportError, TypeError, RuntimeError):
            from torch._C._dynamo.guards import TensorGuards

            tensors_of, numbers_of = _picker(places), _picker(others)
            tensors = tensors_of(args)
            on_gpu = any(x.is_cuda for x in tensors)
            check = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
            if not _misaligned(tensors) and check(*tensors):
                alike = self._entries.setdefault(
                    (operator, is_grad_enabled(), args[0].shape, *map(type, args)), []
                )
                if len(alike) < _MOST_ALIKE:
                    alike.append((check, tensors_of, numbers_of, numbers_of(args), on_gpu, value))


def _picker(places: list[int]) -> Pick:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _misaligned(tensors: tuple[Tensor, ...]) -> bool:
    bits = 0
    for x in tensors:
        bits |= x.data_ptr()
    return bits & 15 != 0
