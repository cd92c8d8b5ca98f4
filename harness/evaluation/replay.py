"""The command that repeats one evaluation."""

from harness.families import settings_for
from harness.formats.text import shell_command
from harness.model.job import Job

_FLAGS = {"timeout_s": "--timeout"}  # the other settings' flags are their names


def replay_command(job: Job, solution_argument: str, dataset: str, device: str) -> str:
    words = [
        "harness",
        "evaluate",
        solution_argument,
        "--dataset",
        dataset,
        "--definition",
        job.definition.name,
    ]
    sizes = [word for axis, size in job.workload.axes.items() for word in ("--axis", f"{axis}={size}")]
    words += sizes if job.resized else ["--workload", job.workload.uuid]
    words += ["--device", device, "--seed", str(job.settings.seed)]
    defaults = settings_for(job.definition, job.workload, seed=job.settings.seed)
    for name, value in job.settings:
        if value != getattr(defaults, name):
            flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
            words += [flag] if value is True else [flag, str(value)]
    return shell_command([*words, "--edge-cases"] if job.edge_case else words)
