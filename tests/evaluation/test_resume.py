"""Which stored results `--resume` reuses. The runner is a stand-in, so no process starts."""

from types import SimpleNamespace

import pytest

import toys
from harness.dataset.load import open_dataset
from harness.evaluation import loop
from harness.evaluation.plan import plan
from harness.gpu.devices import hardware_name
from harness.model.result import Environment, Finding, ReferenceReport

OURS, THEIRS = (toys.solution(f"def run(x): return x * 2 # {n}", toys.doubling(), name=n) for n in "ab")


@pytest.fixture
def runs(project):
    """Resumes a sweep of one workload, and says whether that had to run."""
    dataset = open_dataset(str(project.dataset))
    ran = []

    def resumed(solution, baselines=(), verdict="pass", code=None):
        def runner(jobs, _deadline):
            for job in jobs:
                ran.append(job)
                findings = [Finding(code=code, message="")] if code else []
                report = ReferenceReport(verdict="pass", findings=findings)
                outcome = job.abandoned(report, Environment(hardware=hardware_name("cpu")))
                for result in outcome.results:
                    result.verdict, result.latency_ms = verdict, None if code else len(ran)
                yield job, outcome

        before = len(ran)
        jobs = plan(dataset, dataset.select(["toy"], ["w2"]), [solution], baselines)
        backend = SimpleNamespace(run=runner, hardware=hardware_name("cpu"))
        loop.run(SimpleNamespace(backend=backend, on_progress=lambda *_: None), jobs, dataset, resume=True)
        return len(ran) > before

    return resumed


@pytest.mark.parametrize(
    ("verdict", "code", "again"),
    [
        ("fail", "mismatch", False),
        ("invalid", "reference-nan", False),
        ("fail", "timeout", True),
        ("fail", "stale-state", True),
        ("fail", "out-of-memory", True),
        ("invalid", "reference-timeout", True),
        ("error", "missing-tool", True),
    ],
)
def test_what_a_flag_or_a_free_machine_could_change_runs_again(runs, verdict, code, again):
    assert runs(OURS, verdict=verdict, code=code)
    assert runs(OURS) == again


def test_a_speedup_never_joins_times_from_two_runs(runs):
    assert runs(OURS) and runs(THEIRS)
    assert runs(OURS, [THEIRS])
    assert not runs(OURS, [THEIRS])
    assert not runs(OURS)
