"""Edge cases of the MoE, of sampling, and of operators that no family knows."""

import pytest
import torch

import toys
from harness.engine.referee.inputs import InputMaker
from harness.families import edge_workloads, settings_for
from harness.families.tensors import Case, family_of


def edge(definition, name, sample=None):
    """The family, and the case's inputs."""
    job = toys.job(definition, edge_workloads(definition, sample)[name]).model_copy(
        update={"edge_case": name}
    )
    family = family_of(definition, settings_for(definition))
    return family, InputMaker(job, family, "cpu").trial(0)


def test_stored_indices_keep_their_sizes_and_values(tmp_path):
    inputs = {"x": ("float32", "n", "d"), "rows": ("int64", "m"), "scale": ("float32", None)}
    gather = toys.definition("def run(x, rows, scale): return x[rows]", inputs, {"y": ("float32", "m", "d")})
    rows = torch.tensor([3, 0])
    sample = toys.stored(toys.workload(n=5, m=2, d=8, scalars={"scale": 2.0}), tmp_path / "rows", rows=rows)
    assert list(edge_workloads(gather, sample)) == ["other-numbers", "small-values", "large-values"]
    _, made = edge(gather, "other-numbers", sample)
    assert made["scale"] == 1.25 and made["rows"].equal(rows)
    assert edge(gather, "large-values", sample)[1]["x"].equal(32 * made["x"])


MOE = toys.definition(
    "def run(*inputs): pass",
    {
        "routing_logits": ("float32", "seq_len", "num_experts"),
        "routing_bias": ("bfloat16", "num_experts"),
        "local_expert_offset": ("int32", None),
        "routed_scaling_factor": ("float32", None),
    },
    {"output": ("bfloat16", "seq_len", "num_local_experts")},
    op_type="moe",
    axes={"num_experts": 256, "num_local_experts": 32},
)


def local_loads(name):
    inputs = edge(MOE, name)[1]
    chosen = (inputs["routing_logits"].sigmoid() + inputs["routing_bias"]).topk(8).indices
    return chosen.flatten().bincount(minlength=256)[inputs["local_expert_offset"] :][:32]


def test_the_moes_edge_cases_route_as_they_promise():
    assert local_loads("crowded-experts")[:2].tolist() == [257, 257]
    assert local_loads("no-local-expert").sum() == 0
    assert local_loads("strong-bias")[:12].sum() == 0 and local_loads("strong-bias").sum() == 17 * 8
    assert all(local_loads(name).sum() > 0 for name in ("one-token", "last-experts", "other-scaling"))
    assert local_loads("one-expert").tolist() == [0] * 31 + [130]
    tail = local_loads("heavy-tailed")
    assert tail[0] == 150 and 35 < tail[1] < 70 and 0 < tail[16:].sum() < tail[1]
    assert edge(MOE, "last-experts")[1]["local_expert_offset"] == 224
    assert edge(MOE, "other-scaling")[1]["routed_scaling_factor"] == 0.75


def sampler(*filters):
    dtypes = {"top_k": "int32", "top_p": "float32"}
    inputs = {"probs": ("float32", "n", "vocab"), **{name: (dtypes[name], "n") for name in filters}}
    name = "_".join([*filters, "sampling"])
    return toys.definition(
        "def run(*inputs): pass", inputs, {"samples": ("int64", "n")}, name=name, op_type="sampling"
    )


def filtered(probs, top_k=None, top_p=None):
    """Top-k, and then the fewest tokens whose share of the rest reaches top-p."""
    ordered, order = probs.sort(descending=True)
    if top_k is not None:
        ordered = ordered * (torch.arange(probs.shape[1]) < top_k[:, None])
    if top_p is not None:
        ordered = ordered * (ordered.cumsum(1) - ordered <= top_p[:, None] * ordered.sum(1, keepdim=True))
    return torch.zeros_like(probs).scatter(1, order, ordered)


@pytest.mark.parametrize("filters", [["top_k"], ["top_p"], ["top_k", "top_p"]], ids="+".join)
@pytest.mark.parametrize("name", edge_workloads(sampler("top_k")))
def test_a_right_sampler_is_within_the_official_rule_on_its_edge_cases(filters, name):
    family, inputs = edge(sampler(*filters), name)
    right, allowed = filtered(**inputs), inputs["probs"] * family._rules(Case(inputs, []))[1].allowed
    assert inputs["probs"].sum(1).tolist() == pytest.approx([1] * len(right))
    assert not right[allowed == 0].any()
    right, allowed = (x / x.sum(1, keepdim=True) for x in (right, allowed))
    assert ((right - allowed).abs().sum(1) / 2).max() < 0.12


@pytest.mark.parametrize(
    ("name", "about"), [("greedy", ["samples"]), ("no-filter", ["top_k"]), ("last-tokens", [])]
)
def test_a_sampler_that_need_not_sample_or_filter_is_weakly_tested(name, about):
    family, inputs = edge(sampler("top_k"), name)
    assert [finding.output for finding in family.weaknesses(Case(inputs, []))] == about
