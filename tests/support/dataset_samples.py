"""A tiny dataset for tests to write and to damage, and a way to run commands on it."""

import json
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from safetensors.numpy import save_file

from harness.frontends.cli.main import cli

REFERENCE = '''\
import torch


def run(x, offsets, scale):
    """Scale the rows."""
    return x * scale + 1  # shifted
'''
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 1234\n"


def definition(**changes):
    return {
        "name": "scale_w8",
        "op_type": "scale",
        "description": "Scales rows, naïvely.",
        "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 8}, "two": {"value": 2}},
        "inputs": {
            "x": {"shape": ["rows", "width"], "dtype": "float32"},
            "offsets": {"shape": ["two"], "dtype": "int32"},
            "scale": {"shape": None, "dtype": "float32"},
        },
        "outputs": {"y": {"shape": ["rows", "width"], "dtype": "float32"}},
        "constraints": ["rows == offsets[-1].item()"],
        "reference": REFERENCE,
    } | changes


def workload(uuid, rows, path=None, name="scale_w8", **inputs):
    path = path or f"./blob/{uuid}.safetensors"
    stored = {key: {"type": "safetensors", "path": path, "tensor_key": key} for key in ("x", "offsets")}
    inputs = stored | {"scale": {"type": "scalar", "value": 0.5}} | inputs
    return {"definition": name, "workload": {"uuid": uuid, "axes": {"rows": rows}, "inputs": inputs}}


def solution(name="mine", body="return x * scale + 1", **changes):
    return {
        "name": name,
        "definition": "scale_w8",
        "author": "us",
        "spec": {
            "language": "python",
            "target_hardware": ["cuda"],
            "entry_point": "main.py::run",
            "destination_passing_style": False,
        },
        "sources": [{"path": "main.py", "content": f"def run(x, offsets, scale):\n    {body}\n"}],
    } | changes


def trace(status="PASSED", **blocks):
    evaluation = {"status": status, "environment": {"hardware": "H100"}, "timestamp": "2026-04-01T00:00:00"}
    blocks = blocks or {"correctness": {"max_absolute_error": 0.1}, "performance": {"latency_ms": 2.0}}
    return workload("aaa", 2) | {"solution": "mine", "evaluation": evaluation | blocks}


def tensors(rows, seed=0):
    x = np.random.default_rng([rows, seed]).standard_normal((rows, 8), dtype=np.float32)
    return {"x": x, "offsets": np.array([0, rows], dtype=np.int32)}


def write(path: Path, content):
    """A list is written as JSONL, a dict of arrays as safetensors, and any other dict as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors" and isinstance(content, dict):
        save_file(content, path)
        return path
    if isinstance(content, list):
        content = "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in content)
    elif isinstance(content, dict):
        content = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_dataset(root: Path, lines=None, **changes):
    """By default: aaa with 2 rows, bbb with 3 and ccc with 40."""
    lines = [workload("aaa", 2), workload("bbb", 3), workload("ccc", 40)] if lines is None else lines
    write(root / "definitions/scale/scale_w8.json", definition(**changes))
    write(root / "workloads/scale/scale_w8.jsonl", lines)
    for line in lines:
        if isinstance(line, dict) and (rows := line["workload"]["axes"].get("rows", 0)) < 1000:
            write(root / f"blob/{line['workload']['uuid']}.safetensors", tensors(rows))
    return root


def harness(*arguments):
    """An exception other than an exit fails the test."""
    return CliRunner().invoke(cli, [str(argument) for argument in arguments], catch_exceptions=False)


def harness_json(*arguments):
    result = harness(*arguments, "--json")
    assert result.stdout, result.stderr

    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return result.exit_code, json.loads(result.stdout, parse_constant=refuse)
