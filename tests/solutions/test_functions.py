"""A function's source is gathered so that, run by itself, it does what the function does."""

import functools
import importlib.util
import linecache
import math
import re
import sys
import textwrap

import pytest
import torch

import harness
from harness.solutions.functions import source_of

FACTOR = 2


def helper(x):
    return x * FACTOR


def rebuilt(function):
    source, namespace = source_of(function), {"__name__": "rebuilt"}
    exec(source.text, namespace)
    return namespace[source.function]


@pytest.fixture
def notebook(monkeypatch):
    """Runs cells as IPython does: in one namespace, each with its text in linecache."""
    namespace = {"__name__": "__main__"}

    def cell(text):
        text, name = textwrap.dedent(text), f"<cell {id(namespace)} {len(linecache.cache)}>"
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        exec(compile(text, name, "exec"), namespace)
        return namespace

    return cell


def test_only_what_it_reaches_is_sent_and_what_tries_it_out_is_not(notebook):
    names = notebook("""
        from __future__ import annotations
        import math, harness
        TABLE = []
        for power in range(3):
            TABLE.append(2**power)
        x = unused = object()
        def run(x: Unknown, shift=math.pi):
            return x * sum(TABLE) + shift
        print(run(1))
        bench = harness.Bench()
        if __name__ == "__main__":
            assert run(0) == math.pi
    """)
    assert rebuilt(names["run"])(2) == 14 + math.pi
    assert not {"unused", "print", "bench", "assert"} & set(
        source_of(names["run"]).text.replace("(", " ").split()
    )


def test_names_from_other_cells_have_their_present_values(notebook):
    notebook(
        "import math as m, torch\nfrom operator import mul\nKIND = torch.float16\ndef inner(x): return -1"
    )
    notebook("BLOCK = 2\ndef run(x): return mul(inner(x), BLOCK) + m.floor(SHIFT[0]), KIND")
    names = notebook("SHIFT = (1.5, None)\ndef inner(x): return x + 1")
    assert rebuilt(names["run"])(3) == (9, torch.float16)
    for names["BLOCK"] in (4, 8):
        assert rebuilt(names["run"])(3) == names["run"](3)


def test_cells_that_need_each_other_come_in_a_working_order(notebook):
    notebook("import functools\ndef size(): return 3")
    notebook("@functools.cache\ndef cached(x): return x")
    names = notebook("import functools\nZ = size()\nB = 2\ndef run(x): return cached(B * Z)")
    assert rebuilt(names["run"])(1) == 6


def test_state_that_a_call_has_changed_starts_afresh(notebook):
    names = notebook("""
        ready, buffer = False, None
        ready = False
        def run(x):
            global ready, buffer
            if not ready:
                ready, buffer = True, iter(range(9))
            return next(buffer)
    """)
    assert (names["run"](0), names["run"](0), rebuilt(names["run"])(0)) == (0, 1, 0)


def test_a_nested_function_brings_its_closure_and_its_files_helpers():
    shift = 5

    @functools.cache
    def inner(x):
        return helper(x)

    def run(x):
        return inner(x) + shift

    assert rebuilt(run)(1) == 7 and "pytest" not in source_of(run).text


def test_a_wrapper_is_sent_and_not_what_it_wraps(notebook):
    names = notebook("""
        import functools
        def twice(f):
            return functools.wraps(f)(lambda x: 2 * f(x))
        def run(x): return x
        doubled = twice(run)
    """)
    assert (rebuilt(names["run"])(3), rebuilt(names["doubled"])(3)) == (3, 6)
    with pytest.raises(harness.InputError, match="no `def` in its file makes it"):
        source_of(names["twice"](names["run"]))


def test_functions_of_the_users_other_files_come_along(tmp_path, monkeypatch, notebook):
    (tmp_path / "my_parts.py").write_text(
        "import math\nSIZE = 3\ndef part(x):\n    return math.prod([x, SIZE])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    names = notebook("import my_parts\nfrom my_parts import part as p\ndef run(x): return p(x)")
    assert "my_parts" not in source_of(names["run"]).text and rebuilt(names["run"])(2) == 6
    with pytest.raises(harness.InputError, match="`my_parts`, a module of yours"):
        source_of(notebook("def other(x): return my_parts.part(x)")["other"])
    with pytest.raises(harness.InputError, match="`SIZE` means two things"):
        source_of(notebook("SIZE = 4\ndef both(x): return p(x) + SIZE")["both"])
    del sys.modules["my_parts"]


def test_what_cannot_be_sent_is_named(notebook):
    notebook("import torch\nweights = torch.ones(3)")
    typed = {}
    exec("def run(x): return x", typed)
    for function, said in [
        (notebook("def run(x): return x * weights")["run"], "`weights`, a Tensor"),
        (lambda x: x, "no `def`"),
        (functools.partial(helper), "no Python function"),
        (torch.relu, "no Python function"),
        (typed["run"], "keeps no source for <string>"),
    ]:
        with pytest.raises(harness.InputError, match=said):
            source_of(function)


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imports text as the module `mine`."""

    def imported(text):
        (tmp_path / "mine.py").write_text(textwrap.dedent(text))
        spec = importlib.util.spec_from_file_location("mine", tmp_path / "mine.py")
        monkeypatch.setitem(sys.modules, "mine", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["mine"])
        return sys.modules["mine"]

    monkeypatch.syspath_prepend(tmp_path)
    return imported


MINE = """
    import functools, math, types
    from dataclasses import dataclass
    A, B, TABLE, PAIR = 2, 1 + 1, {"gain": 2, "calls": 0}, [lambda x: x, lambda x: 2 * x]
    SPACE = types.SimpleNamespace(gain=2)
    def configure(gain):
        global A
        A = gain
    def times(gain):
        return lambda f: functools.wraps(f)(lambda *x: gain * f(*x))
    @dataclass
    class Layer:
        gain: int
        shift = 0
        def set(self, gain): self.gain = gain
        def __call__(self, x):
            self.last = x
            return self.gain * x + self.shift
    layer = Layer(2)
    def make(gain):
        def made(x): return gain * x
        return made
    made, bound = make(2), functools.partial(max, 1)
    def helper(x, gain=2, *, shift=0): return gain * x + shift
    @times(2)
    def run(x):
        TABLE["calls"] += 1
        return bound(PAIR[1](layer(made(helper(x))))) * A * B * TABLE["gain"] * SPACE.gain * math.tau
"""


@pytest.mark.parametrize(
    "change",
    ["run(5)", "A = 3", "B = 3", "configure(3)", "TABLE['gain'] = 3", "TABLE = dict(gain=3, calls=0)"],
)
def test_a_constant_changed_after_import_has_its_present_value(module, change):
    mine = module(MINE)
    exec(change, vars(mine))
    assert rebuilt(mine.run)(1) == mine.run(1)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("helper.__defaults__ = (3,)", "helper.__defaults__[0]"),
        ("helper.__kwdefaults__['shift'] = 1", "helper.__kwdefaults__['shift']"),
        ("helper = abs", "helper"),
        ("made = make(3)", "gain"),
        ("run = times(3)(run.__wrapped__)", "gain"),
        ("run = run.__wrapped__", "run"),
        ("bound = functools.partial(max, 99)", "bound.args[0]"),
        ("PAIR.reverse()", "PAIR[0]"),
        ("SPACE.gain = 3", "SPACE.gain"),
        ("layer.set(3)", "layer.gain"),
        ("Layer.shift = 1", "layer.__class__.shift"),
        ("Layer.__call__ = Layer.set", "layer.__class__.__call__"),
        ("patch(math, 'tau', 6)", "math.tau"),
    ],
)
def test_anything_else_changed_after_import_is_refused_by_name(module, monkeypatch, change, named):
    mine = module(MINE)
    exec(change, vars(mine) | {"patch": monkeypatch.setattr} if "patch" in change else vars(mine))
    with pytest.raises(harness.InputError, match=re.escape(f"`{named}` is no longer what its file")):
        source_of(mine.run)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("gain * x + shift", "gain * x - shift", "mine.py no longer has the `helper` that is in memory"),
        ("self.gain * x", "x", "no longer has the `__call__`"),
        ("def helper", "def helper(", "no longer has the `run`"),
        ("@times(2)", "@times(33)", "`gain` is no longer"),
        ("gain=2, *", "gain=33, *", "`helper.__defaults__[0]` is no longer"),
        ("Layer(2)", "Layer(2, 3)", "by itself it does not run (TypeError"),
    ],
)
def test_a_file_edited_since_its_import_is_refused(module, tmp_path, old, new, said):
    mine = module(MINE)
    (tmp_path / "mine.py").write_text(textwrap.dedent(MINE).replace(old, new))
    with pytest.raises(harness.InputError, match=re.escape(said)):
        source_of(mine.run)


def test_an_edit_that_leaves_its_code_alone_changes_nothing(module, tmp_path):
    mine = module(MINE)
    (tmp_path / "mine.py").write_text("# A note.\n" + textwrap.dedent(MINE).replace("1 + 1", "7"))
    assert rebuilt(mine.run)(1) == mine.run(1)


KERNEL = """
    import torch, triton, triton.language as tl
    GAIN = tl.constexpr(2)
    @triton.autotune([triton.Config({"BLOCK": 64})], key=[])
    @triton.jit
    def double(X, Y, BLOCK: tl.constexpr):
        tl.store(Y + tl.arange(0, BLOCK), tl.load(X + tl.arange(0, BLOCK)) * GAIN)
    @torch.no_grad()
    def run(x):
        double[(1,)](x, y := torch.empty_like(x, dtype=torch.float32))
        return torch.relu(y)
"""


def test_a_kernel_is_checked_without_a_new_process(module, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    mine = module(KERNEL)
    source_of(mine.run)
    monkeypatch.delattr("subprocess.run")
    mine.GAIN = mine.tl.constexpr(3)
    assert source_of(mine.run).text.endswith("GAIN = triton.language.constexpr(3)\n")
    mine.double.configs[0].kwargs["BLOCK"] = 32
    with pytest.raises(harness.InputError, match=r"`double.configs\[0\].kwargs\['BLOCK'\]` is no longer"):
        source_of(mine.run)
    (tmp_path / "mine.py").write_text(textwrap.dedent(KERNEL).replace("* GAIN", "* 7"))
    with pytest.raises(harness.InputError, match="no longer has the `double`"):
        source_of(mine.run)


def test_a_patched_library_is_refused(module, monkeypatch):
    mine = module("import torch\ndef run(x): return torch.relu(x)")
    monkeypatch.setattr(torch, "relu", functools.wraps(torch.relu)(lambda x: x))
    with pytest.raises(harness.InputError, match=r"`torch\.relu` is no longer"):
        source_of(mine.run)


def test_tensors_count_unless_its_calls_write_them_and_its_import_is_not_repeated_here(module):
    mine = module("""
        import torch
        torch.manual_seed(0)
        WEIGHT, CACHE, SUM = torch.randn(3), {}, torch.zeros(3)
        def run(x):
            return torch.add(CACHE.setdefault(len(x), x), WEIGHT, out=SUM)
    """)
    mine.run(torch.rand(3))
    state = torch.get_rng_state()
    source_of(mine.run)
    assert torch.get_rng_state().equal(state)
    mine.WEIGHT[1] = 5
    with pytest.raises(harness.InputError, match="`WEIGHT` is no longer"):
        source_of(mine.run)


def test_a_name_bound_again_in_a_notebook_is_not_taken_for_the_old_one(notebook):
    notebook("def make(gain):\n    return lambda x: gain * x\ninner = make(2)\ndef run(x): return inner(x)")
    with pytest.raises(harness.InputError, match="`gain` is no longer"):
        source_of(notebook("inner = make(3)")["run"])
    old = notebook("def run(x): return 2 * x")["run"]
    new = notebook("def run(x): return 3 * x")["run"]
    assert (rebuilt(old)(1), rebuilt(new)(1)) == (2, 3)


def test_a_function_in_a_test_keeps_its_asserts_and_long_strings():
    def run(x):
        assert x > 0
        return x * len("""
        """)

    assert rebuilt(run)(1) == run(1)


def test_sources_and_functions_are_judged_and_replayed(bench, project):
    def halfway(x, y):
        y.copy_(helper(x) + 1)

    right = harness.Source("def run(x):\n    return x + x\n", definition="toy")
    report = bench.evaluate(right, halfway, baseline=helper, workload="w2", **project.flags)
    found = [(result.solution, result.verdict, result.baseline) for result in report.results]
    assert found == [("kernel", "pass", "helper"), ("halfway", "fail", "helper")]
    again = bench.evaluate(report.results[1].replay.split()[2], workload="w2", **project.flags).results[0]
    assert (again.digests, again.findings) == (report.results[1].digests, report.results[1].findings)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (helper, "helper names no definition"),
        (harness.Source(" ", definition="toy"), "the source is empty"),
        (harness.Source("def run(x): ...", definition="toi"), "Did you mean toy?"),
        (["bundled"], "a list is not a solution"),
    ],
)
def test_a_wrong_kind_of_solution_gets_a_remedy(bench, project, given, said):
    with pytest.raises(harness.InputError) as raised:
        bench.evaluate(given, dataset=project.dataset)
    assert said in str(raised.value)
