"""Samples must come from the allowed tokens, at the right rates."""

import math
from collections.abc import Sequence
from time import monotonic

import torch
from torch import Generator, Tensor

from harness.families.sampling.spec import EDGE_CASES
from harness.families.tensors import Case, Family, Sampler, weak
from harness.judge import official, strict
from harness.judge.official import Official
from harness.judge.strict import Strict
from harness.judge.tensors import Inputs
from harness.model.result import Finding

_VALIDITY_CALLS = 100
_TILED_ROWS = {"cuda": 10_000, "cpu": 256}
_SAMPLES_PER_ROW = 500_000
_DISTANCE_LIMIT = 0.2
_TOP_P_SLACK = 0.05
_LIKELY_TOKENS = 64  # in an edge case; each is then well within the slack of top-p
_PATIENCE_S = 2.0  # after this, stop as soon as more samples could not change the verdict


class Sampling(Family):
    random = True

    def draw(self, name: str, shape: Sequence[int], dtype: torch.dtype, generator: Generator) -> Tensor:
        values = super().draw(name, shape, dtype, generator)
        return values.softmax(dim=-1) if name == "probs" else values

    def edge_inputs(self, name: str, inputs: Inputs, generator: Generator) -> Inputs:
        edge, probs = EDGE_CASES[name], Case(inputs, []).tensor("probs")
        rows, vocabulary = probs.shape
        count = min(_LIKELY_TOKENS, vocabulary)
        order = torch.randperm(vocabulary, generator=generator, device=probs.device)
        likely = (order.sort().values if edge.at_the_end else order)[-count:]
        shares = torch.linspace(1, 2, count, device=probs.device)
        shares *= (0.99 - edge.peak) / shares.sum()
        shares[-1] += edge.peak
        made: Inputs = {
            "probs": (0.01 * probs.float()).index_add(1, likely, shares.expand(rows, -1)).to(probs)
        }
        filters = {
            "top_k": ([min(k, vocabulary) for k in edge.top_k], vocabulary),
            "top_p": (edge.top_p, 1.0),
        }
        for turn, (key, (values, unused)) in enumerate(filters.items()):
            if key in inputs:
                both = filters.keys() <= inputs.keys()
                chosen = [
                    unused if both and row % 2 != turn else values[row % len(values)] for row in range(rows)
                ]
                old = inputs[key]
                made[key] = old.new_tensor(chosen) if isinstance(old, Tensor) and old.ndim else chosen[0]
        return inputs | made

    def diagnose(self, case: Case) -> list[Finding]:
        return []  # `check_distribution` judges the reference too

    def weaknesses(self, case: Case) -> list[Finding]:
        probs, allowed = case.tensor("probs"), self._allowed(case)
        if not probs.numel():
            return []
        kept = probs.where(allowed, 0)
        if (kept.amax(dim=1) >= (1 - _DISTANCE_LIMIT) * kept.sum(dim=1)).all():
            return [weak(self.layouts[0].name, "the likeliest token passes every time, without any sampling")]
        filters = [name for name in ("top_k", "top_p") if name in case.inputs]
        message = "it filters out nothing, so a solution that ignores it passes; --edge-cases varies it"
        return [weak(name, message) for name in filters] if kept.equal(probs) else []

    def official(self, case: Case, outputs: Sequence[Tensor]) -> Official:
        """The official judge looks at neither shape nor dtype."""
        if outputs[0].is_meta or outputs[0].numel() != case.expected[0].numel():
            return official.rejected(None)
        return (
            official.rejected("INCORRECT_NUMERICAL", math.inf)
            if self._stray(case, outputs[0])
            else Official()
        )

    def strict(self, case: Case, outputs: Sequence[Tensor]) -> Strict:
        finding = strict.check_form(self.layouts[0].name, outputs[0], case.expected[0]) or self._stray(
            case, outputs[0]
        )
        return Strict([finding] if finding else [])

    def check_distribution(
        self, case: Case, sample: Sampler, *, trusted: bool = False
    ) -> tuple[Official, list[Finding]]:
        probs = case.tensor("probs")
        if probs.numel() == 0:
            return Official(), []
        target = probs.double() * self._allowed(case)
        target /= target.sum(dim=1, keepdim=True)
        tiles = max(1, _TILED_ROWS["cpu" if trusted else probs.device.type] // len(probs))
        if not trusted and (
            finding := self._stray(case, torch.cat([x.flatten() for x in sample(1, _VALIDITY_CALLS)]))
        ):
            return official.rejected("INCORRECT_NUMERICAL", math.inf), [finding]
        counts, drawn, start = torch.zeros_like(target), 0, monotonic()
        while drawn < _SAMPLES_PER_ROW:
            calls = (
                max(1, min(drawn, _SAMPLES_PER_ROW - drawn, 20_000) // tiles)
                if monotonic() - start < _PATIENCE_S
                else 1
            )
            tokens = torch.cat([x.flatten() for x in sample(tiles, calls)])
            if finding := self._stray(case, tokens):
                return official.rejected("INCORRECT_NUMERICAL", math.inf), [finding]
            tokens = tokens.long().view(-1, len(probs)).T  # [rows, samples]
            # The tokens that were too frequent so far, tested on new samples, bound the distance from below.
            frequent = counts > target * drawn
            excess = frequent.gather(1, tokens).double().mean(dim=1) - (target * frequent).sum(dim=1)
            counts.scatter_add_(1, tokens, torch.ones_like(tokens, dtype=counts.dtype))
            drawn += tokens.shape[1]
            gaps = (counts / drawn - target).abs()
            distances = gaps.sum(dim=1) / 2
            sure_to_fail = excess.max() - _margin(tokens.shape[1]) > _DISTANCE_LIMIT
            # More samples only shrink the expected distance.
            sure_to_pass = distances.max() + _margin(drawn) <= _DISTANCE_LIMIT
            patient = monotonic() - start < _PATIENCE_S
            if trusted and not sure_to_fail and (sure_to_pass or not patient):
                return Official(), []
            if sure_to_fail or (sure_to_pass and not patient):
                break
        row = int(distances.argmax())
        worst = distances[row].item()
        extra = {"tvd": worst, "tvds_per_batch": distances.tolist(), "samples_per_row": drawn}
        relative = (gaps / (target + 1e-8)).max().item()
        if worst <= _DISTANCE_LIMIT:
            return Official("PASSED", gaps.max().item(), relative, extra), []
        message = (
            f"row {row}'s samples are at a total variation distance of {worst:.2f} from the allowed "
            f"distribution, after {drawn} draws; the limit is {_DISTANCE_LIMIT}"
        )
        finding = Finding(code="wrong-distribution", message=message, output=self.layouts[0].name, token=row)
        return Official("INCORRECT_NUMERICAL", gaps.max().item(), relative, extra), [finding]

    def _allowed(self, case: Case) -> Tensor:
        """[rows, vocabulary]. The definition's name picks the filters; both see the unfiltered row."""
        if self._mask is not None and self._mask[0] is case:
            return self._mask[1]
        probs = case.tensor("probs")
        ordered, order = probs.sort(dim=1, descending=True)
        allowed = torch.ones_like(probs, dtype=torch.bool)

        def parameter(name: str) -> Tensor:
            return torch.as_tensor(case.inputs[name], device=probs.device).expand(len(probs))[:, None]

        name = self.definition.name
        if "top_k" in name:
            k = parameter("top_k").long()
            pivot = ordered.gather(1, (k - 1).clamp(0, probs.shape[1] - 1))
            allowed &= (probs >= pivot) | (k <= 0)
        if "top_k_top_p" in name or ("top_p" in name and "top_k" not in name):
            p = parameter("top_p").double()
            nucleus = ordered.cumsum(dim=1) <= (p + _TOP_P_SLACK).to(ordered.dtype)
            nucleus[:, 0] = True
            allowed &= torch.zeros_like(allowed).scatter(1, order, nucleus) | (p <= 0) | (p >= 1)
        self._mask = (case, allowed)
        return allowed

    _mask: tuple[Case, Tensor] | None = None

    def _stray(self, case: Case, samples: Tensor) -> Finding | None:
        """The first sample that is out of range or filtered out."""
        allowed = self._allowed(case)
        tokens = samples.flatten().long()
        if not len(allowed):
            return None
        rows = torch.arange(len(tokens), device=tokens.device) % len(allowed)
        in_range = (tokens >= 0) & (tokens < allowed.shape[1])
        bad = ~(in_range & allowed[rows, tokens.where(in_range, 0)])
        if not bad.any():
            return None
        index = int(bad.int().argmax())
        row, token = int(rows[index]), int(tokens[index])
        why = "which the filter excludes" if in_range[index] else "which is outside the vocabulary"
        message = f"row {row} sampled token {token}, {why}"
        return Finding(
            code="bad-sample", message=message, output=self.layouts[0].name, token=row, actual=token
        )


def _margin(samples: int) -> float:
    """Hoeffding's one-in-a-million deviation for this many samples, plus that of the full test."""
    return sum(math.sqrt(math.log(1e6) / (2 * n)) for n in (samples, _SAMPLES_PER_ROW))


FAMILY = Sampling
