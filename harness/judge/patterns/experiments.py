"""Patterns that show only when the solution or the reference runs on other inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from harness.judge.patterns import values
from harness.judge.patterns.difference import Difference
from harness.judge.rounding import CEILING
from harness.judge.tensors import Inputs, Value
from harness.schema.diagnosis import Pattern

Outputs = Mapping[str, Tensor]
Runner = Callable[[Inputs], Outputs | None]  # None if it refuses those inputs

_DITHER = 0.15  # more than a step of fp8
_SAME_ERROR = 0.4  # the correlation above which an error follows the inputs, as rounding does not


@dataclass(frozen=True)
class Trials:
    inputs: Inputs  # on which the solution was wrong
    solution: Runner
    reference: Runner
    generator: Generator

    def both(self, d: Difference, inputs: Inputs) -> Difference | None:
        expected = self.reference(inputs)
        return _other(d, expected and self.solution(inputs), expected)


def constant(d: Difference, trials: Trials) -> Pattern | None:
    """With a single row, a missing normalisation is a constant factor too. On other values it is another."""
    found = values.constant(d)
    other = found and trials.both(
        d, {name: _changed(x) if _is_float(x) else x for name, x in trials.inputs.items()}
    )
    if not found or not other:
        return found[0] if found else None
    again = values.constant(other)
    same = again and again[0].code == found[0].code and abs(again[1] - found[1]) <= 0.01 * abs(found[1])
    return found[0] if same else None


def ignored_inputs(wrong: Sequence[Difference], trials: Trials) -> list[Pattern]:
    """Inputs that move the reference's output, and leave the solution's as it was."""
    ignored: dict[str, list[str]] = {d.layout.name: [] for d in wrong}
    used = dict.fromkeys(ignored, 0)
    for name, value in _changes(trials.inputs) if wrong else ():
        inputs = trials.inputs | {name: value}
        expected = trials.reference(inputs)
        actual = expected and trials.solution(inputs)
        for d in wrong:
            if not (other := _other(d, actual, expected)):
                continue
            should = replace(d, actual=other.expected).size
            does = replace(other, expected=d.actual).size
            if should > d.settings.error_limit / 2 and does < should / 1000:
                # A kernel may well hard-code a number, so it is named only if its absence is the error.
                if isinstance(value, Tensor) or _is_left_out(d, name, trials):
                    ignored[d.layout.name].append(name)
            elif does:
                used[d.layout.name] += 1
    return [
        d.pattern("ignores-input", f"it does not change with {' or '.join(names)}, though it should")
        for d in wrong
        if (names := ignored[d.layout.name]) and len(names) <= used[d.layout.name] + 1
    ]


def misread_input(wrong: Sequence[Difference], trials: Trials) -> list[Pattern]:
    """The reference gives the solution's output when one input is transposed."""
    for name, x in trials.inputs.items() if wrong else ():
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1 and min(x.shape[-2:]) > 1:
            transposed = x.reshape(*x.shape[:-2], x.shape[-1], x.shape[-2]).mT.contiguous()
            outputs = trials.reference(trials.inputs | {name: transposed}) or {}
            message = f"it is right for {name} with its last two axes transposed, so check those strides"
            explained = [
                d for d in wrong if d.layout.name in outputs and d.explained_by(outputs[d.layout.name])
            ]
            if explained:
                return [d.pattern("permuted", message) for d in explained]
    return []


def precision(wrong: Sequence[Difference], trials: Trials) -> list[Pattern]:
    """Move the inputs a little: wrong maths errs as it did, and rounding errs afresh."""
    small = [d for d in wrong if d.expected.is_floating_point() and not d.ranked and _is_noise(d)]
    if not small or len(small) < len(wrong):
        return []
    inputs = {name: _dithered(x, trials.generator) for name, x in trials.inputs.items()}
    expected = trials.reference(inputs)
    actual = expected and trials.solution(inputs)
    found = []
    for d in small:
        other = _other(d, actual, expected)
        if not other or not d.size / 3 < other.size < d.size * 3:
            return []
        steady = _correlation(d.y / d.scale, other.y / d.scale) > 0.9  # or any error would be a new one
        if not steady or abs(_correlation(d.errors, other.errors)) > _SAME_ERROR:
            return []
        message = (
            f"the error is noise of {d.size:.1e} of the values, and other noise on nearby inputs: "
            "rounding, not wrong maths. Look for a narrow accumulator, operand or intermediate"
        )
        found.append(d.pattern("precision", message))
    return found


def _is_noise(d: Difference) -> bool:
    """Small, and spread over the output."""
    spread = (d.errors.abs() > d.size / 10).float().mean() > 0.4
    return d.y.numel() >= 32 and d.size < CEILING and bool(spread)


def _other(d: Difference, actual: Outputs | None, expected: Outputs | None) -> Difference | None:
    x, y = ((outputs or {}).get(d.layout.name) for outputs in (actual, expected))
    if x is None or y is None or not x.shape == y.shape == d.expected.shape or y.isnan().any():
        return None
    return replace(d, actual=x, expected=y)


def _is_left_out(d: Difference, name: str, trials: Trials) -> bool:
    neutral = (trials.reference(trials.inputs | {name: value}) or {} for value in (1.0, 0.0))
    return any(d.layout.name in outputs and d.explained_by(outputs[d.layout.name]) for outputs in neutral)


def _changes(inputs: Inputs) -> Iterator[tuple[str, Value]]:
    """Another valid value for each input that has one. Indices go last: a wrong one can end a process."""
    for name, x in inputs.items():
        if _is_float(x):
            yield name, _changed(x)
        elif isinstance(x, float):
            yield name, x / 2
    for name, x in inputs.items():
        if isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64) and x.ndim and x.numel() > 1:
            offsets = x.ndim == 1 and x[0] == 0 and (x.diff() >= 0).all()
            if not offsets and x.min() >= 0:
                yield name, x.roll(1, -1)


def _is_float(x: Value) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and "float4" not in str(x.dtype)


def _changed(x: Value) -> Tensor:
    """Its own values, moved on by one and made smaller: signs and bounds that held still do."""
    assert isinstance(x, Tensor)
    return (x.float().roll(1) * 0.75).to(x.dtype)


def _dithered(x: Value, generator: Generator) -> Value:
    if not isinstance(x, Tensor) or not _is_float(x) or x.itemsize == 1:
        return x
    return (x * (1 - _DITHER * torch.rand(x.shape, generator=generator, device=x.device))).to(x.dtype)


def _correlation(a: Tensor, b: Tensor) -> float:
    a, b = (x.nan_to_num(0.0, 0.0, 0.0).flatten() for x in (a, b))
    return torch.cosine_similarity(a, b, dim=0, eps=1e-300).item()
