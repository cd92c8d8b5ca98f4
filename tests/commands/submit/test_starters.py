import shutil

import pytest

import harness
import toys
from harness.dataset.load import open_dataset
from harness.languages.native.toolchain import cuda_home
from harness.schema.contest import CONTEST_KERNELS, SMALL_MOE
from harness.solutions.pack import pack_config
from harness.solutions.rules import check_entry

_, ATTENTION, INDEXER, DECODE, PREFILL = CONTEST_KERNELS
SMALL = {
    DECODE: {"axes": {"batch_size": 2}},
    PREFILL: {"workload": "edge-empty-sequences", "edge_cases": True},
    ATTENTION: {"workload": "edge-empty-rows", "edge_cases": True},
    INDEXER: {"axes": {"batch_size": 1, "max_num_pages": 33}},
    SMALL_MOE: {"workload": "edge-one-expert", "edge_cases": True},
}
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def started(bench, tmp_path, name, language):
    bench.init(name, tmp_path / "entry", language=language)
    return tmp_path / "entry"


@pytest.mark.parametrize("language", ["triton", pytest.param("cuda", marks=[pytest.mark.gpu, needs_nvcc])])
@pytest.mark.parametrize("name", SMALL)
def test_a_starter_is_a_kernel_that_passes(bench, tmp_path, name, language):
    entry = started(bench, tmp_path, name, language)
    assert "import reference" not in next(entry.glob("solution/*/kernel.*")).read_text()
    if toys.DEVICE == "cpu":  # one call is enough for the interpreter, and debug makes no other
        flags = {key: value for key, value in SMALL[name].items() if key != "edge_cases"}
        bench.debug(entry, trials=1, **flags).assert_passed()
    else:
        bench.evaluate(entry, trials=1, iterations=3, **SMALL[name]).assert_passed()


@pytest.mark.parametrize("language", ["triton", "cuda", "python"])
@pytest.mark.parametrize("name", SMALL)
def test_a_starter_keeps_the_rules(tmp_path, name, language):
    entry = started(harness.Bench(), tmp_path, name, language)
    packed = pack_config(entry / "config.toml")
    assert list(check_entry(packed, open_dataset("bundled").definitions[name])) == []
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
    entry = started(harness.Bench(), tmp_path, DECODE, "cuda")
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
