"""The order of timed calls, the audit's allowance for rounding, and what a referee keeps between runs."""

import itertools
import select
from contextlib import closing

import psutil

import toys
from harness.backends.worker import Worker
from toys import codes

DOUBLING = toys.doubling()


def job(*sources, **settings):
    solutions = [toys.solution(source, DOUBLING, name=f"s{i}") for i, source in enumerate(sources)]
    return toys.job(DOUBLING, toys.workload(n=4), *solutions, **settings)


def test_solutions_swap_places_from_trial_to_trial(worker, tmp_path):
    source = "def run(x):\n    with open({!r}, 'a') as file:\n        file.write({!r})\n    return x * 2\n"
    calls = tmp_path / "calls"
    results = worker.run(job(*(source.format(str(calls), name) for name in "ab"), iterations=2)).results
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
        f"open({str(needed)!r}).close()\nimport os; print(os.getpid())\ndef run(x):\n    return x * 2\n"
    )
    referee = psutil.Process(worker._referee._process.pid)
    assert codes(worker.run(reads).results[0]) == ["build-error"]
    needed.touch()
    assert codes(worker.run(reads).results[0]) == ["build-error"]
    worker.reset(1)
    (result,) = worker.run(reads).results
    assert result.verdict == "pass"
    worker.reset(1)
    worker.run(job())  # answered once the reset is done
    assert referee.is_running() and not psutil.pid_exists(int(result.log.split()[0]))


def test_a_prefix_that_is_not_installed_is_the_machines_fault(worker):
    prefixed = job("def run(x):\n    return x * 2\n").model_copy(update={"launch_prefix": ["no-such-tool"]})
    (result,) = worker.run(prefixed).results
    assert (result.verdict, codes(result)) == ("error", ["missing-tool"])


def test_more_spares_start_while_the_referee_is_still_loading():
    with closing(Worker(toys.DEVICE)) as worker:
        worker.reset(1)
        referee = worker._referee
        while not psutil.Process(referee._process.pid).children():
            assert not select.select([referee._socket], [], [], 0.01)[0], "it had finished loading"
        assert worker.run(job()).reference.verdict == "pass"
