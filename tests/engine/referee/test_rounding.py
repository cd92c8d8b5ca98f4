"""Imprecise but right passes with a warning; wrong maths of the same size fails on the same data."""

import functools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import imprecise_gdn
import toys
from harness.engine.referee.rounding import StrictJudge
from harness.families import settings_for
from harness.families.tensors import Case, family_of
from harness.schema.definition import Definition
from toys import codes

PREFILL = Definition.model_validate_json(
    (Path(__file__).parents[3] / "definitions/gdn/gdn_prefill_qk4_v8_d128_k_last.json").read_text()
)
TOKENS, SEEDS = {"drifting": 900, "outliers": 300}, {"drifting": 0, "outliers": 0}


def judge_of(definition, reference=None, **settings):
    family = family_of(definition, settings_for(definition, **settings))
    return StrictJudge(family, SimpleNamespace(outputs=reference), lambda _: torch.Generator().manual_seed(0))


@functools.cache
def prefill(kind):
    """The case, and the arguments of `imprecise_gdn`'s functions."""
    tensors = imprecise_gdn.model_like(kind, TOKENS[kind], SEEDS[kind], key_heads=1)
    arguments = [tensors[name] for name in ("q", "k", "v", "state", "A_log", "a", "dt_bias", "b")]
    inputs = tensors | {"cu_seqlens": torch.tensor([0, TOKENS[kind]]), "scale": 128**-0.5}
    return Case(inputs, list(imprecise_gdn.recurrent(*arguments))), arguments


@pytest.mark.parametrize(("kind", "solution"), [("drifting", "bf16_chunks"), ("outliers", "bf16_operands")])
def test_right_maths_in_bf16_passes_with_a_warning(kind, solution):
    case, arguments = prefill(kind)
    verdict = judge_of(PREFILL)(case, getattr(imprecise_gdn, solution)(*arguments))
    assert verdict.max_row_error > 0.02
    assert (codes(verdict), set(codes(verdict, "warning"))) == ([], {"imprecise"})


def scaled(factor, *where):
    def mistake(arguments):
        output, state = imprecise_gdn.bf16_chunks(*arguments)
        output[where] *= factor
        return output, state

    return mistake


def low_state(arguments):
    output, state = imprecise_gdn.bf16_chunks(*arguments)
    return output, state * 0.96


def shifted(arguments):
    output, state = imprecise_gdn.bf16_chunks(*arguments)
    return output + 0.04 * output.square().mean((1, 2), keepdim=True).sqrt(), state


def stale_token(arguments):
    output, state = imprecise_gdn.bf16_chunks(*arguments)
    output[200] = output[199]
    return output, state


def swapped_heads(arguments):
    output, state = imprecise_gdn.bf16_chunks(*arguments)
    return output.flip(1), state


def ignored_state(arguments):
    return imprecise_gdn.bf16_chunks(*arguments[:3], 0 * arguments[3], *arguments[4:])


@pytest.mark.parametrize("kind", TOKENS)
@pytest.mark.parametrize(
    "mistake",
    [
        pytest.param(scaled(0.96), id="low"),
        pytest.param(scaled(1.04), id="high"),
        pytest.param(scaled(0.95, slice(None), 1), id="one_head_low"),
        pytest.param(scaled(0.95, slice(192, 256)), id="one_chunk_low"),
        low_state,
        shifted,
        stale_token,
        swapped_heads,
        ignored_state,
    ],
)
def test_wrong_maths_fails_on_the_same_data(kind, mistake):
    case, arguments = prefill(kind)
    assert {"token-error", "state-error"} & set(codes(judge_of(PREFILL)(case, mistake(arguments))))


def test_a_bias_is_named_where_rounding_is_as_large():
    case, _ = prefill("drifting")
    output = case.expected[0].clone()
    output[448:] *= 0.96
    (finding,) = judge_of(PREFILL)(case, [output, case.expected[1]]).findings
    assert finding.code == "token-error"
    assert "It is not rounding: the tokens from" in finding.message and "scaled by -4.0%" in finding.message


CENTRING = toys.doubling("def run(x):\n    return x - x.mean(1, keepdim=True)\n")


def centred(x):
    return x - x.mean(1, keepdim=True)


def centring(offset):
    """Rows that cancel more as `offset` grows, and a list that has an item for each run of the reference."""
    x, runs = 0.01 * (offset + torch.randn(40, 64, generator=torch.Generator().manual_seed(1))), []

    def reference(inputs):
        runs.append(1)
        return [centred(inputs["x"])]

    return x, Case({"x": x}, [centred(x)]), reference, runs


@pytest.mark.parametrize(
    ("offset", "settings", "found", "probed"),
    [
        (0, {}, [], False),
        (20, {}, ["imprecise"], True),
        (20, {"error_limit": 0.001}, ["token-error"], True),
        (20, {"atol": 1e-5, "rtol": 1e-5}, ["mismatch", "token-error"], False),
        (200, {}, ["token-error"], False),  # above the ceiling
    ],
)
def test_the_reference_runs_again_only_for_a_failure_on_the_limit_alone(offset, settings, found, probed):
    x, case, reference, runs = centring(offset)
    judge = judge_of(CENTRING, reference, **settings)
    for _ in range(2):
        assert [f.code for f in judge(case, [centred(x.bfloat16().float())]).findings] == found
    assert len(runs) == 8 * probed


def test_noise_that_the_inputs_do_not_explain_fails():
    x, case, reference, _ = centring(0)
    noisy = centred(x) + 3e-4 * torch.randn(x.shape, generator=torch.Generator().manual_seed(2))
    assert codes(judge_of(CENTRING, reference)(case, [noisy])) == ["token-error"]


def test_an_imprecise_solution_is_timed_and_audited(worker, tmp_path):
    source = "def run(x):\n    x = x.bfloat16().float()\n    return x - x.mean(1, keepdim=True)\n"
    workload = toys.stored(toys.workload(n=40), tmp_path / "x.safetensors", x=centring(20)[0])
    (result,) = worker.run(toys.job(CENTRING, workload, toys.solution(source, CENTRING))).results
    assert (result.verdict, codes(result, "warning")) == ("pass", ["imprecise"])
    assert result.latency_ms > 0 and result.max_token_error > 0.02
