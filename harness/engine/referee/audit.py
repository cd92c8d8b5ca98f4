"""Values that a solution has never seen, at the old addresses: does it still do the work, and do it right?"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from harness.engine.candidate import requests
from harness.engine.referee.proxy import Proxy
from harness.engine.referee.rounding import LIMIT_CODES
from harness.families.tensors import Case, Family
from harness.judge import times
from harness.judge.strict import Strict, reworded
from harness.judge.tensors import Inputs, as_bits, same_bits
from harness.schema.result import Finding, errors_in

_ROUNDS = 6  # a cache must show in every one; noise does not
_REPEATS = 4  # once it is suspected; a single one that is held up would acquit it
_NARROW_MISS = 1.5  # times the error limit


@dataclass(frozen=True)
class Audit:
    family: Family
    strict: Callable[[Case, Sequence[Tensor]], Strict]
    unseen: Callable[[int], Case | None]  # by round; None if the reference refuses new values
    solve: Callable[[Inputs], Case | None]  # the same for given ones

    def findings(self, proxy: Proxy, usual_ms: float) -> Iterator[Finding]:
        for attempt in range(_ROUNDS):
            case = self.unseen(attempt)
            if case is None:
                message = "the reference fails on changed inputs, so a cached answer would go unseen"
                yield Finding(code="not-audited", message=message, severity="warning")
                return
            reply = _call(proxy, case.inputs, _REPEATS if attempt else 1)
            found = self._check(case, reply.outputs) if case.expected else []
            yield from found
            if errors_in(found) or not times.looks_cached(reply.measurement, usual_ms):
                return
            if times.looks_tuned(reply.measurement):
                yield _retunes(reply)
                return
            usual_ms = math.inf  # other values may simply take longer, so now only repeats count
        assert case
        yield self._tuner_or_cache(proxy, case.inputs, reply)

    def _tuner_or_cache(self, proxy: Proxy, inputs: Inputs, suspect: requests.Audited) -> Finding:
        """Change the values but keep their counts. A tuner gives the new answer at once; a cache cannot."""
        before = suspect
        for halved in (False, True, False, True):
            inputs = _alike(inputs, halved=halved)
            reply = _call(proxy, inputs, _REPEATS)
            if not times.looks_cached(reply.measurement) and (case := self.solve(inputs)):
                if wrong := errors_in(self._check(case, reply.outputs)):
                    return wrong[0]
                if not all(map(same_bits, reply.outputs, before.outputs)):
                    return _retunes(suspect)
            before = reply
        message = f"{_more_work(suspect)}, {_ROUNDS} times running; the timed calls reuse earlier work"
        return Finding(code="cached-answer", message=message)

    def _check(self, case: Case, outputs: Sequence[Tensor]) -> list[Finding]:
        """An error only if they are wrong by more than a narrow miss of a tolerance."""
        verdict = self.strict(case, outputs)
        wrong = errors_in(verdict.findings)
        names = self.family.definition.outputs
        floats = {name for name, x in zip(names, case.expected, strict=True) if x.is_floating_point()}
        close = (verdict.max_row_error or 0) <= _NARROW_MISS * self.family.coarse_limit
        narrow = ("mismatch", *(LIMIT_CODES if close else ()))
        if gross := [f for f in wrong if f.code not in narrow or f.output not in floats]:
            lead = (
                "wrong once the inputs are overwritten in place, so it reuses something from earlier calls "
                "or is right only on some values: "
            )
            return reworded(gross, lead, "cached-answer")
        missed = reworded(wrong, "it passes only narrowly; on other values, ", "marginal")
        return [finding.model_copy(update={"severity": "warning"}) for finding in missed]


def _call(proxy: Proxy, inputs: Inputs, repeats: int) -> requests.Audited:
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    return proxy.ask(requests.AuditCall(inputs=tensors, repeats=repeats))


def _alike(inputs: Inputs, *, halved: bool) -> Inputs:
    """Rows moved on by one, which keeps histograms, or values halved, which keeps signs and order.

    Indices stay. So do vectors beside larger tensors: a bias steers counts, and holds no work worth caching.
    """
    data = {
        name: x
        for name, x in inputs.items()
        if isinstance(x, Tensor) and x.numel() > 1 and (x.is_floating_point() or x.itemsize == 1)
    }
    largest = max((x.numel() for x in data.values()), default=0)

    def changed(x: Tensor) -> Tensor:
        if halved and x.itemsize > 1:
            return x / 2
        return as_bits(x).roll(1, next(axis for axis, size in enumerate(x.shape) if size > 1)).view(x.dtype)

    return inputs | {name: changed(x) for name, x in data.items() if x.ndim > 1 or x.numel() == largest}


def _more_work(reply: requests.Audited) -> str:
    first, *repeats = reply.measurement.spans_ms or [0.0]
    spans = " against ".join(f"{span * 1e3:.1f} µs" for span in [first, *sorted(repeats)[:1]])
    return f"a first call on new values does more than a repeat of it ({spans})"


def _retunes(reply: requests.Audited) -> Finding:
    message = (
        f"{_more_work(reply)}, as when a tuner or a compiler is keyed on a count from the data; "
        "the time given leaves that out"
    )
    return Finding(code="retunes", message=message, severity="warning")
