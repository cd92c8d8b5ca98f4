"""One call of each solution under the job's tool, which leaves its findings in files of its own.

With no tool it is one checked call, and the result lists every stray access that the interpreter saw.
"""

from concurrent.futures import ThreadPoolExecutor

from harness.engine.candidate.instrumented import BareCall
from harness.engine.candidate.requests import Build
from harness.engine.candidate.trial import OutputSpec
from harness.engine.referee.proxy import Proxy
from harness.engine.referee.run import Run
from harness.schema.failure import Failure
from harness.schema.result import Outcome, Result

_REPORT_S = 60  # for the process to exit, and the tool to write what it has


def instrument(run: Run) -> Outcome:
    return _under_tool(run) if run.job.launch_prefix else _checked(run)


def _checked(run: Run) -> Outcome:
    run.build()
    if not all(comparison.failure for comparison in run.comparisons):
        run.check(trials=1)
    outcome = run.outcome()
    for comparison, result in zip(run.comparisons, outcome.results, strict=True):
        if run.report.verdict == "pass":
            result.findings += [f for f in comparison.proxy.findings if f not in result.findings]
    return outcome


def _under_tool(run: Run) -> Outcome:
    """A verdict of `pass` says only that the call returned."""
    job, definition = run.job, run.job.definition
    case = run.reference.case(run.maker.trial(0))
    report = run.reference.judge([case])
    if report.verdict != "pass":  # a stray access may then be the workload's doing
        return job.abandoned(report, run.environment)
    run.pool.device.release_memory()
    outputs = [
        OutputSpec(name, definition.shape_of(spec, job.workload.axes), spec.dtype, 0)
        for name, spec in definition.outputs.items()
    ]
    call = BareCall(inputs=case.inputs, outputs=outputs, profiled=job.profiled)
    builds = [Build(solution=s, definition=definition, fewest_outputs=None) for s in job.entrants]
    results = [job.unjudged(solution, report, run.environment) for solution in job.entrants]
    with ThreadPoolExecutor(1 if job.profiled else len(builds)) as threads:  # counters are the whole GPU's
        list(threads.map(_call, run.proxies, builds, [call] * len(builds), results))
    return Outcome(reference=report, results=results)


def _call(proxy: Proxy, build: Build, call: BareCall, result: Result) -> None:
    try:
        proxy.build(build)
        failure = proxy.ask(call).failure
    except Failure as raised:
        failure = raised.with_traceback(None)  # its frames would keep our tensors alive
    proxy.process.child.finish(_REPORT_S)
    result.log = proxy.log + proxy.process.child.take_log()
    result.verdict, result.findings = (failure.verdict, [failure.finding]) if failure else ("pass", [])
