"""Answers the coordinator until the process is killed."""

import importlib.metadata
import traceback
from collections.abc import Callable
from contextlib import suppress

import torch

from harness import __version__
from harness.engine.gpu import lease, timing
from harness.engine.process.child import Parent, decode, encode
from harness.engine.process.health import describe_error, out_of_memory
from harness.engine.process.messages import AwaitingGpu, Finished, ReferenceRunning, Reset, Started
from harness.engine.referee import reference
from harness.engine.referee.completion import on_completed
from harness.engine.referee.pool import ProcessPool, origins
from harness.engine.referee.run import Run
from harness.engine.referee.tasks import find_task
from harness.languages import forget_resources
from harness.sandbox import confine
from harness.schema.device import Device
from harness.schema.failure import Failure
from harness.schema.job import Job
from harness.schema.result import Environment, Outcome

_REQUESTS: tuple[type[Job | Reset], ...] = (Job, Reset)
_LIBRARIES = ("triton", "tilelang", "apache-tvm-ffi", "nvidia-cutlass-dsl", "flashinfer-python", "fla-core")


def serve(
    parent: Parent,
    first_job: Callable[[], bytes],
    pool: ProcessPool,
    hardware: str,
    tensor_path: str,
    lease_file: int | None,
) -> None:
    def announce(running: bool) -> None:
        parent.send(encode(ReferenceRunning(running=running)))

    def do(job: Job) -> Outcome:
        run = Run(job, pool, environment, announce)
        outcome = find_task(job.task)(run)
        run.release()
        return outcome

    lease.use(lease_file, lambda waiting: parent.send(encode(AwaitingGpu(waiting=waiting))))
    environment = _environment(pool.device, hardware)
    environment.sandbox = sorted(confine.enforced)
    parent.send(encode(Started(environment=environment, tensor_path=tensor_path)))
    for line in parent.requests(first_job):
        request = decode(line, _REQUESTS)
        if isinstance(request, Reset):
            pool.reset(request.spares, batch=request.batch)
            reference.forget_modules()
            forget_resources()
            continue
        replace = False
        origins.clear()
        origins.update(request.origins)
        try:
            with torch.no_grad(), lease.alone() if request.profiled else lease.shared():
                outcome = on_completed(request, environment, announce, do)
        except Failure as failure:  # a candidate's own ends only its comparison
            outcome = request.abandoned(failure.report, environment)
        except Exception as error:
            traceback.print_exc()
            code = "out-of-memory" if out_of_memory(error) else "harness-error"
            report = Failure(code, f"the referee could not finish: {describe_error(error)}", "error").report
            outcome, replace = request.abandoned(report, environment), True
        replace, kept = replace or not pool.device.works(), reference.traces_of(request.definition)
        parent.send(encode(Finished(outcome=outcome, replace=replace, kept=kept)))


def _environment(device: Device, hardware: str) -> Environment:
    libs = {"harness": __version__, "torch": str(torch.__version__)}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            libs[name] = importlib.metadata.version(name)
    if not device.is_gpu:
        return Environment(device=device, hardware=hardware, libs=libs)
    libs["cuda"] = str(torch.version.cuda)
    copy_gb_s = timing.copy_bandwidth_gb_s()
    torch.cuda.empty_cache()
    return Environment(device=device, hardware=hardware, libs=libs, copy_gb_s=copy_gb_s)
