"""The strict verdict, with a second look at outputs that fail on the error limit alone."""

from collections.abc import Callable, Sequence
from itertools import islice

import torch
from torch import Generator, Tensor

from harness.families.tensors import Case, Family
from harness.judge import precision, rounding
from harness.judge.strict import Strict
from harness.model.result import errors_in
from harness.model.settings import Settings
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
        # The general atol and rtol know nothing of an operator's scale. Those that a user gave stand.
        general = all(
            getattr(family.settings, name) == getattr(Settings(), name) for name in ("atol", "rtol")
        )
        doubtful = (*LIMIT_CODES, "mismatch") if family.precision and general else LIMIT_CODES
        if not wrong or any(f.code not in doubtful or f.output not in floats for f in wrong):
            return verdict
        if family.precision:
            return self._by_types(case, outputs, verdict, floats)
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

    def _by_types(
        self, case: Case, outputs: Sequence[Tensor], verdict: Strict, floats: dict[str, int]
    ) -> Strict:
        family = self._family
        if (verdict.max_row_error or 0) > family.coarse_limit or not (probes := self._typed_probes(case)):
            return verdict
        findings = {}
        for finding in verdict.findings:
            if finding.severity == "error":
                index = floats[finding.output or ""]
                own = precision.figures(family.layouts[index], outputs[index], case.expected[index])
                limit = family.settings.error_limit
                finding = precision.reconsider(finding, own, probes.figures[index], limit, tf32=probes.tf32)
            findings[finding.code, finding.output] = finding
        verdict.findings = list(findings.values())
        return verdict

    def _typed_probes(self, case: Case) -> precision.Probes | None:
        """Made once for a case. None if the reference refuses them."""
        if case.typed_probes is None and self._family.precision:
            generator, layouts, runs = self._generator("rounding"), self._family.layouts, []
            try:
                self._reference.outputs(case.inputs)  # so that no table which it keeps is made in a probe
                for number in range(rounding.PROBES):
                    other = precision.OtherRounding(
                        generator, self._family.precision, ties_up=number % 2 == 0
                    )
                    inputs = {
                        n: other.rounded(x) if isinstance(x, Tensor) else x for n, x in case.inputs.items()
                    }
                    with other:
                        moved = self._reference.outputs(inputs)
                    runs.append(list(map(precision.figures, layouts, moved, case.expected)))
            except Failure as failure:
                if failure.verdict == "error":  # too little memory shows nothing about the solution
                    raise
                return None
            figures = [torch.stack(torch.broadcast_tensors(*output)) for output in zip(*runs, strict=True)]
            case.typed_probes = precision.Probes(figures, other.tf32)
        return case.typed_probes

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
