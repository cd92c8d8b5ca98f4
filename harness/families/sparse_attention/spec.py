"""Which definitions these are, and valid inputs that their datasets lack."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from harness.families.spec import EdgeOutline, Spec
from harness.schema.definition import Definition

_NAMES = (
    "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps1",
    "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64",
)
_CACHE_ROWS = 2560
_MOST_CACHE_ROWS = 2**19  # about the contest's


@dataclass(frozen=True)
class AttentionCase:
    counts: tuple[int, ...]  # of each token's valid indices
    placed: Literal["first", "last", "anywhere"] = "first"
    distinct: int = _CACHE_ROWS  # rows that a token's indices are drawn from
    score_offset: float = 0  # added to every score of even heads, and taken from those of odd ones


EDGE_CASES = {
    "empty-rows": AttentionCase((0, 5, 0, 70, 0)),
    "around-32-and-64": AttentionCase((1, 31, 32, 33, 63, 64, 65)),
    "full-rows": AttentionCase((2048, 2047)),
    "padding-first": AttentionCase((1, 40, 130), placed="last"),
    "padding-anywhere": AttentionCase((3, 300), placed="anywhere"),
    "repeated-indices": AttentionCase((9, 200), distinct=4),
    "large-scores": AttentionCase((20, 150), score_offset=120),
    "many-tokens": AttentionCase((3, 1, 2) * 50),
}


def edges(definition: Definition) -> Iterator[EdgeOutline]:
    pages = _CACHE_ROWS // _page_size(definition)
    for name, case in EDGE_CASES.items():
        sizes = {"num_tokens": len(case.counts), "num_pages": pages}
        yield name, sizes, {"sm_scale": 0.125}


def complete_axes(definition: Definition, given: Mapping[str, int]) -> dict[str, int]:
    tokens = given.get("num_tokens", 1)
    rows = min(max(2048 * tokens, _CACHE_ROWS), _MOST_CACHE_ROWS)
    if given.get("num_pages") == 0:
        raise ValueError("num_pages must be at least 1")
    return {"num_tokens": tokens, "num_pages": rows // _page_size(definition), **given}


def _page_size(definition: Definition) -> int:
    return 1 if definition.name.endswith("ps1") else 64


SPEC = Spec(
    lambda definition: definition.name in _NAMES,
    counts_reads=True,
    edges=edges,
    complete_axes=complete_axes,
    starters={"dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64": "attention"},
)
