"""One small operator, out = x * factor, written in every language."""

from dataset_samples import harness_json, write
from harness.schema.definition import Definition
from harness.schema.solution import Solution

SCALE = Definition.model_validate(
    {
        "name": "scale",
        "op_type": "elementwise",
        "axes": {"n": {"type": "var"}},
        "inputs": {"x": {"shape": ["n"], "dtype": "float32"}, "factor": {"shape": None, "dtype": "float32"}},
        "outputs": {"out": {"shape": ["n"], "dtype": "float32"}},
        "reference": "def run(x, factor):\n    return x * factor\n",
    }
)

TVM_CPP = {
    "binding.cpp": """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include "lib/scale.h"

void run(tvm::ffi::TensorView x, double factor, tvm::ffi::TensorView out) {
  scale(static_cast<float*>(x.data_ptr()), factor, static_cast<float*>(out.data_ptr()), x.numel());
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
""",
    "lib/scale.h": "void scale(const float* x, float factor, float* out, long n);\n",
    "lib/scale.cpp": """
#include "lib/scale.h"

void scale(const float* x, float factor, float* out, long n) {
  for (long i = 0; i < n; ++i) out[i] = x[i] * factor;
}
""",
}

# pybind11 alone compiles several times faster than torch/extension.h.
TORCH_CPP = {
    **TVM_CPP,
    "binding.cpp": """
#include <pybind11/pybind11.h>
#include "lib/scale.h"

static float* data(pybind11::object tensor) {
  return reinterpret_cast<float*>(tensor.attr("data_ptr")().cast<uintptr_t>());
}

void run(pybind11::object x, float factor, pybind11::object out) {
  scale(data(x), factor, data(out), x.attr("numel")().cast<long>());
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
""",
}

_CUDA_SCALE = """
#include "lib/scale.h"

__global__ void scale_kernel(const float* x, float factor, float* out, long n) {
  long i = blockIdx.x * 256L + threadIdx.x;
  if (i < n) out[i] = x[i] * factor;
}

void scale(const float* x, float factor, float* out, long n) {
  scale_kernel<<<(n + 255) / 256, 256>>>(x, factor, out, n);
}
"""


def on_gpu(sources):
    """The same binding round a CUDA kernel."""
    return {path: text for path, text in sources.items() if path != "lib/scale.cpp"} | {
        "lib/scale.cu": _CUDA_SCALE
    }


def make_solution(sources, language="python", name="sample", **spec):
    """The first source is the entry file."""
    spec = {
        "language": language,
        "target_hardware": ["cuda"],
        "entry_point": f"{next(iter(sources))}::run",
        **spec,
    }
    return Solution.model_validate(
        {
            "name": name,
            "definition": SCALE.name,
            "author": "tests",
            "spec": spec,
            "sources": [{"path": path, "content": content} for path, content in sources.items()],
        }
    )


def evaluate(folder, solutions, *options, size=100):
    """`harness evaluate` on one workload: its exit status, and its results by solution name."""
    inputs = {"x": {"type": "random"}, "factor": {"type": "scalar", "value": 1.5}}
    line = {"definition": SCALE.name, "workload": {"uuid": "only", "axes": {"n": size}, "inputs": inputs}}
    write(folder / "data/definitions/elementwise/scale.json", SCALE.model_dump_json())
    write(folder / "data/workloads/elementwise/scale.jsonl", [line])
    files = [write(folder / f"{solution.name}.json", solution.model_dump_json()) for solution in solutions]
    status, report = harness_json("evaluate", *files, "--dataset", folder / "data", *options)
    return status, {result["solution"]: result for result in report["results"]}
