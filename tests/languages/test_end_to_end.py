"""Every language through `harness evaluate`, on a CPU."""

import shutil

import pytest

from builders_samples import TVM_CPP, evaluate, make_solution

pytest.importorskip("triton")
pytest.importorskip("tvm_ffi")
pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

LAUNCHER = """
from .kernels import scale

def run(x, factor, out):
    scale[lambda meta: [-(-len(x) // meta["BLOCK"])]](x, out, factor, len(x))
"""
KERNEL = """
import triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["n"])
@triton.jit
def scale(x, out, factor, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n)
    high = value.to(tl.bfloat16)
    low = (value - high).to(tl.bfloat16)
    tl.store(out + i, (high + high) * factor / 2 + low * factor, i < n)
"""
ASSEMBLY = (
    'tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x + i, i < n)], tl.float32, True, 1)'
)


def test_each_language_gets_the_verdict_that_names_whose_fault_it_is(tmp_path):
    solutions = [
        make_solution({"main.py": LAUNCHER, "kernels.py": KERNEL}, "triton", "bf16"),
        make_solution(
            {"main.py": LAUNCHER, "kernels.py": KERNEL.replace("tl.load(x + i, i < n)", ASSEMBLY)},
            "triton",
            "assembly",
        ),
        make_solution(TVM_CPP, "cpp", "cpp"),
        make_solution({"main.cpp": "int f() { return oops; }"}, "cpp", "misspelt"),
    ]
    status, results = evaluate(tmp_path, solutions, "--device", "cpu", "--compile-for", "sm_90,sm_100")
    assert status == 1
    assert {name: (result["verdict"], result["official"]) for name, result in results.items()} == {
        "bf16": ("pass", "PASSED"),
        "assembly": ("error", None),
        "cpp": ("pass", "PASSED"),
        "misspelt": ("fail", "COMPILE_ERROR"),
    }
    assert "inline assembly" in results["assembly"]["findings"][0]["message"]
    assert "main.cpp:1:18: error" in results["misspelt"]["findings"][0]["message"]
    for name in ("bf16", "assembly"):
        compiled = [(k["kernel"], k["target"], k["registers"] > 0) for k in results[name]["compiled"]]
        assert compiled == [("scale", "sm_90", True)] * 2 + [("scale", "sm_100", True)] * 2
