"""An operation that the interpreter has seen before, or a large access, gives what the plain way would."""

import pytest
import torch

from harness.languages.triton.interpreter import patch
from toys import DEVICE

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402


@pytest.fixture(autouse=True)
def patched():
    patch()


@triton.jit
def alike(x, y, out):
    i = tl.arange(0, 2)
    a, b = tl.load(x + i), tl.load(y + i)
    tl.store(out + i, a - a)
    tl.store(out + 2 + i, a - b)
    tl.store(out + 4 + i, a * 33554433)
    tl.store(out + 6 + i, a * 33554433.0)  # rounded to 24 bits
    tl.store(out + 8 + i, tl.where(a > 2, a, b))
    tl.store(out + 10 + i, tl.where(a > 2, y=a, x=b))


def test_operations_that_look_alike_are_kept_apart():
    out = torch.empty(6, 2, dtype=torch.int64, device=DEVICE)
    for x, y in (([1, 4], [7, 9]), ([8, 2], [3, 5])):
        a, b = (torch.tensor(values, device=DEVICE) for values in (x, y))
        alike[(1,)](a, b, out)
        chosen = [a.where(a > 2, b), b.where(a > 2, a)]
        assert out.equal(torch.stack([0 * a, a - b, a * 33554433, a * 33554432, *chosen]))


@triton.jit
def fallback(x, out):
    program = tl.program_id(0)
    tl.store(out + program, tl.load(x, program > 2, other=program.to(tl.int8)))


def test_a_scalar_that_was_zero_the_first_time_is_not_taken_for_zero():
    out = torch.empty(4, dtype=torch.int8, device=DEVICE)
    fallback[(4,)](out.new_tensor([9]), out)
    assert out.tolist() == [0, 1, 2, 9]


@triton.jit
def gather(x, where, out, n):
    i = tl.arange(0, 32)[:, None] + 32 * tl.arange(0, 32)[None, :]
    at = tl.load(where + i)
    tl.store(
        out + tl.trans(i), tl.trans(tl.load(x + at, at < n, other=1)), tl.trans(at % 7 != 1) | (n == 2000)
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("n", [0, 1500, 2000])
def test_large_accesses_heed_their_masks(dtype, n):
    where = torch.randperm(2000, generator=torch.Generator().manual_seed(0))[:1024].to(DEVICE)
    x, out = (torch.arange(2000, device=DEVICE) % 251).to(dtype), torch.zeros_like(where, dtype=dtype)
    gather[(1,)](x, where, out, n)
    assert out.equal(x[where].masked_fill(where >= n, 1).masked_fill((where % 7 == 1) & (n != 2000), 0))


@pytest.mark.skipif(DEVICE != "cpu", reason="needs the interpreter")
@pytest.mark.parametrize(
    ("shift", "room", "verb"), [(1, 1024, "loads"), (-1, 1024, "loads"), (0, 1023, "stores")]
)
def test_a_large_access_one_element_too_far_is_caught(shift, room, verb):
    with pytest.raises(IndexError, match=f"gather {verb} out of bounds"):
        gather[(1,)](torch.zeros(1024), torch.arange(1024) + shift, torch.zeros(room), 2000)
