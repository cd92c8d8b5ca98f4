"""One CUDA solution per binding, built, judged and timed through the command line."""

import pytest

from builders_samples import TORCH_CPP, TVM_CPP, evaluate, make_solution, on_gpu

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("binding", "sources"), [("tvm-ffi", TVM_CPP), ("torch", TORCH_CPP)], ids=["tvm-ffi", "torch"]
)
def test_a_cuda_solution_is_built_judged_and_timed(binding, sources, tmp_path):
    if binding == "tvm-ffi":
        pytest.importorskip("tvm_ffi")
    solution = make_solution(on_gpu(sources), "cuda", binding=binding)
    status, results = evaluate(tmp_path, [solution], "--device", "cuda", size=1 << 20)
    result = results[solution.name]
    assert (status, result["verdict"], result["official"]) == (0, "pass", "PASSED"), result["findings"]
    assert 0.001 < result["latency_ms"] < 1
    if result["timer"] == "cupti":
        assert ["scale_kernel" in launch["name"] for launch in result["launches"]] == [True]
    print(binding, result["latency_ms"], result["timer"])
