"""What is known of each operator family without looking at a tensor."""

from dataclasses import dataclass
from typing import Literal

from harness.formats.definition import Definition, TensorSpec

FamilyName = Literal["default", "gdn", "low-bit", "sparse-attention", "indexer", "sampling"]

_SPARSE_ATTENTION = (
    "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps1",
    "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64",
)
_GDN_INPUTS = {"q", "k", "v", "A_log", "a", "dt_bias", "b"}


@dataclass(frozen=True)
class Traits:
    family: FamilyName = "default"
    error_limit: float = 0.02  # five bf16 roundings of every element, all in the same direction
    dense: bool = False  # every byte of every input must be read


def traits_of(definition: Definition) -> Traits:
    """Special judges are chosen by name, as the official ones are."""
    if definition.op_type == "sampling" and "probs" in definition.inputs:
        return Traits("sampling")
    if "moe_fp8_block_scale" in definition.name:
        return Traits("low-bit", error_limit=0.1)  # one e4m3 rounding of the activations alone costs 0.027
    if definition.name in _SPARSE_ATTENTION:
        return Traits("sparse-attention")
    if definition.name.startswith("dsa_topk_indexer"):
        return Traits("indexer")
    if definition.op_type == "gdn" and _is_gdn(definition):
        return Traits("gdn", dense=True)
    if definition.op_type == "moe":
        return Traits(error_limit=0.1)
    return Traits(dense=definition.op_type in ("gemm", "rmsnorm"))


def row_axes(spec: TensorSpec) -> int:
    """How many leading axes number an output's rows: its tokens, or the heads of each state."""
    shape = spec.shape or []
    return 2 if len(shape) > 2 and (shape[1] == "seq_len" or is_state(spec)) else min(len(shape), 1)


def is_state(spec: TensorSpec) -> bool:
    """A square matrix per sequence and head, as a linear-attention state is."""
    shape = spec.shape or []
    return len(shape) == 4 and shape[2] == shape[3]


def _is_gdn(definition: Definition) -> bool:
    """Whether the tensors are named and laid out as the family's rules assume."""
    inputs, outputs = definition.inputs, list(definition.outputs.values())
    if not inputs.keys() >= _GDN_INPUTS or len(outputs) != 2 or not is_state(outputs[1]):
        return False
    state = inputs.get("state") or inputs.get("initial_state")
    rank = 3 if "cu_seqlens" in inputs else 4
    ranks = [len(spec.shape or []) for spec in (inputs["q"], inputs["k"], inputs["v"], outputs[0])]
    return state is not None and is_state(state) and set(ranks) == {rank} and "k_last" in definition.name
