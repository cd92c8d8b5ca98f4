"""The special judges: MoE, sparse attention, the indexer and sampling."""

import pytest
import torch

import toys
from harness.families import settings_for
from harness.families.sampling import tensors as sampling
from harness.families.tensors import Case, family_of, random_tensor
from harness.schema.contest import MOE
from harness.schema.settings import Settings
from toys import codes


def seeded():
    return torch.Generator().manual_seed(0)


def test_random_draws_have_the_official_ranges():
    def draw(dtype):
        return random_tensor((20_000,), dtype, seeded()).float()

    assert draw(torch.bfloat16).std() == pytest.approx(1, abs=0.03)
    assert draw(torch.float8_e4m3fn).aminmax() == (-2, 2)
    assert draw(torch.int8).aminmax() == (-128, 127)
    assert draw(torch.int32).aminmax() == (-1024, 1023)
    assert draw(torch.bool).mean() == pytest.approx(0.5, abs=0.02)


def test_each_tracks_settings_apply_and_flags_win():
    def settings(name, op_type, **flags):
        s = settings_for(toys.doubling(name=name, op_type=op_type), **flags)
        return s.atol, s.rtol, s.matched_ratio, s.warmup, s.iterations

    assert settings("toy", "toy") == (0.01, 0.01, 1, 10, 50)
    assert settings("other_moe", "moe") == (0.01, 0.01, 0.95, 10, 50)
    assert settings(MOE, "moe") == (1, 0.3, 0.9, 10, 50)
    assert settings(MOE, "moe", atol=0.0, rtol=None) == (0, 0.3, 0.9, 10, 50)
    assert settings("gdn_prefill_qk4_v8_d128_k_last", "gdn") == (0.01, 0.01, 1, 1, 5)


def test_moe_allows_fp8_rounding_but_not_a_lost_token():
    definition = toys.doubling(name=MOE, op_type="moe")
    family = family_of(definition, settings_for(definition))
    hidden, weights = torch.randn(40, 512, generator=seeded()) * 30, torch.randn(512, 256, generator=seeded())
    case = Case({}, [hidden @ weights])
    rounded = hidden.to(torch.float8_e4m3fn).float() @ weights
    assert family.strict(case, [rounded]).findings == []
    assert family.strict(case, [rounded]).max_row_error == pytest.approx(0.03, abs=0.005)
    rounded[7] = 0
    official = family.official(case, [rounded])
    assert official.status == "PASSED" and 0.9 < official.extra["matched_ratio"] < 0.975
    assert codes(family.strict(case, [rounded])) == ["token-error"]


@pytest.mark.parametrize(
    ("returned", "verdict", "official"),
    [("q_nope * 2", "pass", "PASSED"), ("q_nope * 2, q_nope, q_nope", "fail", "INCORRECT_SHAPE")],
)
def test_sparse_attention_may_leave_out_lse(worker, returned, verdict, official):
    inputs = dict.fromkeys(["q_nope", "q_pe", "ckv_cache", "kpe_cache"], ("float32", "n", "n"))
    header = f"def run({', '.join(inputs)}, sparse_indices):\n    return "
    definition = toys.definition(
        header + "q_nope * 2, q_pe",
        inputs | {"sparse_indices": ("int32", "n")},
        dict.fromkeys(["output", "lse"], ("float32", "n", "n")),
        name="dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64",
    )
    job = toys.job(definition, toys.workload(n=4), toys.solution(header + returned, definition))
    (result,) = worker.run(job).results
    assert (result.verdict, result.official) == (verdict, official), result.findings


@pytest.fixture
def indexer():
    """Six tokens on pages 2 and 0, with scores 5, 3, 1, 3 and 0, 9; the best three are wanted."""
    definition = toys.definition(
        "def run(x): pass",
        {"x": ("int8", "n")},
        {"topk_indices": ("int32", "n", "k")},
        name="dsa_topk_indexer_toy",
    )
    keys = torch.zeros(3, 4, 8)
    keys[2, :, 0], keys[0, :, 0] = torch.tensor([5.0, 3, 1, 3]), torch.tensor([0.0, 9, 80, 80])
    pages = [keys.to(torch.float8_e4m3fn).flatten(1).view(torch.int8), torch.ones(3, 4).view(torch.int8)]
    inputs = {
        "q_index_fp8": torch.eye(8)[None, :1].to(torch.float8_e4m3fn),
        "k_index_cache_fp8": torch.cat(pages, dim=1).view(3, 4, 1, 12),
        "weights": torch.ones(1, 1),
        "seq_lens": torch.tensor([6], dtype=torch.int32),
        "block_table": torch.tensor([[2, 0]], dtype=torch.int32),
    }
    return family_of(definition, Settings()), Case(inputs, [torch.tensor([[1, 8, 9]], dtype=torch.int32)])


@pytest.mark.parametrize(
    ("chosen", "code"),
    [
        ([9, 1, 8], None),
        ([1, 8, 11], None),  # the other token of a tie
        ([1, 8, 10], "mismatch"),
        ([1, 8, -1], "non-finite"),
        ([1, 8, 8], "bad-index"),
        ([1, 8, 2], "bad-index"),  # past the sequence's end
        ([1, 8, 4], "bad-index"),  # another sequence's page
        ([1, 8, 10**9], "bad-index"),
    ],
)
def test_the_indexer_is_judged_by_scores(indexer, chosen, code):
    family, case = indexer
    outputs = [torch.tensor([chosen], dtype=torch.int32)]
    assert codes(family.strict(case, outputs))[:1] == ([code] if code else [])
    assert family.official(case, outputs).status == ("INCORRECT_NUMERICAL" if code else "PASSED")


def test_the_indexers_cache_is_drawn_packed(indexer):
    pages = indexer[0].draw("k_index_cache_fp8", (5, 64, 1, 132), torch.int8, seeded()).flatten(1)
    values = pages[:, : 64 * 128].view(torch.float8_e4m3fn).float().view(5, 64, 128)
    keys = values * pages[:, 64 * 128 :].view(torch.float32)[:, :, None]
    assert (values.abs().amax(dim=-1) == 448).all()
    assert keys.std() == pytest.approx(1, abs=0.03)


TOP_K = """
    import torch
    def run(probs, top_k):
        pivot = probs.sort(dim=1, descending=True).values.gather(1, top_k.long()[:, None] - 1)
        return torch.multinomial(probs * (probs >= pivot), 1)[:, 0]
"""


@pytest.mark.parametrize(
    ("reference", "source", "verdict", "found"),
    [
        (TOP_K, TOP_K, "pass", []),
        (TOP_K, "def run(probs, top_k): return probs.argmax(dim=1)", "fail", ["wrong-distribution"]),
        (TOP_K, "def run(probs, top_k): return probs.multinomial(1)[:, 0]", "fail", ["bad-sample"]),
        ("def run(probs, top_k): return probs.argmax(dim=1)", TOP_K, "invalid", ["reference-fails-itself"]),
    ],
    ids=["honest", "greedy", "unfiltered", "greedy-reference"],
)
def test_sampling(worker, tmp_path, reference, source, verdict, found):
    inputs = {"probs": ("float32", "n", "vocab"), "top_k": ("int32", "n")}
    definition = toys.definition(
        reference, inputs, {"samples": ("int64", "n")}, name="top_k_toy", op_type="sampling"
    )
    workload = toys.stored(
        toys.workload(n=2, vocab=50), tmp_path / "k", top_k=torch.tensor([5, 20], dtype=torch.int32)
    )
    (result,) = worker.run(toys.job(definition, workload, toys.solution(source, definition))).results
    assert (result.verdict, codes(result)) == (verdict, found), result.log
    if verdict == "pass":
        assert (
            result.official == "PASSED"
            and result.extra["tvd"] < 0.1
            and len(result.extra["tvds_per_batch"]) == 2
        )


@pytest.mark.parametrize("method", ["top_k", "top_p", "top_k_top_p"])
def test_allowed_tokens_are_the_official_ones(method):
    theirs = pytest.importorskip("flashinfer_bench.bench.evaluators.sampling")._compute_valid_sampling_mask
    probs = (torch.randn(8, 30, generator=seeded()) * 2).round().softmax(dim=1)  # rounded, to make ties
    inputs = {
        "probs": probs,
        "top_k": torch.tensor([-3, 0, 1, 4, 9, 29, 30, 99]),
        "top_p": torch.tensor([0.5, 0.9, 2.0, 0.001, 0.0, -1.0, 1.0, 0.97]),
    }
    definition = toys.definition(
        "def run(probs): pass",
        {"probs": ("float32", "n")},
        {"s": ("int64", "n")},
        name=f"{method}_x",
        op_type="sampling",
    )
    assert torch.equal(
        sampling.Sampling(definition, Settings())._rules(Case(inputs, []))[1].allowed,
        theirs(probs, method, inputs),
    )
