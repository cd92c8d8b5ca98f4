"""Operations that Triton 3.6's own interpreter gets wrong. Compiled, each is the plain operation."""

import triton
import triton.language as tl


@triton.constexpr_function
def interpreted():
    return triton.knobs.runtime.interpret


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """x.to(dtype). The interpreter truncates to bf16, which makes a state drift."""
    if interpreted() and dtype == tl.bfloat16 and x.dtype != tl.bfloat16:
        wide = x.to(tl.float32)
        bits = wide.to(tl.uint32, bitcast=True)
        nearest = tl.where(wide == wide, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        return nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def store(pointer, value, mask=None):
    tl.store(pointer, narrow(value, pointer.dtype.element_ty), mask)


@triton.jit
def dot(left, right, total=None):
    """total + left @ right, with fp32 operands read as TF32. The interpreter multiplies bf16's bits."""
    if interpreted() and left.dtype == tl.bfloat16:
        return tl.dot(left.to(tl.float32), right.to(tl.float32), total)
    else:
        return tl.dot(left, right, total, input_precision="tf32")


@triton.jit
def loop_bound(count):
    """For `range`, which under NumPy 2.4 takes none of the interpreter's scalars."""
    if interpreted():
        return count.handle.data.item()
    else:
        return count


@triton.jit
def fence_async():
    """Orders ordinary writes to global memory before TMA's reads, on a GPU that has TMA."""
    if not interpreted() and tl.target_info.cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise("fence.proxy.async.global;", "=r", [], tl.int32, is_pure=False, pack=1)
