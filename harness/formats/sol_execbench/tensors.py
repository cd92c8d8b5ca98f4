"""SOL-ExecBench shapes a random input by its name and description, and compares as `torch.allclose` does."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from harness.families.tensors import Case, Family
from harness.judge import official, strict
from harness.judge.official import Official
from harness.judge.strict import Strict
from harness.judge.tensors import as_numbers, dtype_name, flat_slices
from harness.schema.result import Finding
from harness.schema.workload import Tolerance

_NORM = r".*norm\d*"
_BINARY_MASKS = r"(x|text|aspect_ratio|drop|attention)_mask"
_SAYS_BINARY = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")
_POSITIVE = r"(rstd|std|variance|var)\d*|.*_(rstd|std|var)\d*|.*_variance"
_MATRICES = r"(weight|.*_(weights?|projs?|weight_matrix))\d*"
_DECAYS = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "A_cumsum": (-0.1, 0.0), "g": (-5.0, 0.0)}


class SolFamily(Family):
    def draw(self, name: str, shape: Sequence[int], dtype: torch.dtype, generator: Generator) -> Tensor:
        spec = self.definition.inputs[name]
        if shape and dtype_name(dtype).startswith("float4"):  # drawn as values, and then packed in pairs
            shape = [*shape[:-1], shape[-1] // 2]
        shaped = None
        if spec.shape is not None and dtype.is_floating_point and dtype.itemsize > 1:
            shaped = _by_name(name, (spec.description or "").lower(), tuple(shape), dtype, generator)
        drawn = super().draw(name, shape, dtype, generator) if shaped is None else shaped.to(dtype)
        return drawn.softmax(-1) if (self.definition.op_type, name) == ("sampling", "probs") else drawn

    def diagnose(self, case: Case) -> list[Finding]:
        findings = super().diagnose(case)
        if self._tolerance.allow_negative_inf and self.official(case, case.expected).status == "PASSED":
            return [finding for finding in findings if finding.severity == "error"]
        return findings

    def weaknesses(self, case: Case) -> list[Finding]:
        return []  # its rule rejects an output of zeros

    def official(self, case: Case, outputs: Sequence[Tensor]) -> Official:
        """Every output's form comes first, and the first wrong one ends the trials."""
        verdict, pairs = Official(), list(zip(outputs, case.expected, strict=False))
        for actual, expected in pairs:
            verdict.absorb(official.check_form(actual, expected) or Official())
        for actual, expected in pairs if not verdict.final else ():
            verdict.absorb(self._compared(actual, expected))
        verdict.extra["rule"] = "sol-execbench"
        return verdict

    def strict(self, case: Case, outputs: Sequence[Tensor]) -> Strict:
        verdict, cap = super().strict(case, outputs), self._tolerance.max_error_cap
        if cap is not None and all(finding.severity == "warning" for finding in verdict.findings):
            capped = self.settings.model_copy(update={"atol": cap, "rtol": 0.0, "matched_ratio": 1.0})
            for layout, actual, expected in zip(self.layouts, outputs, case.expected, strict=False):
                found = strict.check_output(layout, actual, expected, capped).findings
                verdict.findings += strict.reworded(
                    [f for f in found if f.code == "mismatch"], "by max_error_cap, "
                )
        return verdict

    @property
    def _tolerance(self) -> Tolerance:
        return self.settings.sol_tolerance or Tolerance()

    def _compared(self, actual: Tensor, expected: Tensor) -> Official:
        settings, tolerance = self.settings, self._tolerance
        count = bad = 0
        absolute = relative = squares = 0.0
        all_zero = True
        for x, y in flat_slices(actual, expected):
            x, y = as_numbers(x), as_numbers(y)
            all_zero &= not x.any()
            if tolerance.allow_negative_inf:
                kept = ~(x.isneginf() & y.isneginf())
                x, y = x[kept], y[kept]
            if not (x.isfinite() & y.isfinite()).all():
                return official.rejected(
                    "INCORRECT_NUMERICAL", math.nan if (x.isnan() | y.isnan()).any() else math.inf
                )
            if x.numel():
                outside, gaps, _ = official.outside_tolerance(x, y, settings)
                count, bad = count + x.numel(), bad + int(outside.sum())
                absolute = max(absolute, gaps.max().item())
                relative = max(
                    relative, (gaps / y.abs().clamp(min=settings.atol)).nan_to_num(0.0).max().item()
                )
                squares += y.double().square().sum().item()
        if all_zero and squares:
            return official.rejected("INCORRECT_NUMERICAL", math.sqrt(squares))
        cap = math.inf if tolerance.max_error_cap is None else tolerance.max_error_cap
        wrong = 1.0 - bad / max(count, 1) < settings.matched_ratio or absolute > cap
        return Official("INCORRECT_NUMERICAL" if wrong else "PASSED", absolute, relative, final=wrong)


def _by_name(
    name: str, description: str, shape: tuple[int, ...], dtype: torch.dtype, generator: Generator
) -> Tensor | None:
    """None for an input that is plain noise. The first rule that fits holds."""
    device = generator.device

    def normal() -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def says(*phrases: str) -> bool:
        return all(phrase in description for phrase in phrases)

    if re.fullmatch(f"{_NORM}_(weight|bias)", name):
        return torch.full(shape, float(name.endswith("weight")), device=device)
    square = len(shape) > 1 and shape[-1] == shape[-2]
    if square and (name in ("attention_mask", "causal_mask") or says("attention mask", "causal")):
        return torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=device).triu(1)
    if re.fullmatch(_BINARY_MASKS, name) or (name.endswith("_mask") and any(map(says, _SAYS_BINARY))):
        return torch.randint(0, 2, shape, generator=generator, device=device)
    if re.fullmatch(r"(cos|sin)(_cached)?|rope_(cos|sin)", name):
        angles = normal().clamp(-math.pi, math.pi)
        return angles.cos() if "cos" in name else angles.sin()
    if re.fullmatch(_POSITIVE, name):
        return normal().abs() + 0.1
    if name in _DECAYS:
        decays = torch.empty(shape, device=device).uniform_(*_DECAYS[name], generator=generator)
        return decays.cumsum(-1) if name == "A_cumsum" else decays
    if re.fullmatch(r"(attn|attention|routing)_weights", name) or says("softmax", "output"):
        return normal().softmax(-1)
    if len(shape) > 1 and re.fullmatch(_MATRICES, name):
        return normal() / math.sqrt(shape[-1] or 1)
    return None


FAMILY = SolFamily
