import multiprocessing
import os
import shutil
import signal
import sys
import time

import pytest
import torch

from builders_samples import SCALE, TORCH_CPP, TVM_CPP, make_solution, on_gpu
from harness.files import home
from harness.languages import build
from harness.schema.failure import BuildError, MissingTool

pytest.importorskip("tvm_ffi")
pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

# The tvm-ffi calling convention by hand, which compiles in an instant.
SEVEN = """
struct Any { int type, padding; long value; };
extern "C" int __tvm_ffi_run(void*, Any*, int, Any* result) { *result = {1, 0, 7}; return 0; }
"""


def another_process(solution):
    """A fork, made now. When it is sent a word, it builds and calls, and sends back the result and `out`."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def build_and_call():
        os.setsid()
        ours.close()
        theirs.recv()
        out = torch.zeros(3)
        theirs.send((build(solution, SCALE, "cpu")(torch.arange(3.0), 2.0, out), out.tolist()))

    process = context.Process(target=build_and_call, daemon=True)
    with theirs:
        process.start()
    return process, ours


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Counts the files compiled. The compiler waits for as long as the file `hold` exists."""
    log, wrapper = tmp_path / "compiled", tmp_path / "g++"
    log.touch()
    wrapper.write_text(
        f'#!/bin/sh\ncase " $* " in *" -c "*) echo >> "{log}"\n'
        f'while [ -e "{tmp_path}/hold" ]; do sleep 0.1; done;; esac\nexec c++ "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    return lambda: len(log.read_text())


@pytest.mark.parametrize(
    ("binding", "sources"), [(None, TVM_CPP), ("torch", TORCH_CPP)], ids=["tvm-ffi", "torch"]
)
def test_cpp_runs_on_a_cpu_and_another_process_reuses_the_library(binding, sources, compilations):
    solution = make_solution(sources, "cpp", binding=binding)
    process, other = another_process(solution)  # before this one has the library in memory
    out = torch.zeros(3)
    build(solution, SCALE, "cpu")(torch.arange(3.0), 1.5, out)
    assert out.tolist() == [0, 1.5, 3]
    other.send("build")
    assert other.recv() == (None, [0, 2, 4])
    process.join()
    assert compilations() == 2


def test_edited_sources_other_flags_and_a_damaged_library_are_built_again(compilations, monkeypatch):
    def result(source):
        return build(make_solution({"main.cpp": source}, "cpp"), SCALE, "cpu")()

    assert (result(SEVEN), compilations()) == (7, 1)
    (library,) = home.cache_folder().rglob("*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert (result(SEVEN), result(SEVEN), compilations()) == (7, 7, 2)
    assert (result(SEVEN.replace("7", "8")), compilations()) == (8, 3)
    monkeypatch.setenv("CPATH", "elsewhere")
    assert (result(SEVEN), compilations()) == (7, 4)


def test_a_killed_build_leaves_no_lock_and_waiting_builds_compile_once(compilations, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    solution = make_solution({"main.cpp": SEVEN}, "cpp")
    (tmp_path / "hold").touch()
    (killed, first), (second, waiting) = another_process(solution), another_process(solution)
    first.send("build")
    while not compilations():
        assert killed.is_alive()
        time.sleep(0.05)
    waiting.send("build")
    os.killpg(killed.pid, signal.SIGKILL)
    killed.join()
    (tmp_path / "hold").unlink()
    assert build(solution, SCALE, "cpu")() == 7
    assert waiting.recv()[0] == 7
    second.join()
    assert compilations() == 2


@pytest.mark.parametrize("place", ["file", "a folder with $ and spaces"])
def test_any_cache_folder_will_do(place, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HARNESS_HOME", str(tmp_path / place))
    assert build(make_solution({"main.cpp": SEVEN}, "cpp"), SCALE, "cpu")() == 7


def test_any_temporary_folder_will_do(tmp_path, monkeypatch):
    (tmp_path / "with a space").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "with a space"))
    monkeypatch.setattr("tempfile.tempdir", None)
    assert build(make_solution({"main.cpp": SEVEN}, "cpp"), SCALE, "cpu")() == 7


@pytest.mark.parametrize(
    ("binding", "sources", "words"),
    [
        (None, {"main.cpp": "\nint f() { return oops; }"}, "\nmain.cpp:2:18: error:"),
        ("torch", {"main.cpp": "\nint f() { return oops; }"}, "\nmain.cpp:2:18: error:"),
        (None, {"main.cpp": "#warning loud\n" * 99 + "int f() { return oops; }"}, "main.cpp:100:18: error:"),
        (None, {"main.cpp": "int f();"}, "Add TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);"),
        ("torch", {"main.cpp": "int f();"}, "Add PYBIND11_MODULE"),
        (None, {"main.cpp": "#include <torch/extension.h>"}, 'binding = "torch"'),
        (None, {"main.cpp": '#include "absent.h"'}, "absent.h"),
        (None, {"main.cpp": '#include "cuda_utils.h"'}, "cuda_utils.h"),
        (None, {"main.py": "#"}, "must end in one of .cu"),
    ],
)
def test_the_solutions_own_faults(binding, sources, words):
    with pytest.raises(BuildError) as caught:
        build(make_solution(sources, "cpp", binding=binding), SCALE, "cpu")
    assert words in str(caught.value)
    assert "ninja" not in str(caught.value) and "harness-build" not in str(caught.value)


@pytest.mark.parametrize(
    ("sources", "environment", "words"),
    [
        ({"main.cpp": SEVEN}, {"CXX": "no-such-compiler"}, "Install g.., or set CXX"),
        ({"main.cu": SEVEN}, {"CUDA_HOME": "no-such-folder"}, "nvcc was not found"),
        ({"main.cpp": "#include <cutlass/absent.h>"}, {}, "CUTLASS"),
    ],
)
def test_the_machines_faults(sources, environment, words):
    os.environ.update(environment)
    with pytest.raises(MissingTool, match=words):
        build(make_solution(sources, "cpp"), SCALE, "cpu")


def test_a_missing_binding_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm_ffi", None)
    with pytest.raises(MissingTool, match=r"kernel-harness\[cuda\]"):
        build(make_solution({"main.cpp": SEVEN}, "cpp"), SCALE, "cpu")


@needs_nvcc
def test_cuda_is_compiled_but_not_run_on_a_cpu():
    kernel = {path: text for path, text in on_gpu(TVM_CPP).items() if path != "binding.cpp"}
    with pytest.raises(MissingTool, match="compiles, but CUDA code cannot run on a CPU"):
        build(make_solution(kernel, "cuda", entry_point="lib/scale.cu::run"), SCALE, "cpu")
    with pytest.raises(BuildError, match=r'main.cu\(1\): error: identifier "oops"'):
        build(make_solution({"main.cu": "__global__ void f() { oops(); }"}, "cuda"), SCALE, "cpu")
    fence = '__global__ void f() { asm volatile("tcgen05.fence::before_thread_sync;"); }'
    with pytest.raises(BuildError, match="plain sm_100"):
        build(make_solution({"main.cu": fence}, "cuda"), SCALE, "cpu")
    with pytest.raises(MissingTool, match="needs a GPU"):
        build(make_solution(on_gpu(TORCH_CPP), "cuda", binding="torch"), SCALE, "cpu")


@pytest.mark.parametrize("variable", ["CPATH", "CPLUS_INCLUDE_PATH", None])
def test_a_library_is_built_again_when_an_outside_header_changes(
    tmp_path, monkeypatch, compilations, variable
):
    header = tmp_path / "include" / "answer.h"
    header.parent.mkdir()
    if variable:
        monkeypatch.setenv(variable, str(header.parent))
    source = f'#include "{header.name if variable else header}"\n' + SEVEN.replace("7", "ANSWER")
    solution = make_solution({"main.cpp": source}, language="cpp")
    for answer, edited, count in ((7, True, 1), (7, False, 1), (8, True, 2)):
        if edited:
            header.write_text(f"#define ANSWER {answer}\n")
        process, pipe = another_process(solution)
        pipe.send("go")
        assert (pipe.recv()[0], compilations()) == (answer, count)
        process.join()
