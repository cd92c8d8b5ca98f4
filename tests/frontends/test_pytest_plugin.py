import subprocess
import sys

import toys

SUITE = """
import harness

def test_right(harness_bench):
    def run(x):
        return x + x
    harness_bench.evaluate(run, definition="toy", workload="w2").assert_passed()

def test_wrong(harness_bench):
    wrong = harness.Source("def run(x): return x", definition="toy")
    assert harness_bench.evaluate(wrong, workload="w16").exit_status == 0
"""


def pytest(folder, *arguments):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "harness.pytest_plugin",
        *map(str, arguments),
    ]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_a_failure_shows_the_findings_and_the_replay_command(project, tmp_path):
    (tmp_path / "test_kernel.py").write_text(SUITE)
    shown = pytest(tmp_path, f"--harness-dataset={project.dataset}", "--harness-device", toys.DEVICE)
    assert "1 failed, 1 passed" in shown
    assert "[mismatch]" in shown and "replay: harness evaluate" in shown and "--workload w16" in shown


def test_a_run_that_does_not_use_it_loads_nothing_else(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test():\n"
        "    assert {m.rpartition('.')[2] for m in sys.modules if 'harness' in m} "
        "== {'harness', 'frontends', 'pytest_plugin'}"
    )
    assert "1 passed" in pytest(tmp_path)
