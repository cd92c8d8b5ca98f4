"""Workloads that Triton's interpreter has no hope of finishing, known from their sizes alone."""

from harness.dataset.sizes import tensor_bytes
from harness.families import find
from harness.languages.no_gpu import REMEDY
from harness.languages.triton.own_kernels import has_triton_kernels
from harness.schema.definition import Definition
from harness.schema.failure import Failure
from harness.schema.job import Job
from harness.schema.settings import Settings
from harness.schema.solution import Solution

_MOST_MIB = 256.0  # at the default timeout, which several calls share
_INDEXED = 16  # times as many where indices may choose a small part of the inputs


def too_large(job: Job, solution: Solution) -> Failure | None:
    """For a CPU."""
    usual_s = Settings().timeout_s
    limit_mib = _MOST_MIB * (_INDEXED if _is_indexed(job.definition) else 1)
    limit_mib *= max(job.settings.timeout_s / usual_s, 1)
    if tensor_bytes(job.definition, job.workload) <= limit_mib * 2**20 or not has_triton_kernels(solution):
        return None
    message = (
        f"Over {limit_mib:,.0f} MiB of tensors is too much for Triton's interpreter, so it was not called. "
        f"{REMEDY} A --timeout above {usual_s:g} raises the limit in proportion."
    )
    return Failure("needs-gpu", message, "error")


def _is_indexed(definition: Definition) -> bool:
    indices = any(spec.shape and spec.dtype in ("int32", "int64") for spec in definition.inputs.values())
    return indices and not find(definition)[1].dense
