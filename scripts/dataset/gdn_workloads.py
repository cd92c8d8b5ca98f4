"""The Gated DeltaNet workloads that make_dataset.py writes."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from scripts.dataset.gdn_definitions import DECODE, HEAD_SIZE, KEY_HEADS, MTP, PREFILL, VALUE_HEADS

SCALARS = {"scale": HEAD_SIZE**-0.5}

# The range of exp(A_log) over the heads. A token keeps about 0.999, 0.9 and 0.01 of the state.
DECAY_RATES = {"weak": (5e-4, 2e-3), "mixed": (1e-2, 1.0), "strong": (3.0, 12.0)}


@dataclass(frozen=True)
class Case:
    definition: str
    lengths: tuple[int, ...]  # tokens of each request
    decay: str = "mixed"
    # Short queries keep every output below 0.01, where an absolute tolerance accepts zeros.
    query_norm: float = 1.0
    # A state takes 512 KiB a request, so most are left to the judge's random draw.
    stored_state: bool = False


BUNDLED = [
    Case(DECODE, (1,), "weak", stored_state=True),
    Case(DECODE, (1,) * 2, "strong"),
    Case(DECODE, (1,) * 3, query_norm=0.01),
    Case(PREFILL, (6,), "strong", stored_state=True),
    Case(PREFILL, (24,), query_norm=0.01),
    Case(PREFILL, (5, 70, 1), "weak"),
    Case(MTP, (4,), "weak"),
    Case(MTP, (2, 2), "strong"),
]


def full_suite(seed: int) -> list[Case]:
    rng = np.random.default_rng(seed)

    def ragged(total: int, count: int) -> tuple[int, ...]:
        cuts = np.sort(rng.choice(np.arange(1, total), count - 1, replace=False))
        return tuple(np.diff([0, *cuts, total]).tolist())

    packed = [(8, 1), (40, 1), (140, 1), (400, 3), (1024, 4), (2048, 1), (4096, 16), (8192, 1), (8192, 48)]
    return [
        *(Case(DECODE, (1,) * batch) for batch in (1, 4, 8, 16, 32, 48, 64)),
        Case(DECODE, (1,) * 16, "weak", query_norm=0.01),
        Case(DECODE, (1,) * 16, "strong"),
        *(Case(PREFILL, ragged(total, count)) for total, count in packed),
        Case(PREFILL, ragged(8192, 4), "weak"),
        Case(PREFILL, ragged(8192, 20), "strong"),
        Case(PREFILL, ragged(1024, 2), query_norm=0.01),
        *(Case(MTP, (tokens,) * batch) for batch, tokens in ((1, 4), (4, 2), (16, 4), (32, 8), (64, 4))),
    ]


def draw(case: Case, rng: np.random.Generator) -> tuple[dict[str, int], dict[str, torch.Tensor]]:
    """The case's axes and stored tensors. NumPy draws them, since torch's values depend on the processor."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.from_numpy(rng.standard_normal(shape))

    def unit(*shape: int) -> torch.Tensor:
        return torch.nn.functional.normalize(normal(*shape), dim=-1)

    count, total = len(case.lengths), sum(case.lengths)
    tokens = (total,) if case.definition == PREFILL else (count, case.lengths[0])
    slowest, fastest = np.log(DECAY_RATES[case.decay])
    tensors = {
        "q": (case.query_norm * unit(*tokens, KEY_HEADS, HEAD_SIZE)).bfloat16(),
        "k": unit(*tokens, KEY_HEADS, HEAD_SIZE).bfloat16(),
        "v": normal(*tokens, VALUE_HEADS, HEAD_SIZE).bfloat16(),
        "A_log": torch.from_numpy(rng.uniform(slowest, fastest, VALUE_HEADS)).float(),
        "a": normal(*tokens, VALUE_HEADS).bfloat16(),
        "dt_bias": 0.5 * normal(VALUE_HEADS).float(),
        "b": normal(*tokens, VALUE_HEADS).bfloat16(),
    }
    if case.stored_state:
        tensors["state"] = 0.25 * normal(count, VALUE_HEADS, HEAD_SIZE, HEAD_SIZE).float()
    if case.definition == PREFILL:
        tensors["cu_seqlens"] = torch.tensor([0, *accumulate(case.lengths)])
        return {"total_seq_len": total, "num_seqs": count, "len_cu_seqlens": count + 1}, tensors
    if case.definition == MTP:
        # No request sits in the slot of its own row, so a kernel that confuses the two fails.
        slots = (np.arange(count) + rng.integers(1, count + 1)) % (count + 1)
        tensors["initial_state_indices"] = torch.from_numpy(slots).int()
        return {"batch_size": count, "seq_len": tokens[-1], "pool_size": count + 1}, tensors
    return {"batch_size": count}, tensors
