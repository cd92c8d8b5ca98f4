"""The bundled definitions, workloads and the decode and verification entries."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gdn_oracle as oracle
from harness_kernels.gdn import decode_entry, mtp_entry

ROOT = Path(__file__).parents[2]
NAMES = {stage: f"gdn_{stage}_qk4_v8_d128_k_last" for stage in ("decode", "prefill", "mtp")}


def definition_of(stage, root=ROOT):
    return json.loads((root / f"definitions/gdn/{NAMES[stage]}.json").read_text())


def reference_of(stage, root=ROOT):
    scope = {}
    exec(definition_of(stage, root)["reference"], scope)
    return scope["run"]


def workloads_of(stage):
    """Each bundled workload's arguments, by name."""
    definition = definition_of(stage)
    generator = torch.Generator().manual_seed(0)
    for line in (ROOT / f"workloads/gdn/{NAMES[stage]}.jsonl").read_text().splitlines():
        workload = json.loads(line)["workload"]
        axes = {name: axis.get("value") for name, axis in definition["axes"].items()} | workload["axes"]
        arguments = {}
        for name, declared in definition["inputs"].items():
            spec = workload["inputs"][name]
            if spec["type"] == "scalar":
                arguments[name] = spec["value"]
                continue
            shape = [axes[axis] for axis in declared["shape"]]
            if spec["type"] == "random":
                tensor = torch.randn(shape, generator=generator)
            else:
                tensor = load_file(ROOT / spec["path"])[spec["tensor_key"]]
            assert (list(tensor.shape), tensor.dtype) == (shape, getattr(torch, declared["dtype"]))
            arguments[name] = tensor.to(oracle.DEVICE)
        yield arguments


def make_dataset(*arguments):
    command = [sys.executable, "-m", "scripts.dataset.make_dataset", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_script_reproduces_the_bundled_files_and_overwrites_no_other_dataset(tmp_path):
    assert make_dataset(tmp_path).returncode == 0

    def files(root):
        found = (path for name in ("definitions", "workloads", "blob") for path in (root / name).rglob("*.*"))
        return {path.relative_to(root): path.read_bytes() for path in found}

    assert files(tmp_path) == files(ROOT)
    assert sum(map(len, files(ROOT).values())) < 3_000_000
    again = make_dataset(tmp_path, "--seed", "1")
    assert again.returncode == 2
    assert "not an empty folder" in again.stderr


@pytest.mark.parametrize("stage", ["decode", "prefill"])
def test_references_follow_the_recurrence_and_one_workload_has_tiny_outputs(stage):
    largest = []
    for arguments in workloads_of(stage):
        output, state = reference_of(stage)(*arguments.values())
        expected, expected_state = getattr(oracle, stage)(*arguments.values())
        assert oracle.relative_error(output, expected) < 3e-3
        assert oracle.relative_error(state, expected_state.view_as(state)) < 1e-5
        assert (arguments["k"].float().norm(dim=-1) - 1).abs().max() < 0.01
        largest.append(output.abs().max())
    assert min(largest) < 0.01 < max(largest)


@pytest.mark.parametrize("stage", ["decode", "prefill"])
def test_definitions_match_the_contest(stage, real_records):
    contest = real_records / "contest-march"

    def signature(definition):
        tensors = [*definition["inputs"].items(), *definition["outputs"].items()]
        axes = {name: axis.get("value") for name, axis in definition["axes"].items()}
        return axes, [(name, spec["shape"], spec["dtype"]) for name, spec in tensors]

    assert signature(definition_of(stage)) == signature(definition_of(stage, contest))
    inputs = oracle.make_inputs((2, 1), 2) if stage == "decode" else oracle.make_prefill_inputs([3, 0, 5])
    for state, scale in ((inputs.state, 0.3), (None, 0.0)):
        arguments = (vars(inputs) | {"state": state, "scale": scale}).values()
        ours, theirs = reference_of(stage)(*arguments), reference_of(stage, contest)(*arguments)
        assert oracle.relative_error(ours[0], theirs[0]) < 1e-3
        assert oracle.relative_error(ours[1], theirs[1]) < 1e-5


def test_decode_entry_matches_the_reference():
    cases = list(workloads_of("decode"))
    for arguments in [*cases, cases[0] | {"state": None, "scale": 0.0}]:
        expected = reference_of("decode")(*arguments.values())
        output, state = (torch.full_like(x, torch.nan) for x in expected)
        decode_entry.run(*arguments.values(), output, state)
        assert oracle.relative_error(output, expected[0]) < 1e-3
        assert oracle.relative_error(state, expected[1]) < 1e-5


def test_verification_files_snapshots_by_pool_slot_and_returns_the_pool_unchanged():
    for arguments in workloads_of("mtp"):
        pool, slots = arguments["initial_state"].clone(), arguments["initial_state_indices"].long()
        tensors = [arguments[name] for name in ("q", "k", "v", "A_log", "a", "dt_bias", "b")]
        expected, states = oracle.decode(*tensors[:3], pool[slots], *tensors[3:])
        expected_buffer = arguments["intermediate_states_buffer"].double()
        expected_buffer[slots] = states

        def entry(*inputs):
            outputs = torch.full_like(inputs[2], torch.nan), torch.full_like(inputs[3], torch.nan)
            mtp_entry.run(*inputs, *outputs)
            return outputs

        for run in (reference_of("mtp"), entry):
            buffer = arguments["intermediate_states_buffer"].clone()
            output, final_state = run(*(arguments | {"intermediate_states_buffer": buffer}).values())
            assert oracle.relative_error(output, expected, 2) < 3e-3
            assert oracle.relative_error(buffer, expected_buffer, 2) < 1e-5
            assert torch.equal(final_state, pool)
            assert torch.equal(arguments["initial_state"], pool)
