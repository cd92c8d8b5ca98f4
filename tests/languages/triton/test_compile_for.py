import gc
import json
import weakref

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from harness.languages.triton.compile_for import compile_choices  # noqa: E402
from harness.languages.triton.launches import record_launches  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def doubled(x):
    return 2 * x


@triton.jit
def add(a, b):
    return a + b


@triton.autotune([triton.Config({"BLOCK": 64}, num_warps=2)], key=[])
@triton.jit
def total(x, out, n, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = ACTIVATION(tl.load(x + i, i < n, other=0).to(tl.float32))
    tl.store(out, doubled(row).sum() + tl.reduce(row, 0, add) + 0 * tl.max(tl.sigmoid(row) + tl.rand(0, i)))


@triton.jit
def product(a, b, out, K: tl.constexpr):
    i, k = tl.arange(0, 64), tl.arange(0, K)
    result = tl.dot(tl.load(a + i[:, None] * K + k), tl.load(b + k[:, None] * 64 + i))
    tl.store(out + i[:, None] * 64 + i, result)


@triton.jit
def reverse(x):
    i = tl.arange(0, 2048)
    values = tl.load(x + i)
    tl.debug_barrier()
    tl.store(x + 2047 - i, values)


@triton.jit
def assembly(x):
    tl.store(x, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.float32, True, 1))


def compile_launches(launches, targets):
    return compile_choices([[launch] for launch in launches], targets, resources=True)["kernels"]


def rows_of(launch, targets=("sm_90",)):
    with record_launches(execute=False) as launches:
        launch()
    return compile_launches(launches, list(targets))


def test_each_distinct_launch_is_compiled_once_per_target_and_still_runs_afterwards():
    x, out = torch.ones(40, dtype=torch.bfloat16, device=DEVICE), torch.zeros(1, device=DEVICE)
    with record_launches() as launches:
        for n in (33, 34, 32):  # a multiple of 16 is compiled apart
            total[(1,)](x, out, n, doubled)
    assert out.item() == 32 * 6
    rows = json.loads(json.dumps(compile_launches(launches, ["sm_90", "sm_100"])))
    assert [(row["kernel"], row["target"], row["num_warps"], row["error"]) for row in rows] == [
        ("total", target, 2, None) for target in ("sm_90", "sm_100")
    ] * 2
    assert all(
        0 < row["registers"] < 64 and row["spill_bytes"] == 0 and row["shared_bytes"] > 0 for row in rows
    )
    assert rows[0]["constants"]["BLOCK"] == 64
    total[(1,)](x, out, 40, doubled)
    assert (out.item(), len(launches)) == (40 * 6, 3)


def test_spills_are_reported():
    (row,) = rows_of(lambda: reverse[(1,)](torch.zeros(2048), num_warps=1, maxnreg=32))
    assert row["registers"] <= 32 and row["spill_bytes"] > 0


@pytest.mark.parametrize(
    ("depth", "target", "words"), [(8, "sm_90", "K >= 16"), (512, "sm_120", "shared memory")]
)
def test_what_the_interpreter_lets_through_is_an_error_for_the_gpu(depth, target, words):
    x = torch.zeros(1, dtype=torch.bfloat16)
    (row,) = rows_of(lambda: product[(1,)](x, x, x, depth, num_warps=16), [target])
    assert words in row["error"]


def test_kernels_that_the_interpreter_cannot_run_compile():
    (row,) = rows_of(lambda: assembly[(1,)](torch.zeros(1)))
    assert row["error"] is None and row["registers"] > 0


def test_an_unknown_target_lists_the_known_ones():
    (row,) = rows_of(lambda: assembly[(1,)](torch.zeros(1)), ["sm_99"])
    assert "sm_100" in row["error"] and row["registers"] is None


def test_a_record_keeps_no_tensor_alive_that_was_passed_in_a_tuple():
    x = torch.ones(1, device=DEVICE)
    alive = weakref.ref(x)
    with record_launches(execute=False) as launches:
        assembly[(1,)]((x, None))
    del x
    gc.collect()
    assert (len(launches), alive()) == (1, None)
