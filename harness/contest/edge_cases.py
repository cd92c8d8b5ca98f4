"""Valid inputs that the contest's datasets lack. `harness.judge.families.gdn` makes their tensors."""

from dataclasses import dataclass
from typing import Literal

from harness.contest.families import traits_of
from harness.formats.definition import Definition
from harness.formats.workload import ScalarInput, Workload


@dataclass(frozen=True)
class EdgeCase:
    lengths: tuple[int, ...]  # of the sequences, for prefill; other operators take only their number
    decay: Literal["mixed", "none", "extreme"] = "mixed"
    repeated_keys: bool = False
    has_state: bool = True
    prefill_only: bool = False


EDGE_CASES = {
    "empty-sequences": EdgeCase((0, 3, 0, 0, 2, 0), prefill_only=True),
    "all-empty": EdgeCase((0,), prefill_only=True),
    "one-token": EdgeCase((1, 1, 1)),
    "around-16-and-32": EdgeCase((15, 16, 17, 31, 32, 33), prefill_only=True),
    "around-64": EdgeCase((63, 64, 65), prefill_only=True),
    "around-128": EdgeCase((127, 128, 129), prefill_only=True),
    "no-decay": EdgeCase((260,), decay="none"),
    "extreme-decay": EdgeCase((33, 65), decay="extreme"),
    "repeated-keys": EdgeCase((130,), decay="none", repeated_keys=True),
    "no-initial-state": EdgeCase((5, 70), has_state=False),
}

_VERIFIED_TOKENS = 4


def edge_workloads(definition: Definition) -> dict[str, Workload]:
    """By case name. Empty for a family that has none."""
    if traits_of(definition).family != "gdn":
        return {}
    state = definition.inputs.get("state")
    workloads = {}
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
        if sizes.keys() >= set(definition.var_axes):
            axes = {axis: sizes[axis] for axis in definition.var_axes}
            inputs = {"scale": ScalarInput(value=128**-0.5)} if "scale" in definition.inputs else {}
            workloads[name] = Workload.model_validate(
                {"uuid": f"edge-{name}", "axes": axes, "inputs": inputs}
            )
    return workloads
