"""Both prefill paths compile for Hopper and for the contest's Blackwell, which needs no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import gdn_oracle as oracle
from harness_kernels.common import nvrtc
from harness_kernels.gdn import prefill_cuda
from harness_kernels.gdn.prefill_job import Prefill

needs_nvrtc = pytest.mark.skipif(not nvrtc.available(), reason="needs cuda-bindings and NVRTC")

# Triton compiles nothing in a process whose interpreter is on.
COMPILE_TRITON = """
import gdn_oracle, triton
from harness_kernels.gdn import prefill_triton
from harness_kernels.gdn.prefill_job import Prefill
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

x = gdn_oracle.make_prefill_inputs([40], device="cpu")
job = Prefill(x.q, x.k, x.v, x.v, x.cu_seqlens, 1.0, x.a, x.b, x.A_log, x.dt_bias, x.state, x.state)
target = GPUTarget("cuda", 100, 32)
backend = make_backend(target)
for kernel, _, arguments, options in prefill_triton.plan(job, prefill_triton.Tiling()):
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **options)
    options, *source = kernel._pack_args(backend, options, *bound)
    ptx = triton.compile(ASTSource(kernel, *source), target=target, options=vars(options)).asm["ptx"]
    print(options.num_warps, "mma.sync" in ptx, "tcgen05" in ptx)
"""


@needs_nvrtc
@pytest.mark.parametrize("architecture", prefill_cuda.ARCHITECTURES.values())
@pytest.mark.parametrize("whole_head", [False, True])
def test_cuda_kernel_compiles_once(architecture, whole_head, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x = oracle.make_prefill_inputs([40])
    job = Prefill(x.q, x.k, x.v, x.v, x.cu_seqlens, 1.0, x.a, x.b, x.A_log, x.dt_bias, x.state, x.state)
    sources = prefill_cuda.sources(prefill_cuda.settings(job, architecture == "sm_90a", whole_head))
    cubin = nvrtc.compile_cubin(*sources, architecture)
    assert cubin.startswith(b"\x7fELF") and b"gdn_prefill" in cubin
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcCreateProgram", None)
    assert nvrtc.compile_cubin(*sources, architecture) == cubin


@needs_nvrtc
def test_compiler_messages_reach_the_user():
    with pytest.raises(RuntimeError, match="mistake"):
        nvrtc.compile_cubin("mistake x;", {}, "sm_90a")


def test_no_length_is_compiled_in():
    jobs = (oracle.make_prefill_inputs(lengths) for lengths in ([1], [5, 70]))
    first, second = (Prefill(x.q, x.k, x.v, x.v, x.cu_seqlens, 1.0, x.a, source=x.state) for x in jobs)
    assert prefill_cuda.settings(first, True) == prefill_cuda.settings(second, True)


def test_triton_path_avoids_the_blackwell_instructions_known_to_race():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(oracle.__file__).parent), *sys.path])
    run = subprocess.run(
        [sys.executable, "-c", COMPILE_TRITON], env=environment, capture_output=True, text=True
    )
    assert run.stdout.splitlines() == ["2 True False"] * 2, run.stderr
