"""Requests about a solution's kernels. Triton is imported only for a solution that has launched one."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec

from pydantic import Field
from torch import Tensor

from harness.engine.candidate.requests import Done, Request, Session
from harness.engine.candidate.trial import Trial
from harness.languages import guarded_kernel, notes, other_gpu
from harness.languages.triton import journal, own_kernels
from harness.schema.failure import Failure
from harness.schema.result import CompiledKernel, Finding


class Compiled(Done):
    kernels: list[CompiledKernel] = Field(default_factory=list)
    faults: list[CompiledKernel] = Field(default_factory=list)  # errors that no autotuner gets round
    missing_api: str | None = None  # the remedy, if a fault lies with the installed Triton


class Preview(Request[Compiled]):
    """Compile the Triton kernels that a call would launch, without running them."""

    targets: list[str]

    def answer(self, session: Session) -> Compiled:
        if not find_spec("triton"):
            return Compiled()
        from harness.languages.triton.launches import preview

        first = session.trials[0]
        with notes.busy("examining"):
            trial = Trial(session.program, first.pristine, first.specs)
            return Compiled(**preview(trial.call, self.targets, session.device))


class Inspected(Compiled):
    warnings: list[Finding]
    tuned: list[str]  # kernels whose autotuner tried them out
    unjudged: bool  # whether there are rounds to run
    capped: dict[str, int]


class Inspect(Request[Inspected]):
    """What the calls so far have launched. The interpreted kernels are compiled for `targets`."""

    targets: list[str]
    resources: bool
    returned: bool  # if the calls did, the solution has caught any exception from a kernel

    def answer(self, session: Session) -> Inspected:
        assert session.solution
        record, compiled, warnings = journal.current, {}, []
        caught = record.raised if self.returned else {}
        if self.targets and (choices := [c for key, c in record.choices.items() if key not in caught]):
            from harness.languages.triton.compile_for import compile_choices

            with notes.busy("examining"):
                compiled = compile_choices(choices, self.targets, resources=self.resources)
        if caught or (self.returned and own_kernels.idle(session.solution, session.device)):
            cause = "none of its kernels ran"
            if caught:
                cause = f"{next(iter(caught.values()))}, and the solution went on without it"
            message = f"{cause}, so this result is of a fallback"
            warnings.append(Finding(code="kernels-not-run", message=message, severity="warning"))
        return Inspected(
            **compiled,
            warnings=warnings,
            tuned=record.tuned,
            unjudged=bool(record.unjudged),
            capped=record.capped,
        )


class Retuned(Done):
    outputs: list[Tensor]
    findings: list[Finding]
    configs: list[str] = Field(default_factory=list)
    more: bool = False
    capped: dict[str, int]


class Retune(Request[Retuned]):
    """The first trial with other autotune configurations; with the usual ones if `round` is None."""

    round: int | None
    writable: list[str]

    def answer(self, session: Session) -> Retuned:
        from harness.languages.triton import autotuning

        trial = session.trials[0]
        tuning: AbstractContextManager[autotuning.Round] = nullcontext(autotuning.Round())
        if self.round is not None:
            tuning = autotuning.round_of(self.round, interpreted=session.device.interprets)
        with notes.busy("examining"), tuning as record:
            trial.prepare()
            trial.call()
            session.device.synchronize()
        outputs = trial.outputs()
        findings = trial.side_effects(outputs, self.writable)
        return Retuned(
            outputs=outputs,
            findings=findings,
            configs=record.configs,
            more=record.more,
            capped=journal.current.capped,
        )


class Excused(Done):
    failure: Failure | None


class Excuse(Request[Excused]):
    """Whether wrong outputs can be put down to this GPU."""

    def answer(self, session: Session) -> Excused:
        assert session.solution
        with notes.busy("examining"):
            here = other_gpu.capability(session.device)
            evidence = here and (other_gpu.in_libraries(here) or guarded_kernel(session.solution, here))
        return Excused(failure=other_gpu.failure(here, evidence) if here and evidence else None)


INSPECTIONS: tuple[type[Request], ...] = (Preview, Inspect, Retune, Excuse)
