"""The bundled MoE definition, its edge cases, and the bytes and flops of its family."""

import pytest
import torch

import toys
from harness.dataset.load import open_dataset
from harness.dataset.resize import resized
from harness.engine.referee.inputs import InputMaker
from harness.families import edge_workloads, settings_for
from harness.families.moe.routing import route
from harness.families.tensors import Case, family_of
from harness.schema.contest import MOE, SMALL_MOE
from harness.schema.result import errors_in

BUNDLED = open_dataset("bundled")
DEFINITION = BUNDLED.definitions[SMALL_MOE]
FAMILY = family_of(DEFINITION, settings_for(DEFINITION))
EDGES = edge_workloads(DEFINITION)


def edge(name):
    job = toys.job(DEFINITION, EDGES[name]).model_copy(update={"edge_case": name})
    return InputMaker(job, FAMILY, "cpu").trial(0)


def reference(source=DEFINITION.reference):
    scope = {}
    exec(source, scope)
    return scope["run"]


def test_it_is_judged_by_the_contests_rule():
    assert settings_for(DEFINITION) == settings_for(toys.doubling(name=MOE, op_type="moe"))
    inputs = edge("other-scaling")
    case = Case(inputs, [reference()(**inputs)])
    for spoilt, status in [(20, "PASSED"), (30, "INCORRECT_NUMERICAL")]:  # of 256 columns
        output = case.expected[0].clone()
        output[:, :spoilt] += 1e9
        assert FAMILY.official(case, [output]).status == status


def test_the_reference_agrees_with_the_contests(real_records):
    theirs = open_dataset(str(real_records / "contest-march")).definitions[MOE]
    assert [(n, s.shape, s.dtype) for n, s in DEFINITION.inputs.items()] == [
        (n, s.shape, s.dtype) for n, s in theirs.inputs.items()
    ]
    scaled_down = theirs.reference.replace("7168", "256").replace("2048", "128").replace("== 32", "== 4")
    for name in EDGES:
        inputs = edge(name)
        expected, actual = reference(scaled_down)(*inputs.values()).float(), reference()(**inputs).float()
        assert (actual - expected).norm() <= 1e-3 * expected.norm(), name


def test_tied_scores_leave_one_right_choice():
    inputs = edge("tied-scores")
    routing = route(SMALL_MOE, Case(inputs, []))
    chosen = routing.chosen.sort().values
    assert (chosen[:, 0::2] + 1).equal(chosen[:, 1::2]) and not routing.tied.any()
    assert inputs["routing_logits"][:, 0::2].equal(inputs["routing_logits"][:, 1::2])


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("negative-scores", "(ranks + barred[:, :, None])", "(ranks * (barred == 0)[:, :, None])"),
        (
            "tied-scores",
            "ranks.topk(2).values.sum(dim=2)",
            "(ranks.amax(2) + ranks.where(ranks < ranks.amax(2, True), -9).amax(2))",
        ),
    ],
    ids=["masked with zero", "maximum removed by value"],
)
def test_a_slip_in_routing_shows_on_its_edge_case_alone(name, right, wrong):
    slip = reference(DEFINITION.reference.replace(right, wrong))
    for inputs, passes in [(edge(name), False), (edge("other-scaling"), True)]:
        verdict = FAMILY.strict(Case(inputs, [reference()(**inputs)]), [slip(**inputs)])
        assert (not errors_in(verdict.findings)) == passes


def test_only_active_experts_and_their_tokens_count():
    weights, scales, token = 3 * 256 * 128, 4 * 3 * 2, 256 + 4 * 2
    for name, tokens, pairs in [("one-expert", 130, 130), ("no-local-expert", 5, 0)]:
        case, routing = Case(edge(name), []), 256 * (4 * tokens + 2)
        assert FAMILY.bytes_read(case) == routing + pairs * token + (weights + scales) * bool(pairs)
        assert FAMILY.arithmetic(case) == (2 * pairs * weights, torch.float8_e4m3fn)


def test_every_trial_of_a_new_size_does_the_same_work():
    workload = resized(DEFINITION, BUNDLED.workloads[SMALL_MOE][0], {"seq_len": 9})
    maker = InputMaker(toys.job(DEFINITION, workload).model_copy(update={"resized": True}), FAMILY, "cpu")
    first, second = maker.trial(0), maker.trial(1)
    assert first["routing_logits"].equal(second["routing_logits"])
    assert not first["hidden_states_scale"].equal(second["hidden_states_scale"])
