"""`--axis` on a known definition."""

import io
import shlex

import pytest
import torch

import toys
from harness import InputError
from harness.dataset.load import open_dataset
from harness.dataset.resize import resized_pairs
from harness.engine.plan import plan
from harness.engine.referee.inputs import InputMaker
from harness.engine.selection import edge_pairs
from harness.families.tensors import family_of


def made(prefix, *axes):
    """The job for one size of a bundled definition, and two trials' inputs."""
    dataset = open_dataset("bundled")
    names = [name for name in dataset.definitions if name.startswith(prefix)]
    (job,) = plan(dataset, resized_pairs(dataset, names, axes))
    maker = InputMaker(job, family_of(job.definition, job.settings), "cpu")
    return job, maker.trial(0), maker.trial(1)


def test_new_sizes_are_judged_and_timed_and_count_in_no_score(bench, project):
    kernel = project.file("return x * (2 if len(x) != 5 else 3)")
    flags = project.flags | {"trials": 1, "baseline": "reference"}
    report = bench.evaluate(kernel, axis="n=5,16", **flags)  # the dataset has n=16 too
    assert [(r.workload, r.verdict, bool(r.speedup)) for r in report.results] == [
        ("axis-5", "fail", False),
        ("axis-16", "pass", True),
    ]
    assert report.exit_status == 1 and "count in no score" in str(report)
    assert [(s["workloads"], s["score"]) for s in report.to_dict()["summary"]["scores"]] == [(0, None)]
    assert "--axis n=5" in report.results[0].replay and "--workload" not in shlex.split(
        report.results[0].replay
    )
    assert "kernel" not in str(bench.leaderboard(dataset=project.dataset))
    with pytest.raises(InputError, match="no stored results"):
        bench.export_traces(io.StringIO())

    report = bench.evaluate(kernel, axis="n=5", workload="w2", **flags)
    assert report.to_dict()["summary"]["scores"][0]["score"] == report.results[0].speedup


@pytest.mark.parametrize(
    ("axes", "said"),
    [
        (["batch_sise=3"], "Did you mean batch_size?"),
        (["head_size=64"], 'the axis "head_size" is fixed'),
        (["num_seqs=2", "len_cu_seqlens=9"], "len_cu_seqlens one more"),
        (["batch_size=4", "pool_size=3"], "pool_size must be at least batch_size"),
        (["batch_size=99999999"], "over the limit"),
    ],
)
def test_sizes_that_no_valid_input_has_are_refused(axes, said):
    with pytest.raises(InputError) as caught:
        made("gdn", *axes)
    assert said in str(caught.value)


@pytest.mark.parametrize(("tokens", "count"), [(100, 7), (3, 5), (1, 1), (0, 2)])
def test_sequences_cover_the_tokens_alike_in_every_trial(tokens, count):
    job, first, second = made("gdn_prefill", f"total_seq_len={tokens}", f"num_seqs={count}")
    edges = first["cu_seqlens"]
    assert job.workload.axes["len_cu_seqlens"] == len(edges) == count + 1
    assert (edges[0], edges[-1]) == (0, tokens) and (edges.diff() >= (tokens >= count)).all()
    assert edges.equal(second["cu_seqlens"]) and not first["state"].equal(second["state"])
    assert torch.allclose(first["k"].float().norm(dim=-1), torch.tensor(1.0), atol=0.01)


def test_slots_are_distinct_even_in_a_full_pool():
    _, inputs, _ = made("gdn_mtp", "batch_size=3", "pool_size=3")
    assert sorted(inputs["initial_state_indices"].tolist()) == [0, 1, 2]


def test_other_operators_keep_their_weights_follow_constraints_and_guess_no_index(tmp_path):
    inputs = {"x": ("float32", "n"), "ends": ("float32", "m"), "w": ("int32", "k"), "gain": ("float32", None)}
    definition = toys.definition(
        "def run(*x): ...", inputs, {"y": ("float32", "n")}, constraints=["m == n + 1"]
    )
    model = toys.workload(scalars={"gain": 0.5}, n=2, m=3, k=4)
    model = toys.stored(model, tmp_path / "t.safetensors", x=torch.ones(2), w=torch.ones(4).int())
    dataset = open_dataset(str(toys.write_dataset(tmp_path, definition, model)))
    ((_, workload),) = resized_pairs(dataset, ["toy"], ["n=9"])
    assert workload.axes == {"n": 9, "m": 10, "k": 4}
    assert workload.inputs == {name: model.inputs[name] for name in ("gain", "w")}
    with pytest.raises(InputError, match='"w" holds stored integers'):
        resized_pairs(dataset, ["toy"], ["k=5"])


def test_the_size_of_an_output_alone_is_never_guessed(tmp_path):
    definition = toys.definition("def run(x): ...", {"x": ("float32", "n")}, {"y": ("float32", "twice")})
    dataset = open_dataset(str(toys.write_dataset(tmp_path, definition, toys.workload(n=2, twice=4))))
    with pytest.raises(InputError, match="Add --axis twice="):
        resized_pairs(dataset, ["toy"], ["n=9"])
    assert {workload.axes["n"] for _, workload in edge_pairs([definition], dataset)} == {2}


def test_sparse_indices_are_distinct_rows_of_the_cache():
    _, inputs, _ = made("dsa_sparse", "num_tokens=3", "num_pages=2")
    rows = [row[row >= 0].tolist() for row in inputs["sparse_indices"]]
    assert sorted(rows[0]) == list(range(128))
    assert all(0 < len(row) == len(set(row)) and max(row) < 128 for row in rows)


def test_page_tables_hold_each_sequence_and_repeat_no_page():
    job, inputs, _ = made("dsa_topk", "batch_size=3")
    lengths, table = inputs["seq_lens"], inputs["block_table"]
    assert 2048 < lengths.max() == table.shape[1] * 64 and lengths.min() > 0
    assert (
        all(len(row.unique()) == len(row) for row in table) and table.max() < job.workload.axes["num_pages"]
    )


def test_the_references_of_the_bundled_families_pass_at_new_sizes(bench):
    axes = {"batch_size": 3, "num_tokens": 3, "total_seq_len": 9, "num_seqs": 2, "seq_len": 2}
    report = bench.evaluate("reference", axes=axes, trials=1, iterations=1)
    assert {r.definition: r.verdict for r in report.results} == dict.fromkeys(
        open_dataset("bundled").definitions, "pass"
    )
