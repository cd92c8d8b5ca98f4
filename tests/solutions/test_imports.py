import pytest

from entry_samples import make_entry
from harness.commands.submit.layout import lay_out
from harness.commands.submit.repository import Repository
from harness.schema.errors import InputError
from harness.solutions.pack import pack_config
from harness.solutions.rules import check_entry
from harness_kernels.common import nvrtc

LIBRARY = {
    "__init__.py": "raise SystemExit",
    "a/__init__.py": "LIMIT = 1",
    "a/entry.py": 'from ..common import util as u\nfrom ..common.more import (\n    x,\n)\nNAME = "k.cu"\n',
    "a/k.cu": '#include <cuda.h>\n#include "../common/ptx.cuh"\n#include "generated.h"\n',
    "a/unused.py": "import flashinfer",
    "a/unused.cuh": "int unused;",
    "b/util.py": "clashes = False",
    "common/util.py": "def late():\n    from .more import x\n",
    "common/more.py": "x = 1\nimport socket\n",
    "common/ptx.cuh": '#  include "types.cuh"\n',
    "common/types.cuh": '#include "ptx.cuh"\n',
}


def pack(folder, changes=None, flatten=True):
    make_entry(folder, LIBRARY | (changes or {}), entry_point="a/entry.py::run", flatten=flatten)
    return pack_config(folder / "config.toml")


def test_what_is_reached_moves_into_one_folder(tmp_path):
    entry = pack(tmp_path)
    assert (entry.solution.spec.entry_point, entry.warnings) == ("entry.py::run", ())
    assert entry.solution.contents == {
        "entry.py": 'from . import util as u\nfrom .more import (\n    x,\n)\nNAME = "k.cu"\n',
        "k.cu": '#include <cuda.h>\n#include "ptx.cuh"\n#include "generated.h"\n',
        **{name.removeprefix("common/"): text for name, text in LIBRARY.items() if "common/" in name},
    }
    headers = {name: text for name, text in entry.solution.contents.items() if name.endswith(".cuh")}
    assert nvrtc.read_sources(entry.place("k.cu")) == (entry.solution.contents["k.cu"], headers)


def test_without_the_key_the_whole_folder_is_packed_as_it_is(tmp_path):
    assert pack(tmp_path, flatten=False).solution.contents == LIBRARY


def test_a_broken_rule_names_the_file_that_the_user_edits(tmp_path):
    entry = {"a/entry.py": LIBRARY["a/entry.py"] + "def run(x): ...\n"}
    (problem,) = check_entry(pack(tmp_path, entry), None)
    assert (problem.path, problem.line) == (str(tmp_path / "solution/python/common/more.py"), 2)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("from ..b.util import clashes", "common/util.py: this file and b/util.py would have one name"),
        ("from . import LIMIT", "entry.py:6: cannot flatten"),
        ("from .absent import x", "entry.py:6: cannot flatten"),
        ("from ...outside import x", "entry.py:6: cannot flatten"),
        ('import_module("..common.more", __package__)', "entry.py:6: cannot flatten"),
    ],
)
def test_what_would_break_once_flat_is_refused(tmp_path, line, said):
    with pytest.raises(InputError, match=said):
        pack(tmp_path, {"a/entry.py": LIBRARY["a/entry.py"] + line})


def test_an_entry_that_stays_in_its_repository_is_submitted_packed(tmp_path):
    entry = pack(tmp_path / "entry")
    assert "packed_solution.json" in lay_out([entry], Repository(tmp_path / "entry"), packed=False).changes
    assert "packed_solution.json" not in lay_out([entry], Repository(tmp_path / "new"), packed=False).changes
