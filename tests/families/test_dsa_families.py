"""The bundled DSA definitions, and the edge cases and byte counts of their families."""

from types import SimpleNamespace

import pytest
import torch

import dsa_oracle as oracle
import toys
from dsa_oracle import ATTENTION, INDEXER
from harness.dataset.load import open_dataset
from harness.engine.plan import plan
from harness.engine.referee.inputs import InputMaker
from harness.engine.referee.tasks.judge import _check_floor
from harness.families import edge_workloads, settings_for
from harness.families.tensors import Case, family_of
from harness.schema.result import errors_in

BUNDLED = open_dataset("bundled")


def reference_of(name, dataset=BUNDLED, change=None):
    source = dataset.definition(name).reference
    if change:
        assert change[0] in source
        source = source.replace(*change)
    exec(source, scope := {})

    def run(inputs):
        outputs = scope["run"](*inputs.values())
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

    return run


def edge_case(name, edge):
    definition = BUNDLED.definition(name)
    (job,) = plan(BUNDLED, [(definition, edge_workloads(definition)[edge])])
    family = family_of(definition, job.settings)
    inputs = InputMaker(job, family, toys.DEVICE).trial(0)
    return family, Case(inputs, reference_of(name)(inputs))


@pytest.mark.parametrize("edge", edge_workloads(BUNDLED.definition(ATTENTION)))
def test_the_attention_reference_is_right_on_every_edge_case(edge):
    family, case = edge_case(ATTENTION, edge)
    assert not errors_in(family.diagnose(case))
    oracle.assert_attends(SimpleNamespace(**case.inputs), *case.expected)


@pytest.mark.parametrize("edge", edge_workloads(BUNDLED.definition(INDEXER)))
def test_the_indexers_reference_is_right_on_every_edge_case(edge):
    family, case = edge_case(INDEXER, edge)
    assert not family.diagnose(case)
    x = SimpleNamespace(**case.inputs)
    for row, chosen in enumerate(case.expected[0]):
        scores, count = oracle.scores(x, row), min(int(x.seq_lens[row]), oracle.TOP_K)
        taken = scores[torch.isin(oracle.tokens_of(x, row), chosen)].sort(descending=True).values
        torch.testing.assert_close(taken, scores.topk(count).values, atol=1e-3, rtol=0)
        assert (chosen[count:] == -1).all()


@pytest.mark.parametrize(
    ("name", "edge", "change"),
    [
        (ATTENTION, "padding-first", ("indices[indices != -1]", "indices[: (indices != -1).sum()]")),
        (ATTENTION, "padding-anywhere", ("indices[indices != -1]", "indices[: (indices != -1).sum()]")),
        (ATTENTION, "repeated-indices", ("indices[indices != -1]", "indices[indices != -1].unique()")),
        (ATTENTION, "large-scores", ("x.softmax(dim=1)", "(x.exp() / x.exp().sum(1, keepdim=True))")),
        (ATTENTION, "empty-rows", ("x.softmax(dim=1) @ values", "x.exp() @ values / x.exp().sum(1, True)")),
        (INDEXER, "negative-scores", ("scores.topk", "scores.relu().topk")),
        (
            INDEXER,
            "around-top-k",
            ("scores.topk(min(length, TOP_K)).indices", "torch.arange(length)[:TOP_K]"),
        ),
        (
            INDEXER,
            "ties-at-the-cut",
            (
                "scores.topk(min(length, TOP_K)).indices",
                "(scores > scores.topk(2049)[0][-1]).nonzero()[:, 0]",
            ),
        ),
    ],
)
def test_an_edge_case_catches_the_shortcut_that_it_is_for(name, edge, change):
    family, case = edge_case(name, edge)
    assert not errors_in(family.strict(case, case.expected).findings)
    assert errors_in(family.strict(case, reference_of(name, change=change)(case.inputs)).findings)


@pytest.mark.parametrize(("name", "edge"), [(ATTENTION, "padding-anywhere"), (INDEXER, "empty-rows")])
def test_the_definitions_match_the_contests(name, edge, real_records):
    contest = open_dataset(str(real_records / "contest-march"))

    def signature(definition):
        tensors = [*definition.inputs.items(), *definition.outputs.items()]
        axes = {name: getattr(axis, "value", None) for name, axis in definition.axes.items()}
        return definition.op_type, axes, [(name, spec.shape, spec.dtype) for name, spec in tensors]

    assert signature(BUNDLED.definition(name)) == signature(contest.definition(name))
    family, case = edge_case(name, edge)
    assert family.strict(case, reference_of(name, contest)(case.inputs)).max_row_error < 1e-3


def floor_bytes(name, inputs, monkeypatch):
    definition = BUNDLED.definition(name)
    family, case = family_of(definition, settings_for(definition)), Case(inputs, reference_of(name)(inputs))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=2**25))
    run, read = SimpleNamespace(family=family, cases=[case]), family.bytes_read(case)
    at_copy_speed_ms = read / 1e6
    assert _check_floor(run, at_copy_speed_ms / 2, 1.0).code == "too-fast"
    assert not _check_floor(run, at_copy_speed_ms, 1.0)
    return read


def test_attentions_floor_counts_a_row_once_and_no_query_of_an_empty_token(monkeypatch):
    x = oracle.attention_inputs([0, 0, 0])
    x.sparse_indices[0, :3], x.sparse_indices[2, -2:] = torch.tensor([5, 5, 9]), torch.tensor([9, 100])
    assert floor_bytes(ATTENTION, vars(x), monkeypatch) == 3 * 1152 + 5 * 4 + 2 * 16 * 1152


def test_the_indexers_floor_counts_a_token_once_and_no_key_of_a_short_row(monkeypatch):
    x = oracle.indexer_inputs([2100, 2048, 2200])
    x.block_table[2] = x.block_table[0]
    tables = 4 * (3 + 33 + 32 + 35)
    assert floor_bytes(INDEXER, vars(x), monkeypatch) == 2200 * 132 + 2 * (64 * 128 + 64 * 4) + tables


def test_the_same_indices_are_scored_afresh_on_other_inputs():
    family, case = edge_case(INDEXER, "negative-scores")
    flipped = case.inputs | {"weights": -case.tensor("weights")}
    assert not family.strict(case, case.expected).findings
    assert family.strict(Case(flipped, reference_of(INDEXER)(flipped)), case.expected).findings
