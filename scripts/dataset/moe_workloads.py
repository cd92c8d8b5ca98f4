"""The mixture-of-experts workloads that make_dataset.py writes."""

from dataclasses import dataclass

import numpy as np
import torch

from harness.schema.contest import MOE, SMALL_MOE
from scripts.dataset.moe_definitions import EXPERTS

_OFFSET = 64
SCALARS = {"local_expert_offset": _OFFSET, "routed_scaling_factor": 2.5}  # the factor is DeepSeek-V3's


@dataclass(frozen=True)
class Case:
    definition: str
    tokens: int
    favoured: tuple[float, ...] = ()  # added to the logits of the first local experts


BUNDLED = [Case(SMALL_MOE, 1, (0, 0, 4)), Case(SMALL_MOE, 7, (2, 0, 0, 2))]


def full_suite(seed: int) -> list[Case]:
    """From decode to prefill under an even load, and then with a few experts in demand."""
    return [
        *(Case(MOE, tokens) for tokens in (8, 16, 64, 1024, 12288)),
        *(Case(MOE, tokens, (4, 3, 2, 2, 1, 1)) for tokens in (1, 64, 4096)),
    ]


def draw(case: Case, rng: np.random.Generator) -> tuple[dict[str, int], dict[str, torch.Tensor]]:
    """The case's axes and its routing. Tokens, weights and scales are left to the judge's random draw."""
    logits, bias = rng.normal(size=(case.tokens, EXPERTS)), rng.normal(scale=0.01, size=EXPERTS)
    logits[:, _OFFSET : _OFFSET + len(case.favoured)] += case.favoured
    tensors = {"routing_logits": torch.tensor(logits).float(), "routing_bias": torch.tensor(bias).bfloat16()}
    return {"seq_len": case.tokens}, tensors
