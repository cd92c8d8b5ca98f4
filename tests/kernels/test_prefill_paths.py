"""Every prefill kernel against the float64 recurrence. On a CPU, Triton is interpreted and CUDA emulated."""

import shutil
from functools import partial
from itertools import pairwise

import pytest
import torch

import gdn_oracle as oracle
import prefill_emulator
from harness_kernels.gdn import prefill_cuda, prefill_triton
from harness_kernels.gdn.prefill_job import Prefill

ON_GPU = torch.cuda.is_available()
HEADS = (4, 8) if ON_GPU else (1, 2)
SCALE = 128**-0.5


@pytest.fixture(params=["triton", "cuda-wgmma", "cuda-mma", "cuda-wgmma-whole", "cuda-mma-whole"])
def launch(request, monkeypatch):
    if request.param == "triton":
        return prefill_triton.launch
    wgmma = "wgmma" in request.param
    if "whole" in request.param:
        monkeypatch.setattr(prefill_cuda, "_split", lambda *_: 0)
    if ON_GPU:
        if torch.cuda.get_device_capability() not in prefill_cuda.ARCHITECTURES:
            pytest.skip("the CUDA kernel is not for this GPU")
        return partial(prefill_cuda.launch, wgmma=wgmma)
    if not shutil.which("g++"):
        pytest.skip("emulating the CUDA kernel needs g++")
    return partial(prefill_emulator.launch, wgmma=wgmma)


def poisoned(like):
    return torch.full_like(like, torch.nan)


def contest_job(x):
    outputs = {"out": poisoned(x.v), "target": poisoned(x.state)}
    return Prefill(
        x.q, x.k, x.v, cu_seqlens=x.cu_seqlens, scale=SCALE, g=x.a, beta=x.b, A_log=x.A_log,
        dt_bias=x.dt_bias, source=x.state, beta_is_logit=True, zero_empty=True, **outputs,
    )  # fmt: skip


def assert_close(actual, expected, leading, atol=0.01):
    """The contest's rule, and a relative error per token or per state of half the harness's limit."""
    assert oracle.relative_error(actual, expected, leading) < 0.01
    assert ((actual - expected).abs() <= (0.01 * expected.abs()).clamp_min(atol)).all()


def check(launch, x, atol=0.01):
    before = [tensor.clone() for tensor in vars(x).values()]
    job = contest_job(x)
    launch(job)
    output, state = oracle.prefill(*before)
    assert_close(job.out, output, 1, atol)
    assert_close(job.target, state, 2, atol)
    assert all(map(torch.equal, before, vars(x).values()))


@pytest.mark.parametrize(
    ("lengths", "decay"),
    [
        ([1], "mixed"),
        ([33, 31], "strong"),
        ([32, 63, 65], "weak"),
        ([0, 3, 0, 0, 64, 2, 2, 35, 0], "mixed"),
        ([257, 256], "mixed"),
    ],
    ids=str,
)
def test_ragged_batches(launch, lengths, decay):
    check(launch, oracle.make_prefill_inputs(lengths, heads=HEADS, decay=decay))


@pytest.mark.parametrize("keys", ["unit", "correlated", "repeated"])
def test_long_sequence_that_hardly_decays(launch, keys):
    check(launch, oracle.make_prefill_inputs([550], heads=HEADS, decay="weak", keys=keys))


@pytest.mark.parametrize(("values", "queries"), [(2.0**-30, 2.0**20), (2.0**30, 2.0**-30)])
def test_magnitudes_outside_half_precision(launch, values, queries):
    x = oracle.make_prefill_inputs([40], heads=HEADS)
    x.v, x.state, x.q = x.v * values, x.state * values, x.q * queries
    check(launch, x, atol=0.01 * values * max(queries, 1))


@pytest.mark.parametrize("logit", [-100.0, -18.0, 100.0])
def test_raw_gates_at_their_extremes(launch, logit):
    x = oracle.make_prefill_inputs([65], heads=HEADS)
    x.a.fill_(logit)
    x.b[::2] = logit
    x.A_log.fill_(15.0 if logit == -18 else 0.0)  # A softplus that rounds to zero would lose this decay.
    if logit == 100:
        x.b.abs_()
    check(launch, x)


def test_no_initial_state_means_zero(launch):
    x = oracle.make_prefill_inputs([35, 0, 2], heads=HEADS)
    job = contest_job(x)._replace(source=None)
    launch(job)
    output, state = oracle.prefill(**{**vars(x), "state": None})
    assert_close(job.out, output, 1)
    assert_close(job.target, state, 2)


@pytest.mark.parametrize(
    "logs",
    [[-5.0] * 65, [0.0] * 65, [-1e6] + [-0.01] * 64, [-0.01] * 20 + [-torch.inf] + [-0.01] * 44],
    ids=["steep", "none", "one-huge", "reset"],
)
def test_given_log_decays(launch, logs):
    x = oracle.make_prefill_inputs([65], heads=HEADS)
    g = torch.tensor(logs, device=oracle.DEVICE)[:, None].repeat(1, HEADS[1])
    beta = x.b.float().sigmoid()
    job = Prefill(x.q, x.k, x.v, poisoned(x.v), x.cu_seqlens, SCALE, g, beta, g_is_log=True)
    job = job._replace(source=x.state, target=poisoned(x.state))
    launch(job)
    output, state = oracle.recurrence(x.q, x.k, x.v, g.double().exp(), beta, x.state[0])
    assert_close(job.out, output, 1)
    assert_close(job.target[0], state, 1)


def test_nan_stays_in_its_sequence(launch):
    x = oracle.make_prefill_inputs([5, 40, 37], heads=HEADS)
    clean = contest_job(x)
    launch(clean)
    for tensor in (x.q, x.k, x.v, x.a, x.b):
        tensor[5:45] = torch.nan
    job = contest_job(x)
    launch(job)
    assert job.out[5:45].isnan().all()
    assert torch.equal(job.out[:5], clean.out[:5]) and torch.equal(job.out[45:], clean.out[45:])
    assert torch.equal(job.target[::2], clean.target[::2])


def test_offsets_outside_the_tokens_are_clamped(launch):
    x = oracle.make_prefill_inputs([10, 30, 0], heads=HEADS)
    guarded = torch.full((120, *x.v.shape[1:]), 7.0, dtype=x.v.dtype, device=oracle.DEVICE)
    offsets = torch.tensor([-35, 10, 2**33 + 20, 75], device=oracle.DEVICE)
    job = contest_job(x)._replace(out=guarded[40:80], cu_seqlens=offsets)
    launch(job)
    assert_close(job.out, oracle.prefill(**vars(x))[0], 1)
    assert (guarded[:40] == 7).all() and (guarded[80:] == 7).all()


def test_pool_with_views_half_precision_and_normalisation(launch):
    lengths, reads, writes = [40, 3, 0, 33, 5], [2, -1, 2, 2, 6], [0, 1, 3, -1, 6]
    x = oracle.make_prefill_inputs(lengths, heads=(2, 6), keys="raw", dtype=torch.float16)
    q, k, v = torch.cat([x.q, x.k, x.v], 1).split([2, 2, 6], 1)
    alpha, beta = torch.stack(oracle.gates(x.A_log, x.a, x.dt_bias, x.b), -1).float().unbind(-1)
    memory = torch.randn(16, 6, 128, 128, generator=torch.manual_seed(0)).to(oracle.DEVICE, torch.bfloat16)
    expected = memory.double()
    pool, expected_pool = memory[2:14:2], expected[2:14:2]
    slots = torch.tensor([reads, writes], dtype=torch.int32, device=oracle.DEVICE).T.contiguous()
    job = Prefill(q, k, v, poisoned(x.v), x.cu_seqlens.int(), 0.3, alpha, beta, normalise=True)
    launch(job._replace(source=pool, target=pool, read_slots=slots[:, 0], write_slots=slots[:, 1]))

    for (start, end), read, write in zip(pairwise(x.cu_seqlens.tolist()), reads, writes, strict=True):
        tokens = (t[start:end] for t in (oracle.l2norm(q), oracle.l2norm(k), v, alpha, beta))
        first = expected_pool[read] if 0 <= read < 6 else torch.zeros_like(expected_pool[0])
        output, state = oracle.recurrence(*tokens, first, 0.3)
        assert_close(job.out[start:end], output, 1)
        if 0 <= write < 6:
            expected_pool[write] = state
    assert_close(memory, expected, 2)
    exact = [row for row in range(16) if row not in (2, 4)]
    assert torch.equal(memory[exact].double(), expected[exact])


@pytest.mark.skipif(ON_GPU or not shutil.which("g++"), reason="for the emulator, which needs g++")
def test_result_depends_on_neither_the_split_nor_the_order_of_warps():
    x = oracle.make_prefill_inputs([222, 290], heads=HEADS)
    jobs = {size: contest_job(x) for size in (1, 4, 16, 32)}
    for size, job in jobs.items():
        prefill_emulator.launch(job, multiprocessors=size, seed=size)
    assert [prefill_cuda.plan(job, size)[1].split for size, job in jobs.items()] == [0, 1, 2, 3]
    for job in jobs.values():
        assert torch.equal(job.out, jobs[4].out) and torch.equal(job.target, jobs[4].target)


@pytest.mark.skipif(ON_GPU or not shutil.which("g++"), reason="for the emulator, which needs g++")
def test_second_layer_of_blocks_changes_no_bit():
    x = oracle.make_prefill_inputs([0, 40, 200, 330], heads=(1, 1), decay="weak")
    alone, relayed, in_place = contest_job(x), contest_job(x), contest_job(x)
    in_place = in_place._replace(source=in_place.target.copy_(x.state)[:])
    for job, size, layers in ((alone, 15, 1), (relayed, 16, 2), (in_place, 16, 1)):
        assert prefill_cuda.plan(job, size)[0] == (8, layers)
        prefill_emulator.launch(job, multiprocessors=size)
        assert torch.equal(job.out, alone.out) and torch.equal(job.target, alone.target)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "lengths", [[100], [2000, 77], [1200, 1190, 519, 1210, 1201, 1199, 1205], [70] * 60], ids=len
)
def test_repeated_runs_are_bitwise_equal(launch, lengths):
    x = oracle.make_prefill_inputs(lengths, decay="weak")
    first = contest_job(x)
    launch(first)
    for _ in range(100):
        job = contest_job(x)
        launch(job)
        assert torch.equal(job.out, first.out) and torch.equal(job.target, first.target)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [384, 385, 8192])
def test_far_more_blocks_than_the_gpu_holds(launch, count):
    x = oracle.make_prefill_inputs([1], decay="weak")
    tokens = oracle.make_inputs((count,), 0)
    x.q, x.k, x.v, x.a, x.b = tokens.q, tokens.k, tokens.v, tokens.a, tokens.b
    x.state, x.cu_seqlens = x.state.repeat(count, 1, 1, 1), torch.arange(count + 1, device="cuda")
    job = contest_job(x)
    launch(job)
    assert not job.out.isnan().any() and not job.target.isnan().any()
    alpha, beta = oracle.gates(x.A_log, x.a, x.dt_bias, x.b)
    for i in (0, count // 2, count - 1):
        output, state = oracle.recurrence(*(t[i : i + 1] for t in (x.q, x.k, x.v, alpha, beta)), x.state[i])
        assert_close(job.out[i : i + 1], output, 1)
        assert_close(job.target[i], state, 1)


@pytest.mark.gpu
def test_graph_replays_with_other_offsets(launch):
    x = oracle.make_prefill_inputs([10] * 12)
    job = contest_job(x)
    launch(job)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(job)
    x.cu_seqlens.copy_(torch.tensor([0, 0, 1, 2, 3, 100, 100, 101, 105, 106, 110, 120, 120]))
    graph.replay()
    output, state = oracle.prefill(**vars(x))
    assert_close(job.out, output, 1)
    assert_close(job.target, state, 2)


@pytest.mark.gpu
def test_slot_past_two_billion_elements(launch):
    x = oracle.make_prefill_inputs([40])
    pool = torch.empty(16385, 8, 128, 128, dtype=torch.bfloat16, device="cuda")
    pool[-1] = x.state[0]
    x.state = pool[-1:].clone()
    slots = torch.tensor([16384], dtype=torch.int32, device="cuda")
    launch(contest_job(x)._replace(source=pool, target=pool, read_slots=slots, write_slots=slots))
    assert_close(pool[-1:], oracle.prefill(**vars(x))[1], 2)
