"""Requests about a solution's kernels, rather than its outputs."""

from harness.candidate import notes
from harness.candidate.blame import other_gpu
from harness.candidate.requests import Done, Request, Session
from harness.process.messages import Failure


class Excused(Done):
    failure: Failure | None


class Excuse(Request[Excused]):
    """Whether wrong outputs can be put down to this GPU."""

    def answer(self, session: Session) -> Excused:
        with notes.busy("examining"):
            here = other_gpu.capability(session.device)
            evidence = here and other_gpu.in_libraries(here)
        return Excused(failure=other_gpu.failure(here, evidence) if here and evidence else None)


INSPECTIONS: tuple[type[Request], ...] = (Excuse,)
