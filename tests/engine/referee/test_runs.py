"""The order of timed calls, the audit's allowance for rounding, and what a referee keeps between runs."""

import itertools
import queue
import socket
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

import toys
from harness.engine.process.child import encode
from harness.engine.process.messages import Reset
from harness.engine.referee import main, server
from toys import codes

DOUBLING = toys.doubling()


def job(*sources, **settings):
    solutions = [toys.solution(source, DOUBLING, name=f"s{i}") for i, source in enumerate(sources)]
    return toys.job(DOUBLING, toys.workload(n=4), *solutions, **settings)


def test_solutions_swap_places_from_trial_to_trial(worker, tmp_path):
    source = "def run(x):\n    with open({!r}, 'a') as file:\n        file.write({!r})\n    return x * 2\n"
    calls = tmp_path / "calls"
    results = worker.run(
        job(*(source.format(str(calls), name) for name in "ab"), iterations=2, allow_write=[tmp_path])
    ).results
    assert [result.verdict for result in results] == ["pass", "pass"]
    checks, trials, audits = "ab", "ab" + "ba" + "ab", "ab"
    turns = [
        [name for name, _ in itertools.groupby(x)] for x in (calls.read_text(), checks + trials + audits)
    ]
    assert turns[0] == turns[1]


def test_a_narrow_miss_on_unseen_values_is_a_warning_and_no_cached_answer(worker):
    source = """
        first = {}
        def run(x):
            overwritten = (first.setdefault(x.data_ptr(), x.clone()) != x).any()
            return x * 2 + 0.02 * overwritten * (x.abs() == x.abs().min())
    """
    (result,) = worker.run(job(source)).results
    assert (result.verdict, codes(result), codes(result, "warning")) == ("pass", [], ["marginal"])


def test_a_reset_forgets_the_solutions_and_keeps_the_referee(worker, tmp_path):
    needed = tmp_path / "needed"
    reads = job(
        f"open({str(needed)!r}).close()\nimport os; print(os.getpid())\ndef run(x):\n    return x * 2\n",
        allow_write=[tmp_path],
    )
    assert codes(worker.run(reads).results[0]) == ["build-error"]
    referee = psutil.Process(worker._referee.pid)
    needed.touch()
    assert codes(worker.run(reads).results[0]) == ["build-error"]
    worker.reset(1)
    (result,) = worker.run(reads).results
    assert result.verdict == "pass"
    worker.reset(1)
    worker.run(job(allow_write=[tmp_path]))  # answered once the reset is done
    assert referee.is_running() and not psutil.pid_exists(int(result.log.split()[0]))


def test_a_prefix_that_is_not_installed_is_the_machines_fault(worker):
    prefixed = job("def run(x):\n    return x * 2\n").model_copy(update={"launch_prefix": ["no-such-tool"]})
    (result,) = worker.run(prefixed).results
    assert (result.verdict, codes(result)) == ("error", ["missing-tool"])


def test_more_spares_start_while_the_referee_is_still_loading(monkeypatch):
    asked, served = queue.SimpleQueue(), []

    @contextmanager
    def loading(device, judges):
        assert asked.get(timeout=60) == 3
        yield

    monkeypatch.setattr(
        main, "ProcessPool", lambda *_: SimpleNamespace(reset=lambda spares, batch: asked.put(spares))
    )
    monkeypatch.setenv("HARNESS_SCRATCH", "")
    monkeypatch.setattr(main.confine, "referee", lambda _: None)
    monkeypatch.setattr(main, "warming_up", loading)
    monkeypatch.setattr(server, "serve", lambda parent, first_job, *_: served.append(first_job()))
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall(encode(Reset(spares=3)) + encode(job()))
        main.main(str(theirs.detach()), "0", "cuda", "a GPU", "1", "")
    assert served == [encode(job())]


def test_a_solution_that_does_not_build_is_reported_before_the_reference_runs(worker, tmp_path):
    ran = tmp_path / "ran"
    definition = toys.doubling(f"def run(x):\n    open({str(ran)!r}, 'w').close()\n    return x * 2\n")
    broken, right = (toys.solution(f"def run(x): return x * {factor}", definition) for factor in ("", 2))
    (result,) = worker.run(toys.job(definition, toys.workload(n=2), broken, allow_write=[tmp_path])).results
    assert (result.verdict, result.official, codes(result)) == ("fail", "COMPILE_ERROR", ["build-error"])
    assert not ran.exists()
    results = worker.run(
        toys.job(definition, toys.workload(n=2), broken, right, allow_write=[tmp_path])
    ).results
    assert [result.verdict for result in results] == ["fail", "pass"]


@pytest.mark.parametrize(
    ("body", "found", "said"),
    [
        ("return x * 2", [], ""),
        (
            "seen.add(x[0, 0].item()); return x * (2 if len(seen) < 3 else 3)",
            ["mismatch", "token-error"],
            "in trial 3",
        ),
        (
            "seen.add(x[0, 0].item()); return x * (2 if len(seen) < 4 else 3)",
            ["cached-answer"],
            "has not seen",
        ),
    ],
)
def test_large_data_is_still_judged_in_every_trial_and_audited(worker, body, found, said):
    solution = toys.solution(f"seen = set()\ndef run(x):\n    {body}\n", toys.doubling())
    job = toys.job(toys.doubling(), toys.workload(n=66_000), solution, iterations=2)
    (result,) = worker.run(job).results
    assert codes(result) == found
    assert all(said in finding.message for finding in result.findings)
    assert (result.latency_ms is None) == bool(found)
