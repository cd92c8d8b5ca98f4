"""Which definitions these are, and valid inputs that their datasets lack."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from harness.families.spec import EdgeOutline, Spec, is_state
from harness.schema.definition import Definition


@dataclass(frozen=True)
class GdnCase:
    lengths: tuple[int, ...]  # of the sequences, for prefill; other operators take only their number
    decay: Literal["mixed", "none", "extreme"] = "mixed"
    repeated_keys: bool = False
    has_state: bool = True
    prefill_only: bool = False
    scale: float = 128**-0.5


EDGE_CASES = {
    "empty-sequences": GdnCase((0, 3, 0, 0, 2, 0), prefill_only=True),
    "all-empty": GdnCase((0,), prefill_only=True),
    "one-token": GdnCase((1, 1, 1)),
    "around-16-and-32": GdnCase((15, 16, 17, 31, 32, 33), prefill_only=True),
    "around-64": GdnCase((63, 64, 65), prefill_only=True),
    "around-128": GdnCase((127, 128, 129), prefill_only=True),
    "no-decay": GdnCase((260,), decay="none"),
    "extreme-decay": GdnCase((33, 65), decay="extreme"),
    "repeated-keys": GdnCase((130,), decay="none", repeated_keys=True),
    "no-initial-state": GdnCase((5, 70), has_state=False),
    "other-scale": GdnCase((7, 66), scale=0.25),
}

_VERIFIED_TOKENS = 4
_INPUTS = {"q", "k", "v", "A_log", "a", "dt_bias", "b"}


def matches(definition: Definition) -> bool:
    """Whether the tensors are named and laid out as the family's rules assume."""
    inputs, outputs = definition.inputs, list(definition.outputs.values())
    if definition.op_type != "gdn" or "k_last" not in definition.name:
        return False
    if not inputs.keys() >= _INPUTS or len(outputs) != 2 or not is_state(outputs[1]):
        return False
    state = inputs.get("state") or inputs.get("initial_state")
    rank = 3 if "cu_seqlens" in inputs else 4
    ranks = [len(spec.shape or []) for spec in (inputs["q"], inputs["k"], inputs["v"], outputs[0])]
    return state is not None and is_state(state) and set(ranks) == {rank}


def edges(definition: Definition) -> Iterator[EdgeOutline]:
    state = definition.inputs.get("state")
    for name, case in EDGE_CASES.items():
        if case.prefill_only and "cu_seqlens" not in definition.inputs:
            continue
        if not case.has_state and not (state and state.optional):
            continue
        count = len(case.lengths)
        sizes = {
            "total_seq_len": sum(case.lengths),
            "num_seqs": count,
            "len_cu_seqlens": count + 1,
            "batch_size": count,
            "seq_len": _VERIFIED_TOKENS,
            "pool_size": count + 1,
        }
        yield name, sizes, {"scale": case.scale}


def complete_axes(definition: Definition, given: Mapping[str, int]) -> dict[str, int]:
    count = given.get("num_seqs", given.get("len_cu_seqlens", 2) - 1)
    batch = given.get("batch_size", 1)
    usual = {"total_seq_len": 128 * count, "num_seqs": count, "len_cu_seqlens": count + 1}
    sizes = usual | {"batch_size": batch, "seq_len": _VERIFIED_TOKENS, "pool_size": batch + 1} | dict(given)
    if count < 1 or sizes["len_cu_seqlens"] != count + 1:
        raise ValueError("num_seqs must be at least 1, and len_cu_seqlens one more")
    if sizes["pool_size"] < batch:
        raise ValueError("each sequence needs a slot of its own, so pool_size must be at least batch_size")
    return sizes


SPEC = Spec(
    matches,
    dense=True,
    edges=edges,
    complete_axes=complete_axes,
    starters={f"gdn_{stage}_qk4_v8_d128_k_last": stage for stage in ("decode", "prefill")},
)
