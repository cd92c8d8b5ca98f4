import math
import re
from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from harness.families.moe.spec import EDGE_CASES, LOW_BIT
from harness.families.tensors import Case, Family
from harness.judge.official import Official, judge_outputs
from harness.judge.strict import Strict, check_form
from harness.judge.tensors import Inputs
from harness.model.result import Finding, errors_in

_GROUPED_ROUTING = re.compile(r"ds_routing_topk(\d+)_ng(\d+)_kg(\d+)")
_TIE = 4 * torch.finfo(torch.float32).eps  # as a share of the score; a fast sigmoid is off by less


class MixtureOfExperts(Family):
    multipliers = ("routed_scaling_factor",)

    def edge_inputs(self, name: str, inputs: Inputs, generator: Generator) -> Inputs:
        """Experts are chosen by sigmoid(logit) + bias, so a bias above 1 settles the choice."""
        drawn, routing = Case(inputs, []), EDGE_CASES[name].routing
        logits, bias = drawn.tensor("routing_logits").clone(), drawn.tensor("routing_bias") / 64
        first = int(inputs["local_expert_offset"] or 0)
        local = slice(first, first + self.definition.bind({})["num_local_experts"])
        if routing == "mixed":
            logits[:, local] += 1  # so that every token has work here
        elif routing == "crowded":
            bias[local][:2] += 2
        elif routing == "elsewhere":
            bias[local] -= 2
        else:  # it decides the choice, and must stay out of the weights
            bias[local] += torch.linspace(0, 2, len(bias[local])).to(bias)
        return inputs | {"routing_logits": logits, "routing_bias": bias}

    def official(self, case: Case, outputs: Sequence[Tensor]) -> Official:
        return judge_outputs(
            outputs, case.expected, self.settings, with_ratio=LOW_BIT in self.definition.name
        )

    def strict(self, case: Case, outputs: Sequence[Tensor]) -> Strict:
        """A token whose experts tie has several right outputs, and `torch.topk` promises none of them."""
        verdict, name = super().strict(case, outputs), self.layouts[0].name
        if not errors_in(verdict.findings) or check_form(name, outputs[0], case.expected[0]):
            return verdict
        tied = self._tied_tokens(case)
        # More than the contest's own allowance would leave too little judged.
        if tied is None or not 0 < int(tied.sum()) <= (1 - self.settings.matched_ratio) * len(tied):
            return verdict
        excused = tied[:, None] & outputs[0].isfinite()
        verdict = super().strict(case, [case.expected[0].where(excused, outputs[0]), *outputs[1:]])
        if not errors_in(verdict.findings):
            message = (
                f"{int(tied.sum())} token(s) were not compared: their experts tie, so either may be chosen"
            )
            verdict.findings.append(
                Finding(code="routing-tie", message=message, output=name, severity="warning")
            )
        return verdict

    def bytes_read(self, case: Case) -> int | None:
        return None  # routing decides it

    def _tied_tokens(self, case: Case) -> Tensor | None:
        """[tokens]. DeepSeek keeps the groups whose two best experts score most, and chooses among them."""
        routing = _GROUPED_ROUTING.search(self.definition.name)
        if not routing or not {"routing_logits", "routing_bias"} <= case.inputs.keys():
            return None
        top_k, groups, kept_groups = map(int, routing.groups())
        scores = case.tensor("routing_logits").float().sigmoid() + case.tensor("routing_bias").float()
        grouped = scores.unflatten(1, (groups, -1))
        group_scores = grouped.topk(2).values.sum(dim=2)
        dropped = group_scores < group_scores.topk(kept_groups).values[:, -1:]
        eligible = grouped.masked_fill(dropped[:, :, None], -math.inf).flatten(1)
        return _ties_at(group_scores, kept_groups) | _ties_at(eligible, top_k)


def _ties_at(scores: Tensor, count: int) -> Tensor:
    """Rows in which the last of the best `count` scores is within rounding of the next."""
    if count >= scores.shape[1]:
        return torch.zeros_like(scores[:, 0], dtype=torch.bool)
    last, following = scores.topk(count + 1).values[:, -2:].unbind(dim=1)
    return last - following <= _TIE * last.abs().clamp(min=1)


FAMILY = MixtureOfExperts
