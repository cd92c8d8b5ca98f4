"""Which definitions these are, and valid inputs that their datasets lack."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from harness.families.spec import EdgeOutline, Spec
from harness.schema.definition import Definition

_PAGE_SIZE = 64
_COLUMNS = 64  # twice what top-k can hold, so that tokens have to be scored
_MOST_PAGES = 12_000  # about the contest's


@dataclass(frozen=True)
class IndexerCase:
    lengths: tuple[int, ...]
    scores: Literal["mixed", "negative", "tied"] = "mixed"
    spare_columns: int = 0  # of the page table, beyond what the longest row needs


EDGE_CASES = {
    "empty-rows": IndexerCase((0, 3, 0, 0, 2100, 0)),
    "around-a-page": IndexerCase((1, 63, 64, 65)),
    "around-top-k": IndexerCase((2047, 2048, 2049)),
    "wide-table": IndexerCase((5, 700), spare_columns=200),
    "several-long-rows": IndexerCase((2200, 7, 8300, 2500)),
    "negative-scores": IndexerCase((2300,), scores="negative"),
    "ties-at-the-cut": IndexerCase((2600, 2600), scores="tied"),
    "many-rows": IndexerCase((3, 70, 1) * 50 + (2060,)),
}


def edges(definition: Definition) -> Iterator[EdgeOutline]:
    for name, case in EDGE_CASES.items():
        columns = -(-max(case.lengths) // _PAGE_SIZE) + case.spare_columns
        sizes = {"batch_size": len(case.lengths), "max_num_pages": columns, "num_pages": 2 * columns}
        if definition.name.endswith("topk2048_ps64"):
            yield name, sizes, {}


def complete_axes(definition: Definition, given: Mapping[str, int]) -> dict[str, int]:
    batch = given.get("batch_size", 1)
    columns = given.get("max_num_pages", min(_COLUMNS, given.get("num_pages", _COLUMNS)))
    pages = given.get("num_pages", max(min(batch * columns, _MOST_PAGES), 2 * columns))
    if not 0 < columns <= pages:
        raise ValueError("a sequence has no page twice, so max_num_pages must be from 1 to num_pages")
    return {**given, "batch_size": batch, "max_num_pages": columns, "num_pages": pages}


SPEC = Spec(
    lambda definition: definition.name.startswith("dsa_topk_indexer"),
    counts_reads=True,
    edges=edges,
    complete_axes=complete_axes,
    starters={"dsa_topk_indexer_fp8_h64_d128_topk2048_ps64": "indexer"},
)
