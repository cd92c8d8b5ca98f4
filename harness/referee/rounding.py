"""The strict verdict, with a second look at outputs that fail on the error limit alone."""

from collections.abc import Callable, Sequence
from itertools import islice

from torch import Generator, Tensor

from harness.families.tensors import Case, Family
from harness.judge import rounding
from harness.judge.strict import Strict
from harness.model.result import errors_in
from harness.process.messages import Failure
from harness.referee.reference import Reference

LIMIT_CODES = ("token-error", "state-error")


class StrictJudge:
    def __init__(self, family: Family, reference: Reference, generator: Callable[[str], Generator]) -> None:
        self._family = family
        self._reference = reference
        self._generator = generator

    def __call__(self, case: Case, outputs: Sequence[Tensor]) -> Strict:
        family = self._family
        verdict = family.strict(case, outputs)
        floats = {
            layout.name: index
            for index, layout in enumerate(family.layouts)
            if case.expected[index].is_floating_point()
        }
        wrong = errors_in(verdict.findings)
        if not wrong or any(f.code not in LIMIT_CODES or f.output not in floats for f in wrong):
            return verdict
        if (verdict.max_row_error or 0) > rounding.CEILING or not (probes := self._probes(case)):
            return verdict
        for place, finding in enumerate(verdict.findings):
            if finding.code in LIMIT_CODES:
                index = floats[finding.output or ""]
                own = rounding.deviation(family.layouts[index], outputs[index], case.expected[index])
                others = [probe[index] for probe in probes]
                verdict.findings[place] = rounding.reconsider(
                    finding, own, others, family.settings.error_limit
                )
        return verdict

    def _probes(self, case: Case) -> list[dict[int, rounding.Deviation]]:
        """Made once for a case, whichever solution needs them. Empty if the reference refuses them."""
        if case.probes is None:
            family = self._family
            pairs = family.rounded(case, self._reference.outputs, self._generator("rounding"))
            try:
                case.probes = [
                    {
                        index: rounding.deviation(layout, moved[index], exact[index])
                        for index, layout in enumerate(family.layouts)
                        if exact[index].numel() and moved[index].shape == case.expected[index].shape
                    }
                    for moved, exact in islice(pairs, rounding.PROBES)
                ]
            except Failure:
                case.probes = []
        return case.probes
