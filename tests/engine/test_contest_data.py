"""On the contest's own workload records."""

import json

import torch

import toys
from dataset_samples import harness, harness_json
from harness.dataset.load import open_dataset

PREFILL, DECODE = (f"gdn_{kind}_qk4_v8_d128_k_last" for kind in ("prefill", "decode"))


def test_our_entries_pass_small_contest_workloads(real_data):
    # The contest's DSA caches have 100 to 600 MB whatever the batch, which is too much for a quick test.
    chosen = ["--dataset", real_data / "contest-march", "--definition", DECODE, "--definition", PREFILL]
    status, document = harness_json("evaluate", "bundled", *chosen, "--quick", "--trials", 1)
    assert status == 0
    assert [result["definition"] for result in document["results"]] == [DECODE] * 4 + [PREFILL] * 4
    assert [result["axes"]["batch_size"] for result in document["results"][:4]] == [1, 4, 8, 16]


def test_the_workload_of_the_public_bug_report_diverges(real_records, tmp_path):
    ((definition, workload),) = open_dataset(str(real_records / "contest-february")).select([], ["c4349ccd"])
    generator = torch.Generator().manual_seed(0)
    gates = {name: torch.randn(46, 8, generator=generator).bfloat16() for name in "ab"}
    heads = {"A_log": torch.linspace(-6, 1.5, 8), "dt_bias": torch.zeros(8)}
    workload = toys.stored(
        workload, tmp_path / "blob", cu_seqlens=torch.tensor([0, 33, 46]), **gates, **heads
    )
    arguments = [
        "--dataset",
        toys.write_dataset(tmp_path / "data", definition, workload),
        "--workload",
        "c4349ccd",
    ]

    rows = [line.split(",") for line in harness("stats", *arguments).stdout.splitlines()[1:]]
    assert len(rows) == 46 and float(rows[32][1]) > 1e10 * float(rows[0][1])

    status, document = harness_json("evaluate", "bundled", *arguments, "--trials", 1)
    (result,) = document["results"]
    assert (status, result["verdict"]) == (3, "invalid")
    assert [finding["code"] for finding in result["findings"]] == ["reference-diverges"]
    assert "--normalize-keys" in json.dumps(result["findings"])
    assert harness_json("evaluate", "bundled", *arguments, "--trials", 1, "--normalize-keys")[0] == 0
