"""One solution on one workload: checked calls, timed calls, then the audit."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from harness.engine.candidate import requests
from harness.engine.candidate.trial import OutputSpec
from harness.engine.gpu.clocks import read_clocks
from harness.engine.referee.audit import Audit
from harness.engine.referee.kernels import Kernels
from harness.engine.referee.proxy import Proxy
from harness.engine.referee.rounding import StrictJudge
from harness.engine.referee.unseen import Unseen
from harness.engine.referee.weights import check_weights
from harness.families.tensors import Case, Family
from harness.formats import format_of
from harness.judge import times
from harness.judge.official import Official, rejected
from harness.judge.strict import Strict, reworded
from harness.judge.tensors import Inputs, same_bits
from harness.schema.definition import OWN_OP_TYPE
from harness.schema.failure import Failure
from harness.schema.job import Job
from harness.schema.measurement import Clocks, Measurement
from harness.schema.result import Finding, Slowdown, errors_in
from harness.schema.settings import Settings
from harness.schema.solution import Solution
from harness.solutions.syntax import defines_backward

_ALWAYS_SENT_ELEMENTS = 1 << 16


class Judging:
    """A solution against the reference. Each step does nothing once an earlier one has ruled it out."""

    def __init__(
        self, job: Job, solution: Solution, family: Family, judge: StrictJudge, proxy: Proxy
    ) -> None:
        self.job = job
        self.solution = solution
        self.proxy = proxy
        self.official = Official()
        self.strict = Strict()
        self.timed: list[Measurement] = []
        self.interpreted = False
        self.slowdown: Slowdown | None = None  # over the baseline
        self.outputs: list[Tensor] = []  # of the first trial
        self.failure: Failure | None = None
        self.audit_seed: int | None = None  # if the audit found anything
        self.audited: tuple[Case, list[Tensor]] | None = None  # the inputs that failed it, and the outputs
        self._family = family
        self._judge = judge
        self._cases: Sequence[Case] = []
        self._first_trial = 0
        self._last_outputs: list[Tensor] = []  # of the last trial, whose timed calls always send one back
        self._clocks: Clocks | None = None  # around the last run of timed calls
        self._layouts = job.layouts
        self._writable: list[str] = []  # filled in place, once the reference has run
        self.kernels = Kernels(job, proxy, self._writable)

    @property
    def passing(self) -> bool:
        if self.job.settings.judge == "official":
            asked = any(finding.code == "no-own-kernel" for finding in self.strict.findings)
            return self.official.status == "PASSED" and not asked
        return not self.failure and not errors_in(self.strict.findings)

    @property
    def at_fault(self) -> bool:
        """Whether it has failed, for another cause than the machine or the clock."""
        excused = self.failure and (self.failure.verdict == "error" or self.failure.official == "TIMEOUT")
        return not self.passing and not excused and bool(errors_in(self.strict.findings))

    @property
    def cramped(self) -> bool:
        """Whether its timed calls had a use for more queues to the GPU than its process has."""
        return self.proxy.process.one_queue and not all(m.in_single_file for m in self.timed)

    def build(self) -> None:
        definition, fewest = self.job.definition, self._family.fewest_outputs
        with self._contained():
            self.proxy.build(
                requests.Build(solution=self.solution, definition=definition, fewest_outputs=fewest)
            )
        forward_only = definition.op_type == OWN_OP_TYPE and not (
            definition.authored and definition.authored.gradients
        )
        if forward_only and any(map(defines_backward, self.solution.contents.values())):
            message = "it defines a backward pass, which was not judged; add --backward"
            self.note([Finding(code="backward-not-judged", message=message, severity="warning")])
        if not self.failure or self.failure.verdict == "error":
            with self._contained(contest_would_see=False):
                self.note(self.kernels.native(self.solution))

    def decline(self, failure: Failure, inputs: Inputs | None) -> None:
        """It is never called. With `inputs`, the kernels that it would launch on them are still compiled."""
        with self._contained():
            if inputs:
                self._cases = [Case(inputs, [torch.empty(0)] * len(self.job.definition.outputs))]
                self._load(0, self._cases[0])
                self.kernels.preview()
                self.note(self.kernels.inspect(failure))
            raise failure

    def check(self, cases: Sequence[Case], first_trial: int = 0) -> None:
        """`cases` has one per trial; trials with equal inputs share one."""
        if self.failure:
            return
        self._cases, self._first_trial = cases, first_trial
        self._writable[:] = dict.fromkeys(name for case in cases for name in case.written)
        with self._contained():
            for index, case in enumerate(self._cases):
                self._load(index, case)
                if first_trial + index == 0:
                    self.kernels.preview()
                self._check_trial(index, case)
            if self._family.random and self.official.status == "PASSED":
                self.official, findings = self._family.check_distribution(self._cases[0], self._sample)
                self.note(findings)
            self._check_destinations()
        if self._refuses_layout():
            return self.check(cases, first_trial)
        with self._contained():
            if self.at_fault and (excuse := self.proxy.excuse()):
                self.official, self.strict = Official(), Strict()
                raise excuse
            self.note(self.kernels.inspect(self.failure))
        with self._contained(contest_would_see=False):
            if not self.failure and not self._family.random:
                self._check_tuning()

    def forget_cases(self) -> None:
        """Free their memory, here and in the solution's process."""
        self._cases, self.outputs, self._last_outputs = [], [], []
        if not self.failure:
            with self._contained():
                self.proxy.ask(requests.Release())

    def call(self, case: Case) -> list[Tensor]:
        """Its outputs, unjudged, from a process that is built and released. Raises Failure."""
        self._cases = [case]
        self._load(0, case)
        return self.proxy.ask(requests.Call(index=0, writable=list(case.written))).outputs

    def begin_timing(self, index: int, settings: Settings) -> requests.Time | None:
        """Starts one run of timed calls, if it is to have one. `end_timing` and `read_times` follow."""
        last = index == len(self._cases) - 1
        # An interpreter's time ranks nothing, and one call is checked.
        if not self.passing or self.failure or (self.proxy.slowly_interpreted and not last):
            return None
        # Chosen afresh, not from the seed, so that a solution cannot know which call is sent back.
        sample = random.SystemRandom().randint(1, settings.iterations) if last else None
        self._clocks = read_clocks(self.proxy.device)
        self.proxy.post(
            run := requests.Time(index=index, settings=settings, sample=sample, writable=self._writable)
        )
        return run

    def end_timing(self, run: requests.Time) -> None:
        """Waits for those calls and judges their outputs. The GPU is then free."""
        with self._contained():
            reply = self.proxy.reply_to(run)
            after = read_clocks(self.proxy.device)
            self._clocks = self._clocks | after if self._clocks and after else None
            self.interpreted |= reply.interpreted
            self.note(reply.findings)
            for call, outputs in reply.kept:
                self._check_timed_call(call, self._cases[run.index], outputs)
            if reply.differing:
                self._note_varying()
            self.proxy.post(requests.ReadTimes())

    def read_times(self) -> Measurement | None:
        """It is for the caller to add it to `timed`."""
        if self.failure:
            return None
        with self._contained():
            reply = self.proxy.reply_to(requests.ReadTimes())
            reply.measurement.clocks = self._clocks
            self.note(reply.findings)
            if finding := times.check_activity(reply.measurement):
                raise Failure(finding.code, finding.message, official="RUNTIME_ERROR")
            return reply.measurement
        return None

    def check_streams(self, index: int) -> None:
        """Even if it was wrong when timed, which a race between streams would explain."""
        if not self.failure:
            with self._contained():
                self.note(self.proxy.ask(requests.CheckStreams(index=index)).findings)

    def trace(self) -> None:
        """A baseline need have no kernel."""
        if self.passing and not self.failure:
            required = self.job.settings.require_kernel and self.solution is not self.job.baseline
            with self._contained(contest_would_see=False):
                self.kernels.trace(self.timed, [x.nbytes for x in self._cases[0].expected], required=required)

    def note_origin(self) -> None:
        if self.passing and not self.failure:
            with self._contained(contest_would_see=False):
                self.note(self.kernels.origin())

    def audit(self, unseen: Unseen, afresh: Callable[[Case], list[Tensor]]) -> None:
        if not self.passing or self.failure or self.proxy.process.child.closed:
            return
        warmup = requests.warmup_calls(self.job.settings, self.proxy.device)
        calls = sum(1 + warmup + len(measurement.spans_ms) for measurement in self.timed)
        audit = Audit(
            self._family, self._judge, unseen, self.proxy, afresh, self.solution.digest, self.timed, calls
        )
        with self._contained(contest_would_see=False):
            audit.run()
        self.note(audit.findings)
        if audit.findings or self.failure:
            self.audit_seed, self.audited = unseen.seed, audit.wrong

    def audit_weights(self, case: Case, seed: int) -> None:
        if self.passing and not self.failure and not self.proxy.process.child.closed:
            with self._contained(contest_would_see=False):
                self.note(check_weights(case, self._family, self._judge, self.proxy))
            self.audit_seed = self.audit_seed if self.passing else seed

    def note(self, findings: Iterable[Finding]) -> None:
        """Keep the first finding of each kind."""
        for finding in findings:
            if self._family.inputs_are_scratch and finding.code in ("changed-input", "in-place-output"):
                continue
            if all(
                (f.code, f.output, f.severity) != (finding.code, finding.output, finding.severity)
                for f in self.strict.findings
            ):
                self.strict.findings.append(finding)

    @contextmanager
    def _contained(self, *, contest_would_see: bool = True) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.failure = failure.with_traceback(None)  # its frames would keep our tensors alive
            self.note([failure.finding])
            if contest_would_see:
                self.official.absorb(rejected(failure.official))
        self.note(self.proxy.findings)

    def _load(self, index: int, case: Case) -> None:
        first, definition = self._cases[0].inputs, self.job.definition
        new = {name: x for name, x in case.inputs.items() if index == 0 or x is not first[name]}
        axes = self.job.workload.axes
        outputs = [
            OutputSpec(
                name, definition.shape_of(spec, axes), spec.dtype, max(x.numel(), _ALWAYS_SENT_ELEMENTS)
            )
            for (name, spec), x in zip(definition.outputs.items(), case.expected, strict=True)
        ]
        sent = sum(x.nbytes for x in new.values() if isinstance(x, Tensor))
        self.proxy.make_room(max(sent, 2 * sum(x.nbytes for x in case.expected)))  # two timed calls are kept
        self.proxy.ask(requests.Load(inputs=new, outputs=outputs, layouts=self._layouts))

    def _refuses_layout(self) -> bool:
        """To raise is no wrong answer. It must then be right on contiguous inputs, for which it is reset."""
        failure = self.failure
        if not (self._layouts and failure and failure.code == "exception") or self.proxy.process.child.closed:
            return False
        if len(errors_in(self.strict.findings)) > 1:
            return False
        self.failure, self.official, self.strict, self._layouts = None, Official(), Strict(), {}
        message = (
            f"it refuses {self.job.workload.layout} inputs, so it got contiguous ones: {failure.message}"
        )
        self.note([Finding(code="refused-layout", message=message, severity="warning")])
        self.forget_cases()
        return True

    def _check_trial(self, index: int, case: Case) -> None:
        call = requests.Call(index=index, writable=self._writable)
        reply = self.proxy.ask(call)
        outputs = reply.outputs
        self.note([*reply.findings, *self._check_written(case, reply.written)])
        if reply.left_thread and len(self._cases) == 1:  # only a second call tells whose thread it is
            self.proxy.ask(call)
        if index == 0:
            self.outputs = outputs
        elif case is self._cases[0]:
            if _repeats(outputs, self.outputs):
                return
            self._note_varying()
        elif case is self._cases[-1]:
            self._last_outputs = outputs
        verdict, official = self._judge(case, outputs), self._family.official(case, outputs)
        if official.status in ("PASSED", "INCORRECT_NUMERICAL") and any(
            f.code == "unwritten" for f in verdict.findings
        ):
            official = rejected(None)  # the contest would judge whatever that memory happened to hold
        lazy = [f for f in reply.findings if f.code == "lazy-output"]
        if lazy and errors_in(verdict.findings):  # the contest would let it compute as it is read
            message = f"its memory does not hold the answer, and {lazy[0].message}"
            self.proxy.process.child.close()
            raise Failure("lazy-output", message, output=lazy[0].output)
        self.official.absorb(official)
        findings, verdict.findings = verdict.findings, []
        self.strict.absorb(verdict)
        trial = self._first_trial + index
        self.note(reworded(findings, f"in trial {trial + 1}, ") if trial else findings)

    def _check_tuning(self) -> None:
        def wrong(outputs: Sequence[Tensor]) -> list[Finding]:
            return errors_in(self._judge(self._cases[0], outputs).findings)

        if errors_in(self.strict.findings):
            self.strict.findings[:0] = self.kernels.spoilt_by_tuning(self.outputs, wrong)
        else:
            self.note(self.kernels.other_configs(wrong))

    def _check_destinations(self) -> None:
        """The contest sizes destinations from the inputs' shapes alone, and raises if it cannot."""
        if (
            not self.solution.spec.destination_passing_style
            or not format_of(self.job.definition).contest_rules
        ):
            return
        definition, inputs = self.job.definition, self._cases[0].inputs
        shown = {axis for spec in definition.inputs.values() for axis in spec.shape or ()}
        causes = [f"no input has the axis {axis!r}" for axis in definition.var_axes if axis not in shown]
        causes += [
            f"the workload gives a number for the tensor {name!r}"
            for name, spec in definition.inputs.items()
            if spec.shape is not None and isinstance(inputs[name], int | float)
        ]
        if causes:
            self.official = rejected("RUNTIME_ERROR")
            message = (
                f"the contest cannot allocate the outputs, because {causes[0]}; "
                "return them, and set destination_passing_style = false"
            )
            self.note([Finding(code="official-rejects", message=message, severity="warning")])

    def _check_written(self, case: Case, written: Sequence[Tensor]) -> Iterator[Finding]:
        """An input that the reference writes is written alike, or (unless it is an output) left alone."""
        for name, actual in zip(self._writable, written, strict=True):
            if name in self._family.must_write or not same_bits(actual, case.tensor(name)):
                for finding in errors_in(self._judge.written(case, name, actual).findings)[:1]:
                    message = f"input {name!r} is not left as the reference leaves it, at {finding.element}"
                    where = finding.model_dump(include={"output", "element", "expected", "actual"})
                    yield Finding(code="changed-input", message=message, **where)

    def _check_timed_call(self, call: int, case: Case, outputs: Sequence[Tensor]) -> None:
        known = ((self._cases[0], self.outputs), (self._cases[-1], self._last_outputs))
        if not any(case is checked and _repeats(outputs, judged) for checked, judged in known):
            wrong = errors_in(self._judge(case, outputs).findings)
            self.note(reworded(wrong, f"right at first, but in timed call {call}, ", "wrong-when-timed"))

    def _sample(self, tiles: int, calls: int) -> list[Tensor]:
        draws = self.proxy.ask(requests.Sample(tiles=tiles, calls=calls)).draws
        wanted = tiles * self._cases[0].expected[0].numel()
        if any(draw.numel() != wanted or draw.is_meta for draw in draws):
            message = f"given the batch {tiles} times over, it did not return {wanted} samples"
            raise Failure("shape", message)
        return draws

    def _note_varying(self) -> None:
        if not self._family.random:
            message = "outputs differ between calls on the same inputs: atomics, a race or unset memory"
            self.note([Finding(code="nondeterministic", message=message, severity="warning")])


def _repeats(outputs: Sequence[Tensor], judged: Sequence[Tensor]) -> bool:
    return len(outputs) == len(judged) and all(map(same_bits, outputs, judged))
