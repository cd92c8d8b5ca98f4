"""A function's source is gathered so that, run by itself, it does what the function does."""

import functools
import importlib
import linecache
import math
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
