import shutil

import pytest
import torch

import harness
import toys
from harness.candidate.builders.toolchain import cuda_home
from harness.contest.rules import CONTEST_KERNELS, MOE
from harness.dataset.load import open_dataset
from harness.solutions.pack import pack_config
from harness.submission.rules import check_entry

_, ATTENTION, INDEXER, DECODE, PREFILL = CONTEST_KERNELS
SMALL = {
    DECODE: {"axes": {"batch_size": 2}},
    PREFILL: {"workload": "edge-empty-sequences", "edge_cases": True},
    ATTENTION: {"workload": "edge-empty-rows", "edge_cases": True},
    INDEXER: {"axes": {"batch_size": 1, "max_num_pages": 33}},
    MOE: {"workload": "w"},
}
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

MOE_REFERENCE = """
import torch

def run(logits, bias, x, x_scale, w1, w1_scale, w2, w2_scale, offset, factor):
    def scaled(w, scale):
        return w.float() * torch.kron(scale, torch.ones(128, 128, device=w.device))

    x = x.float() * x_scale.T.repeat_interleave(128, 1)
    output = torch.zeros_like(x)
    for token, score in enumerate(logits.sigmoid()):
        rank = (score + bias).tolist()
        groups = sorted(range(8), key=lambda g: sum(sorted(rank[32 * g : 32 * g + 32])[-2:]))[-4:]
        chosen = sorted((e for e in range(256) if e // 32 in groups), key=rank.__getitem__)[-8:]
        for e in (e - offset for e in chosen if 0 <= e - offset < len(w1)):
            up, gate = (scaled(w1[e], w1_scale[e]) @ x[token]).chunk(2)
            share = factor * score[e + offset] / score[chosen].sum()
            output[token] += share * (scaled(w2[e], w2_scale[e]) @ (up * gate * gate.sigmoid()))
    return output.bfloat16()
"""


def small_moe(folder):
    """The contest's takes 1.4 GB of weights. This has its routing and its layouts."""
    fp8 = "float8_e4m3fn"
    inputs = {
        "routing_logits": ("float32", "seq_len", "num_experts"),
        "routing_bias": ("bfloat16", "num_experts"),
        "hidden_states": (fp8, "seq_len", "hidden"),
        "hidden_states_scale": ("float32", "two", "seq_len"),
        "gemm1_weights": (fp8, "num_local_experts", "both_halves", "hidden"),
        "gemm1_weights_scale": ("float32", "num_local_experts", "two", "two"),
        "gemm2_weights": (fp8, "num_local_experts", "hidden", "inner"),
        "gemm2_weights_scale": ("float32", "num_local_experts", "two", "one"),
        "local_expert_offset": ("int32", None),
        "routed_scaling_factor": ("float32", None),
    }
    axes = {"num_experts": 256, "num_local_experts": 8, "hidden": 256, "inner": 128, "both_halves": 256}
    output = {"output": ("bfloat16", "seq_len", "hidden")}
    axes |= {"one": 1, "two": 2}
    definition = toys.definition(MOE_REFERENCE, inputs, output, name=MOE, op_type="moe", axes=axes)
    workload = toys.workload(scalars={"local_expert_offset": 64, "routed_scaling_factor": 2.5}, seq_len=35)
    bias = torch.zeros(256, dtype=torch.bfloat16)
    bias[64:68] = torch.tensor([1, 0.2, 0.2, 0.1])  # one expert gets every token, and more than a tile
    folder.mkdir()
    return toys.write_dataset(folder, definition, toys.stored(workload, folder / "b", routing_bias=bias))


def started(bench, tmp_path, name, language):
    dataset = small_moe(tmp_path / "data") if name == MOE else "bundled"
    bench.init(name, tmp_path / "entry", dataset=dataset, language=language)
    return tmp_path / "entry", dataset


@pytest.mark.parametrize("language", ["triton", pytest.param("cuda", marks=[pytest.mark.gpu, needs_nvcc])])
@pytest.mark.parametrize("name", CONTEST_KERNELS)
def test_a_starter_is_a_kernel_that_passes(bench, tmp_path, name, language):
    entry, dataset = started(bench, tmp_path, name, language)
    assert "import reference" not in next(entry.glob("solution/*/kernel.*")).read_text()
    if toys.DEVICE == "cpu":  # one call is enough for the interpreter, and debug makes no other
        flags = {key: value for key, value in SMALL[name].items() if key != "edge_cases"}
        bench.debug(entry, dataset=dataset, trials=1, **flags).assert_passed()
    else:
        bench.evaluate(entry, dataset=dataset, trials=1, iterations=3, **SMALL[name]).assert_passed()


@pytest.mark.parametrize("language", ["triton", "cuda", "python"])
@pytest.mark.parametrize("name", CONTEST_KERNELS)
def test_a_starter_keeps_the_rules(tmp_path, name, language):
    entry, dataset = started(harness.Bench(), tmp_path, name, language)
    packed = pack_config(entry / "config.toml")
    assert list(check_entry(packed, open_dataset(str(dataset)).definitions[name])) == []
    assert ("reference.run(" in packed.solution.contents[packed.solution.entry_file]) == (
        language == "python"
    )


@needs_nvcc
def test_the_contests_builder_builds_a_cuda_starter(tmp_path, monkeypatch):
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path / "fib"))
    monkeypatch.setenv("CUDA_HOME", str(cuda_home()))
    monkeypatch.setenv("TVM_FFI_CUDA_ARCH_LIST", "10.0")
    official = pytest.importorskip("flashinfer_bench.data")
    builders = pytest.importorskip("flashinfer_bench.compile.builders")
    entry, _ = started(harness.Bench(), tmp_path, DECODE, "cuda")
    definition = official.Definition.model_validate_json(
        open_dataset("bundled").definitions[DECODE].model_dump_json()
    )
    solution = official.Solution.model_validate_json(
        pack_config(entry / "config.toml").solution.model_dump_json()
    )
    assert builders.TVMFFIBuilder().build(definition, solution).metadata.destination_passing_style


def test_other_definitions_have_no_cuda_starter(project, tmp_path):
    with pytest.raises(harness.InputError, match="no CUDA starter for toy"):
        harness.Bench(project.dataset).init("toy", tmp_path / "entry", language="cuda")
    assert not (tmp_path / "entry").exists()


def test_a_namesake_with_other_inputs_starts_from_its_reference(tmp_path):
    dataset = toys.write_dataset(tmp_path / "data", toys.doubling(name=ATTENTION))
    harness.Bench(dataset).init(ATTENTION, tmp_path / "entry")
    assert "reference.run(x)" in (tmp_path / "entry/solution/triton/kernel.py").read_text()
