"""The real tools on a real GPU. Each test starts its own processes, so run them with `pytest -n 8`."""

import csv
import json
import subprocess
import sys

import pytest

import faulty_kernels as faulty
import toys
from harness import Bench, Source
from harness.dataset.load import open_dataset
from harness.dataset.sizes import tensor_bytes
from harness.engine.instruments import find_tool
from harness.solutions.resolve import resolve_entries

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (find_tool("ncu") and find_tool("compute-sanitizer")), reason="needs NVIDIA's tools"
    ),
]

BUNDLED = open_dataset("bundled")
DECODE = "gdn_decode_qk4_v8_d128_k_last"
BY_HAND = """
import torch
from harness_kernels.gdn.decode_entry import run

def drawn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).cuda()

B, f32 = {}, torch.float32
state = drawn(B, 8, 128, 128, dtype=f32)
q, k, v = drawn(B, 1, 4, 128), drawn(B, 1, 4, 128), drawn(B, 1, 8, 128)
gates = drawn(8, dtype=f32), drawn(B, 1, 8), drawn(8, dtype=f32), drawn(B, 1, 8)
run(q, k, v, state, *gates, 0.1, torch.empty_like(v), torch.empty_like(state))
torch.cuda.synchronize()
"""


def sanitized(solution, **flags):
    with Bench(device="cuda") as bench:
        report = bench.sanitize(solution, **flags)
    print(report, json.dumps(report.to_dict()), sep="\n")
    return report


def smallest(name):
    return min(BUNDLED.workloads[name], key=lambda workload: tensor_bytes(BUNDLED.definition(name), workload))


def test_profile_agrees_with_ncu_run_by_hand(tmp_path):
    workload, ncu = smallest(DECODE), find_tool("ncu")
    script = BY_HAND.format(workload.axes["batch_size"])
    command = [ncu, "--clock-control", "none", "--csv", sys.executable, "-c", script]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as by_hand,
        Bench(device="cuda") as bench,
    ):
        report = bench.profile("bundled", workload=workload.uuid, out=tmp_path / "kept.ncu-rep")
        theirs = details(by_hand.communicate()[0])
    print(report, theirs, sep="\n")
    report.assert_passed()
    (kernel,), (launch,) = report.to_dict()["kernels"], report.to_dict()["launches"]
    assert (kernel["blocks"], kernel["threads"]) == (theirs["Grid Size"], theirs["Block Size"])
    assert kernel["registers"] == launch["registers"] == theirs["Registers Per Thread"]
    assert kernel["theoretical_occupancy_percent"] == theirs["Theoretical Occupancy"]
    # What is measured varies from run to run, so it is compared with what ncu shows of this run.
    command = [ncu, "--import", tmp_path / "kept.ncu-rep", "--csv", "--print-units", "base"]
    shown = details(subprocess.check_output(command, text=True))
    assert kernel["duration_ms"] * 1e6 == pytest.approx(shown["Duration"])
    assert kernel["memory_percent"] == shown["Memory Throughput"]
    assert kernel["compute_percent"] == shown["Compute (SM) Throughput"]
    assert kernel["occupancy_percent"] == shown["Achieved Occupancy"]


def details(page):
    rows = csv.DictReader(line for line in page.splitlines() if line.startswith('"'))
    numbers = {row["Metric Name"]: row["Metric Value"].replace(",", "") for row in rows}
    return {name: float(text) for name, text in numbers.items() if text[:1].isdigit()}


@pytest.mark.parametrize(
    "definition", sorted({e.solution.definition for e in resolve_entries(["bundled"], BUNDLED)})
)
def test_our_entries_are_clean(definition):
    report = sanitized("bundled", definition=definition, workload=smallest(definition).uuid)
    report.assert_passed()
    assert len({check["tool"] for check in report.to_dict()["checks"] if check["status"] == "clean"}) == 4


@pytest.mark.parametrize(
    ("source", "code"),
    [(faulty.OVERRUN, "out-of-bounds-write"), (faulty.UNINITIALISED, "uninitialized-read")],
    ids=["overrun", "unset"],
)
def test_a_fault_in_triton_is_named_once_with_its_line(project, source, code):
    report = sanitized(Source(source), workload="w2", tools=["memcheck", "initcheck"], **project.flags)
    (fault,) = report.to_dict()["faults"]
    assert (fault["code"], fault["kernel"], fault["line"]) == (code, "double", faulty.line_of(source))
    assert report.exit_status == 1


def test_a_race_in_cuda_is_named_once_with_both_lines(project, tmp_path):
    record = toys.solution(faulty.RACE, toys.doubling()).model_dump(mode="json")
    record["sources"].append({"path": "race.cu", "content": faulty.RACE_CU})
    (tmp_path / "race.json").write_text(json.dumps(record))
    report = sanitized(tmp_path / "race.json", workload="w2", tool="racecheck", **project.flags)
    (fault,) = report.to_dict()["faults"]
    assert (report.exit_status, fault["code"], fault["kernel"]) == (1, "race", "reverse_twice")
    lines = {f"race.cu:{faulty.line_of(faulty.RACE_CU, words)}" for words in ("the fault", "the other")}
    assert {f"{fault['file']}:{fault['line']}", fault["other"]} == lines
