"""compute-sanitizer's output, as it was recorded on a GPU."""

from pathlib import Path

import pytest

import faulty_kernels as faulty
from harness.commands.sanitize.log import merged, parse
from harness.commands.sanitize.run import allow_for_tma
from harness.engine.instruments import short_name

RECORDED = Path(__file__).parents[2] / "fixtures" / "instruments"
SOURCES = ["overrun.py", "uninit.py", "race.cu", "tma.py", "src/bare.cu"]


def recorded(name):
    return (RECORDED / f"{name}.log").read_text()


@pytest.mark.parametrize(
    ("name", "code", "kernel", "file", "line"),
    [
        ("overrun", "out-of-bounds-write", "double", "overrun.py", faulty.line_of(faulty.OVERRUN)),
        ("uninitialised", "uninitialized-read", "double", "uninit.py", faulty.line_of(faulty.UNINITIALISED)),
        ("race", "race", "reverse_twice", "race.cu", faulty.line_of(faulty.RACE_CU)),
        ("inlined", "out-of-bounds-write", "overrun", "src/bare.cu", 3),  # in the function that it calls
        ("misaligned", "misaligned-access", "misaligned", "src/bare.cu", 5),
        ("barrier", "bad-barrier", "barrier", "src/bare.cu", 18),  # not in CUDA's header
    ],
)
def test_a_fault_is_given_once_at_its_line(name, code, kernel, file, line):
    log = parse(recorded(name), "tool", SOURCES)
    (fault,) = log.faults
    assert (fault.code, fault.kernel, fault.file, fault.line) == (code, kernel, file, line)
    assert fault.severity == "error" and log.complete and not log.complaints


def test_the_message_is_the_first_record_without_its_frames():
    (fault,) = parse(recorded("overrun"), "memcheck", SOURCES).faults
    assert fault.count == 2 and fault.message == (
        "Invalid __global__ write of size 8 bytes by thread (64,0,0) in block (0,0,0). "
        "Access to 0x7f409a801400 is out of bounds "
        "and is 1 bytes after the nearest allocation at 0x7f409a801200 of size 512 bytes"
    )


def test_a_fault_in_a_librarys_kernel_is_placed_at_the_solutions_call():
    own, library = parse(recorded("tma-and-torch"), "initcheck", SOURCES).faults
    assert (own.kernel, own.line) == ("second", 12) and "of the launch" not in own.message
    assert (library.kernel, library.line) == ("at::native::vectorized_elementwise_kernel", 18)
    assert library.file == "tma.py" and "of the launch" in library.message


def test_a_librarys_file_is_not_taken_for_a_namesake_in_the_solution():
    (fault,) = parse(recorded("overrun").replace("overrun.py:7", "lib/jit.py:7"), "x", ["jit.py"]).faults
    assert fault.file == "lib/jit.py"


@pytest.mark.parametrize(
    ("code", "severity"),
    [
        ("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd1, {%r1, %r2}], [%r3];", "warning"),
        ("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes", "error"),  # a load
    ],
)
def test_a_solution_that_stores_by_tma_is_not_accused_of_unset_memory(code, severity):
    faults = parse(recorded("tma-and-torch") + recorded("overrun"), "tool", SOURCES).faults
    allow_for_tma(faults, [code])
    assert [fault.severity for fault in faults] == [severity, severity, "error"]


def test_a_race_within_a_warp_counts_only_in_the_solutions_own_code():
    own, foreign = (parse(recorded("warp-race"), "racecheck", sources).faults for sources in (SOURCES, []))
    assert [(f.severity, f.other, f.count) for f in own] == [
        ("error", "src/bare.cu:10", 256),
        ("error", "src/bare.cu:15", 128),
    ]
    assert [fault.severity for fault in foreign] == ["error", "warning"]


def test_a_race_is_one_fault_from_either_side():
    text = recorded("race")
    swapped = text.replace(".cu:4", ".cu:X").replace(".cu:5", ".cu:4").replace(".cu:X", ".cu:5")
    assert len(merged([*parse(text, "r", SOURCES).faults, *parse(swapped, "r", SOURCES).faults])) == 1


def test_a_copy_of_unset_bytes_is_a_warning():
    faults = parse(recorded("copy"), "initcheck", SOURCES).faults
    assert [(fault.kernel, fault.severity) for fault in faults] == [("unset", "error"), (None, "warning")]


def test_what_was_not_printed_is_counted():
    assert parse(recorded("limit"), "initcheck", SOURCES).unprinted == 9


@pytest.mark.parametrize("name", ["clean", "clean-racecheck"])
def test_a_log_is_clean_only_with_a_summary_of_nothing(name):
    text = recorded(name)
    assert parse(text, "tool", SOURCES) == ([], [], True, 0)
    for other in ("", text.splitlines()[0], text.replace(": 0", ": 3")):
        assert not parse(other, "tool", SOURCES).complete


@pytest.mark.parametrize(
    ("function", "short"),
    [
        ("void ns::k<(int)2, std::array<char *, (unsigned long)2>>(float *, T2)", "ns::k"),
        ("void <unnamed>::k<f()::[lambda(float) (instance 1)]>(int)", "k"),
        ("plain_kernel", "plain_kernel"),
    ],
)
def test_a_kernels_name_is_short(function, short):
    assert short_name(function) == short
