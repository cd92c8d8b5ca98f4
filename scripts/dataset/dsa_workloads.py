"""The sparse attention and indexer workloads that make_dataset.py writes."""

from dataclasses import dataclass

import numpy as np
import torch

from scripts.dataset.dsa_definitions import ATTENTION, INDEXER, PAGE_SIZE, TOP_K

SCALARS = {"sm_scale": 0.1352337788608801}  # DeepSeek-V3.2's


@dataclass(frozen=True)
class Case:
    definition: str
    lengths: tuple[int, ...]  # each token's valid indices, or each sequence's tokens
    pages: int
    scattered: bool = False  # padding stands among the valid indices


BUNDLED = [
    Case(ATTENTION, (2, 70), pages=4),
    Case(ATTENTION, (6,), pages=2, scattered=True),
    Case(INDEXER, (1, 64, 130), pages=12),
    Case(INDEXER, (17, 2200), pages=72),
]


def full_suite(seed: int) -> list[Case]:
    """Most rows are short and one is long, as in the contest; then all are long, as at a long context."""
    rng = np.random.default_rng(seed)

    def ragged(count: int, longest: int) -> tuple[int, ...]:
        short = np.minimum(rng.lognormal(4, 1.3, count - 1).astype(int) + 1, min(longest, TOP_K))
        return tuple(rng.permutation([longest, *short]).tolist())

    return [
        *(Case(ATTENTION, ragged(*size), 8192) for size in ((1, 8), (2, 60), (2, 300), (8, 1000), (8, 2048))),
        *(Case(INDEXER, ragged(*size), 12288) for size in ((2, 90), (16, 2000), (16, 2500), (30, 5500))),
        *(Case(ATTENTION, (TOP_K,) * tokens, 8192) for tokens in (8, 64)),
        *(Case(INDEXER, (length,) * batch, 12288) for batch, length in ((8, 32768), (64, 8192))),
    ]


def draw(case: Case, rng: np.random.Generator) -> tuple[dict[str, int], dict[str, torch.Tensor]]:
    """The case's axes and stored tensors. Queries and caches are left to the judge's random draw."""
    count = len(case.lengths)
    if case.definition == ATTENTION:
        indices = np.full((count, TOP_K), -1, dtype=np.int32)
        for row, length in zip(indices, case.lengths, strict=True):
            row[:length] = rng.choice(case.pages * PAGE_SIZE, length, replace=False)
            if case.scattered:
                rng.shuffle(row)
        return {"num_tokens": count, "num_pages": case.pages}, {"sparse_indices": torch.from_numpy(indices)}
    columns = -(-max(case.lengths) // PAGE_SIZE)
    table = rng.choice(case.pages, (count, columns), replace=False)
    tensors = {"seq_lens": torch.tensor(case.lengths).int(), "block_table": torch.from_numpy(table).int()}
    return {"batch_size": count, "max_num_pages": columns, "num_pages": case.pages}, tensors
