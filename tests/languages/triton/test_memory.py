"""The interpreter checks every access against the allocation that its pointer came from."""

import pytest
import torch

from harness.languages.triton.interpreter import patch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")


@pytest.fixture(autouse=True)
def patched():
    patch()


@triton.jit
def fetch(pointers):
    return tl.load(pointers)


@triton.jit
def touch(x, y, shift, HOW: tl.constexpr):
    at = tl.program_id(0) * 8 + tl.arange(0, 8) + shift
    if HOW == "load":
        fetch(x + at)
    elif HOW == "store":
        tl.store(x + at, 1)
    elif HOW == "add":
        tl.atomic_add(x + at, 1)
    elif HOW == "swap":
        tl.atomic_cas(x + at, tl.zeros([8], x.dtype.element_ty), tl.full([8], 1, x.dtype.element_ty))
    elif HOW == "scalar":
        tl.store(x + 15 + shift, 1)
    elif HOW == "either":
        tl.store(tl.where(at % 2 == 0, x + at, y + at), 1)
    elif HOW == "through an integer":
        tl.store(x.to(tl.int64).to(tl.pointer_type(x.dtype.element_ty)) + at, 1)
    elif HOW == "wider":
        tl.load((x + 14 + shift).to(tl.pointer_type(tl.int64)))
    elif HOW == "descriptor":
        tl.make_tensor_descriptor(x, [16 + shift], [1], [32]).load([0])
    elif HOW == "masked":
        tl.store(x + at, 1, at < 16)


@pytest.mark.parametrize(
    "how", ["load", "store", "add", "swap", "scalar", "either", "through an integer", "wider", "descriptor"]
)
def test_one_element_too_far_is_caught_and_the_last_one_is_not(how):
    x, y = torch.zeros(16), torch.zeros(32)
    touch[(2,)](x, y, 0, how)
    with pytest.raises(IndexError, match=r"touch \w+ out of bounds at test_memory.py:\d+.* of `x`"):
        touch[(2,)](x, y, 1, how)


def test_the_finding_names_kernel_line_program_and_offset():
    line = fetch.fn.__code__.co_firstlineno + 2
    with pytest.raises(IndexError) as caught:
        touch[(3,)](torch.zeros(16), None, 0, "load")
    assert str(caught.value).startswith(
        f"touch loads out of bounds at test_memory.py:{line}, in program (2, 0, 0): "
        "offset 16 of `x`, whose allocation holds offsets 0 to 15 (and 7 more)"
    )


def test_landing_in_another_argument_is_no_excuse():
    x, y = torch.zeros(16), torch.zeros(16)
    with pytest.raises(IndexError, match="of `x`"):
        touch[(1,)](x, y, (y.data_ptr() - x.data_ptr()) // 4, "store")
    assert not y.any()


@pytest.mark.parametrize("shift", [-1, 1 << 40, 1 << 60])
def test_any_distance_is_safe(shift):
    for x in (torch.zeros(16), torch.zeros(0), torch.zeros(16, dtype=torch.bfloat16)):
        with pytest.raises(IndexError):
            touch[(1,)](x, x, shift, "add")


def test_masked_lanes_and_the_rest_of_a_views_allocation_are_allowed():
    whole = torch.zeros(16)
    touch[(1,)](whole[8:9], None, -8, "store")
    touch[(4,)](whole, None, 12, "masked")
    assert whole.tolist() == [1] * 8 + [0] * 4 + [1] * 4


@triton.jit
def indirect(table, x, KEEP: tl.constexpr):
    if KEEP:
        tl.store(table, x.to(tl.int64))
    else:
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 7)


def test_pointers_from_a_table_work():
    x, y = torch.zeros(2, 1).unbind()
    table = torch.tensor([x.data_ptr()])
    indirect[(1,)](table, None, False)
    indirect[(1,)](table, y, True)
    indirect[(1,)](table, None, False)
    assert (x.item(), y.item()) == (7, 7)


@triton.jit
def described(source):
    source.load([0])


def test_a_descriptor_from_the_host_is_checked():
    x = torch.zeros(16)
    described[(1,)](TensorDescriptor(x, [16], [1], [32]))
    with pytest.raises(IndexError, match="offset 16 of `source`"):
        described[(1,)](TensorDescriptor(x, [17], [1], [32]))


@triton.jit
def fill(x, rows, BLOCK: tl.constexpr):
    tl.make_tensor_descriptor(x, [rows, 64], [64, 1], [BLOCK, 64]).store(
        [0, 0], tl.full([BLOCK, 64], 1.0, tl.float32)
    )


@pytest.mark.parametrize("rows", [15, 16])
def test_a_large_block_is_stored_through_a_descriptor(rows):
    x = torch.zeros(16, 64)
    fill[(1,)](x, rows, 16)
    assert x.sum(dim=1).tolist() == [64] * rows + [0] * (16 - rows)
