"""The referee's process: a job in, an outcome out."""

import traceback

from harness.process.child import Parent
from harness.process.start_up import starting
from harness.referee.roster import Roster


def main(socket: str, device: str, spares: str) -> None:
    parent = Parent(socket)
    roster = Roster(device, int(spares))  # first, so that the candidates' processes import torch meanwhile
    with starting(parent, device, roster.begin):
        import torch

        from harness.gpu import rehearsal
    with rehearsal.rehearsing(rehearsal.REFEREE, device):
        from harness.model.job import Job
        from harness.model.result import Finding, ReferenceReport
        from harness.process.health import describe_error, device_works, out_of_memory
        from harness.referee.referee import Referee

    referee = Referee(roster, device, lambda running: parent.send({"reference_running": running}))
    parent.send({"environment": referee.environment.model_dump()})
    for request in parent:
        job = Job.model_validate_json(request["job"])
        replace = False
        try:
            with torch.no_grad():
                outcome = referee.run(job)
        except Exception as error:
            traceback.print_exc()
            code = "out-of-memory" if out_of_memory(error) else "harness-error"
            finding = Finding(code=code, message=f"the referee could not finish: {describe_error(error)}")
            outcome = job.abandoned(ReferenceReport(verdict="error", findings=[finding]), referee.environment)
            replace = True
        parent.send({"outcome": outcome.model_dump_json(), "replace": replace or not device_works(device)})
