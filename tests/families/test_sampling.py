"""Samplers are held to what the definitions say, and a CPU gives up early where it cannot draw enough."""

import pytest
import torch

import toys
from harness.families.sampling import tensors
from harness.families.tensors import Case
from harness.schema.failure import Failure
from harness.schema.settings import Settings
from toys import codes

NUCLEUS = """
import torch
def run(probs, top_k, top_p):
    ranked, order = probs.sort(descending=True)
    ranked = ranked * (torch.arange(probs.shape[1], device=probs.device) < top_k[:, None])
    ranked = ranked / ranked.sum(1, keepdim=True)
    kept = ranked * (ranked.cumsum(1) - ranked <= top_p.clamp(min=0)[:, None])
    return order.gather(1, kept.multinomial(1))[:, 0]
"""
UNFILTERED_AT_0 = NUCLEUS.replace("top_p.clamp(min=0)", "top_p.where(top_p > 0, 1)")
NOT_THE_CROSSING = NUCLEUS.replace("- ranked <=", "- ranked * (ranked == ranked[:, :1]) <=")
DEFINITION = toys.definition(
    NUCLEUS,
    {"probs": ("float32", "n", "vocab"), "top_k": ("int32", "n"), "top_p": ("float32", "n")},
    {"samples": ("int64", "n")},
    name="top_k_top_p_toy",
    op_type="sampling",
)
FLAT, PEAKED = torch.linspace(1, 2, 40) / 60, torch.tensor([0.5, 0.4, 0.06, 0.04])


@pytest.mark.parametrize(
    ("source", "probs", "top_k", "top_p", "found", "official"),
    [
        (NUCLEUS, FLAT, 40, [0.0, -1.0, 0.9], [], "INCORRECT_NUMERICAL"),
        (NUCLEUS, torch.full([4], 0.25), 4, [0.0], [], "INCORRECT_NUMERICAL"),
        (UNFILTERED_AT_0, FLAT, 40, [0.0, -1.0, 0.9], ["bad-sample"], "PASSED"),
        (NUCLEUS, PEAKED, 4, [0.6], [], "INCORRECT_NUMERICAL"),
        (NOT_THE_CROSSING, PEAKED, 4, [0.6], ["wrong-distribution"], "PASSED"),
        (NUCLEUS, FLAT, 10, [0.4], [], "INCORRECT_NUMERICAL"),
    ],
    ids=["greedy", "greedy-among-equals", "not-greedy", "crossing", "not-the-crossing", "top-k-first"],
)
def test_top_p_is_as_defined(worker, tmp_path, source, probs, top_k, top_p, found, official):
    rows = len(top_p)
    workload = toys.stored(
        toys.workload(n=rows, vocab=len(probs)),
        tmp_path / "inputs",
        probs=probs.repeat(rows, 1),
        top_k=torch.full([rows], top_k, dtype=torch.int32),
        top_p=torch.tensor(top_p),
    )
    (result,) = worker.run(toys.job(DEFINITION, workload, toys.solution(source, DEFINITION))).results
    assert (result.verdict, codes(result)) == ("fail" if found else "pass", found), result.log
    assert result.official == official


@pytest.mark.parametrize(("top_k", "rows", "judged"), [(50, 1, True), (50, 64, False), (20_000, 1, False)])
def test_a_slow_sampler_on_a_cpu_is_judged_or_soon_given_up(monkeypatch, top_k, rows, judged):
    generator, clock = torch.Generator().manual_seed(0), [0.0]
    probs = torch.randn(20_000, generator=generator).softmax(0)
    kept = probs * (probs >= probs.topk(top_k).values[-1])

    def sample(tiles, calls):
        clock[0] += 0.012 * rows * tiles * calls  # a sort of a whole vocabulary for each
        return [kept.multinomial(rows * tiles * calls, replacement=True, generator=generator)]

    monkeypatch.setattr(tensors, "monotonic", lambda: clock[0])
    case = Case({"probs": probs.repeat(rows, 1), "top_k": top_k, "top_p": 1.0}, [])
    family = tensors.Sampling(DEFINITION, Settings())
    if judged:
        assert family.check_distribution(case, sample)[0].status == "PASSED"
    else:
        with pytest.raises(Failure) as caught:
            family.check_distribution(case, sample)
        assert (caught.value.code, caught.value.verdict, clock[0] < 12) == ("needs-gpu", "error", True)
