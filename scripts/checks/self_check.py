"""Make a dataset in which every definition's reference is entered as a solution to it.

    python -m scripts.checks.self_check DATASET OUT
    harness evaluate OUT/solutions/*.json --dataset OUT --iterations 3 --warmup 0

Each definition gets one small workload of two sequences, with valid page tables and lengths. A judge
that fails one of these is wrong. The solutions also run on DATASET's own workloads.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from harness.dataset.load import open_dataset
from harness.judge.tensors import torch_dtype
from harness.schema.definition import Definition

SIZES = {"len_indptr": 3, "len_cu_seqlens": 3, "total_q": 4, "total_seq_len": 4, "total_kv": 5}
SIZES |= {"num_kv_indices": 5, "num_pages": 70, "max_num_pages": 34}  # any other var axis is 2
SCALARS = {"sm_scale": 0.1, "scale": 0.1, "local_expert_offset": 32, "routed_scaling_factor": 2.5}


def stored_input(definition: Definition, name: str, shape: tuple[int, ...]) -> torch.Tensor | None:
    """A value for each input that a random draw would get wrong."""
    fixed = {
        "qo_indptr": [0, 1, 4],
        "cu_seqlens": [0, 1, 4],
        "kv_indptr": [0, 2, 5],
        "kv_indices": [7, 3, 0, 9, 4],
        "kv_last_page_len": [1, 1],
        "seq_lens": [2150, 70],
        "top_k": [3, 20],
        "top_p": [0.9, 0.95],
    }
    if name in fixed:
        return torch.tensor(fixed[name])
    if name == "block_table":
        return torch.randperm(SIZES["num_pages"])[: shape[0] * shape[1]].view(shape)
    if name == "sparse_indices":
        return torch.nn.functional.pad(torch.randperm(60).view(2, 30), (0, shape[1] - 30), value=-1)
    if name == "probs":  # thirty likely tokens, so that a few thousand samples settle the verdict
        return (
            torch.zeros(shape)
            .scatter(1, torch.randperm(shape[1])[:60].view(2, 30), 14.0)
            .add(torch.rand(shape) / 4)
            .softmax(dim=1)
        )
    if name == "k" and definition.op_type == "gdn":
        return torch.nn.functional.normalize(torch.randn(shape), dim=-1)
    return None


def write(definition: Definition, out: Path) -> None:
    name = definition.name
    axes = {axis: SIZES.get(axis, 2) for axis in definition.var_axes}
    inputs: dict[str, object] = {}
    tensors = {}
    for key, spec in definition.inputs.items():
        if key in SCALARS:
            inputs[key] = {"type": "scalar", "value": SCALARS[key]}
        elif (value := stored_input(definition, key, definition.shape_of(spec, axes) or ())) is not None:
            tensors[key] = value.to(torch_dtype(spec.dtype)).contiguous()
            inputs[key] = {"type": "safetensors", "path": f"blob/{name}.safetensors", "tensor_key": key}
    save_file(tensors, out / "blob" / f"{name}.safetensors")
    workload = {"definition": name, "workload": {"uuid": name, "axes": axes, "inputs": inputs}}
    spec_of_build = {
        "language": "python",
        "target_hardware": ["cuda"],
        "entry_point": "main.py::run",
        "destination_passing_style": False,
    }
    sources = [{"path": "main.py", "content": definition.reference}]
    solution = {
        "name": f"{name}_reference",
        "definition": name,
        "author": "reference",
        "spec": spec_of_build,
        "sources": sources,
    }
    (out / "definitions" / f"{name}.json").write_text(definition.model_dump_json())
    (out / "workloads" / f"{name}.jsonl").write_text(json.dumps(workload) + "\n")
    (out / "solutions" / f"{name}.json").write_text(json.dumps(solution))


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    out = Path(sys.argv[2])
    for part in ("definitions", "workloads", "solutions", "blob"):
        (out / part).mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for definition in open_dataset(sys.argv[1]).definitions.values():
        write(definition, out)


if __name__ == "__main__":
    main()
