"""How prefill's kernels are built. test_builds.py compiles them for every GPU."""

from contextlib import ExitStack

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import gdn_oracle as oracle
from harness.languages.triton.interpreter.jit_functions import JitFunctions
from harness_kernels.common import gpus, nvrtc, tma
from harness_kernels.gdn.prefill import cuda_path, triton_path
from harness_kernels.gdn.prefill.job import Checkpoints, Prefill

needs_nvrtc = pytest.mark.skipif(not gpus.has_nvrtc(), reason="needs cuda-bindings and NVRTC")


@needs_nvrtc
def test_a_kernel_compiles_once_and_names_its_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = 'extern "C" __global__ void one(int* x) { *x = 1; }', {}, "sm_90a", "named.cu"
    cubin = nvrtc.compile_cubin(*source)
    assert cubin.startswith(b"\x7fELF") and b".debug_line" in cubin and b"named.cu" in cubin
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcCreateProgram", None)
    assert nvrtc.compile_cubin(*source) == cubin


@needs_nvrtc
def test_compiler_messages_reach_the_user():
    with pytest.raises(RuntimeError, match="mistake"):
        nvrtc.compile_cubin("mistake x;", {}, "sm_90a")


@pytest.mark.parametrize(("tokens", "driver", "kept"), [(511, 13010, 0), (512, 13010, 1), (511, 13020, 1)])
def test_small_tensor_maps_lose_the_bit_that_old_drivers_set_wrongly(tokens, driver, kept):
    x = oracle.make_prefill_inputs([tokens], heads=(1, 1))
    boxes = cuda_path.boxes(Prefill(x.q, x.k, x.v, x.v, x.cu_seqlens, 1.0))[0]
    patched = int.from_bytes(tma.patch_small_map(b"\xff" * 128, boxes, driver), "little")
    assert patched >> 85 & 1 == kept and patched.bit_count() == 1023 + kept


def test_no_length_is_compiled_in():
    jobs = (oracle.make_prefill_inputs(lengths) for lengths in ([1], [5, 70]))
    first, second = (Prefill(x.q, x.k, x.v, x.v, x.cu_seqlens, 1.0, x.a, source=x.state) for x in jobs)
    assert cuda_path.settings(first, True, "half_head") == cuda_path.settings(second, True, "half_head")


def test_triton_path_fits_the_largest_head_and_avoids_instructions_known_to_race(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("triton.runtime.cache.triton_key", str)  # Hashing all of Triton takes seconds.
    x = oracle.make_prefill_inputs([40], dim=256, device="cpu")
    job = Prefill(x.q, x.k, x.v, x.v, x.cu_seqlens, 1.0, x.a, x.b, x.A_log, x.dt_bias, x.state, x.state)
    job = job._replace(checkpoints=Checkpoints(x.state, 64, *[x.cu_seqlens] * 3))
    target = GPUTarget("cuda", 100, 32)
    with ExitStack() as stack:
        jitted = JitFunctions(stack)
        for kernel, _, arguments, options in triton_path.plan(job, triton_path.gpu_tiling(256, 2)):
            kernel, backend = jitted.of(kernel), make_backend(target)
            bind = create_function_from_signature(kernel.signature, kernel.params, backend)
            options, *source = kernel._pack_args(backend, options, *bind(*arguments, **options))
            unoptimised = vars(options) | {"ptx_options": "--opt-level 0"}
            compiled = triton.compile(ASTSource(kernel, *source), target, unoptimised)
            assert options.num_warps == 2 and compiled.metadata.shared <= 99 * 1024
            assert "mma.sync" in compiled.asm["ptx"] and "tcgen05" not in compiled.asm["ptx"]
