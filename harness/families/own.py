"""An operator of the user's own has no benchmark's tolerances, so its types set the error limit. No torch."""

from harness.schema.definition import OWN_OP_TYPE, Definition
from harness.schema.settings import Settings

LIMITS = {"float64": 1e-12, "float32": 5e-5, "float16": 2.5e-3}  # narrower floats keep the general one


def precision(definition: Definition) -> str | None:
    """The coarsest float among its inputs and outputs. None where the general limit holds."""
    specs = [*definition.inputs.values(), *definition.outputs.values()]
    floats = {spec.dtype for spec in specs if "float" in spec.dtype}
    if definition.op_type != OWN_OP_TYPE or not floats or not floats <= LIMITS.keys():
        return None
    return max(floats, key=LIMITS.__getitem__)


def error_limit(dtype: str, atol: float, rtol: float) -> float:
    """Whoever allows elements an error, with `--atol` or `--rtol`, allows their rows twice as much."""
    return max(LIMITS[dtype], min(2 * max(atol, rtol), Settings().error_limit))
