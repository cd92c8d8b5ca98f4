import pytest

import toys
from harness.commands.tune import constants
from harness.schema.errors import InputError
from harness.solutions.entry import Entry
from harness.solutions.pack import pack_script

PYTHON = '''\
import triton.language as tl
BLOCK = 64  # BLOCK = 1
WARPS: tl.constexpr = 4
é, ROWS = "é", tl.constexpr(8)
SHAPE = (1, 2)
def run(x, BLOCK=3, N: tl.constexpr = 5, M=6):
    LOCAL = BLOCK // 2
    return x
CUDA = """
#define TILE 16
"""
'''
CUDA = """\
// #define THREADS 1
/* constexpr int STAGES = 1;
#define THREADS 2 */
#define THREADS (4 * 32)  // a block
#define MAX(a, b) a
  static constexpr unsigned STAGES = 3, DEPTH = 2;
constexpr float kEps = 1e-6f;
void f(int a, int B = 2, int C = 3) { if constexpr (STAGES == 3) {} int i = 0, j = 1; }
"""


def entry(**sources):
    solution = toys.solution(sources.pop("main", "def run(x): ..."), toys.doubling())
    more = [
        solution.sources[0].model_copy(update={"path": f"{n}.cu", "content": t}) for n, t in sources.items()
    ]
    return Entry(solution.model_copy(update={"sources": [*solution.sources, *more]}), "entry")


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("BLOCK", "BLOCK = 64  #", "BLOCK = 7  #"),
        ("WARPS", "constexpr = 4", "constexpr = 7"),
        ("ROWS", "tl.constexpr(8)", "tl.constexpr(7)"),
        ("SHAPE", "(1, 2)", "7"),
        ("TILE", "TILE 16", "TILE 7"),
        ("THREADS", "(4 * 32)  //", "7  //"),
        ("STAGES", "STAGES = 3,", "STAGES = 7,"),
        ("DEPTH", "DEPTH = 2", "DEPTH = 7"),
        ("k.cu:kEps", "1e-6f", "7"),
    ],
)
def test_only_the_value_changes(name, before, after):
    given = entry(main=PYTHON, k=CUDA)
    changed = constants.varied(given.solution, {constants.find(given, name): "7"})
    assert "".join(changed.contents.values()) == (PYTHON + CUDA).replace(before, after)


@pytest.mark.parametrize("name", ["LOCAL", "MAX", "N", "M", "B", "C", "j"])
def test_what_is_no_constant_is_refused(name):
    with pytest.raises(InputError, match="no module-level constant"):
        constants.find(entry(main=PYTHON, k=CUDA), name)


def test_a_slip_and_a_name_set_twice_get_remedies():
    with pytest.raises(InputError, match=r"Did you mean BLOCK\?"):
        constants.find(entry(main=PYTHON), "BLOK")
    with pytest.raises(InputError, match=r"a\.cu:4, b\.cu:4"):
        constants.find(entry(a=CUDA, b=CUDA), "THREADS")


def test_values_are_literals_or_names_and_never_code():
    assert constants.parse_params(["A=1, -2.5e-3,(1,2),tl.float16", "A=1,'x'", "B=true,1e-6f"]) == {
        "A": ["1", "-2.5e-3", "(1,2)", "tl.float16", "'x'"],
        "B": ["true", "1e-6f"],
    }
    for text in ("A", "A=", "=1", "A=1,,2", "A=exit()", "A=1;B", "A=1\n#", "A=1 # x"):
        with pytest.raises(InputError, match="NAME=V1,V2"):
            constants.parse_params([text])


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("latin-1", "\r\n")]
)
def test_writing_keeps_every_other_byte(tmp_path, encoding, ending):
    def saved(a, b):
        head = "# coding: latin-1\n" * (encoding == "latin-1")
        return f"{head}A, é, B = {a}, 'é', {b}\ndef run(x): ...".replace("\n", ending).encode(encoding)

    (file := tmp_path / "k.py").write_bytes(saved(1, 2))
    file.chmod(0o755)
    given = pack_script(file, toys.doubling())
    values = {constants.find(given, "A"): "100", constants.find(given, "B"): "200"}
    assert constants.write(given, values) == [file]
    assert file.read_bytes() == saved(100, 200) and file.stat().st_mode & 0o777 == 0o755
    with pytest.raises(InputError, match="no longer where it was"):
        constants.write(given, values)
    assert file.read_bytes() == saved(100, 200)
