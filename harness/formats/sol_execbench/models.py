"""SOL-ExecBench's definition and workload, read into ours. Its solution is a `Solution` with `languages`."""

from typing import Any

from pydantic import Field, model_validator

from harness.schema.definition import Definition
from harness.schema.workload import Tolerance, Workload

DEFINITION, WORKLOADS = "definition.json", "workload.jsonl"


class SolDefinition(Definition):
    @model_validator(mode="before")
    @classmethod
    def _translated(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if value not in (None, "")}
        for spec in [spec for kind in ("inputs", "outputs") for spec in _members(data.get(kind))]:
            if spec.get("dtype") == "float4_e2m1fn_x2":  # two names for one type
                spec["dtype"] = "float4_e2m1"
            if isinstance(spec.get("shape"), list) and isinstance(data.get("axes"), dict):
                sizes = [size for size in spec["shape"] if isinstance(size, str) and size.isdecimal()]
                data["axes"] = data["axes"] | {size: {"type": "const", "value": size} for size in sizes}
        return {"op_type": "unknown", **data, "source_format": "sol_execbench"}

    def plain(self) -> Definition:
        return Definition(**dict(self))


class SolWorkload(Workload):
    tolerance: Tolerance = Field(default_factory=Tolerance)

    def plain(self) -> Workload:
        return Workload(uuid=self.uuid, axes=self.axes, inputs=self.inputs, sol_tolerance=self.tolerance)


def _members(specs: Any) -> list[dict[str, Any]]:
    return [spec for spec in specs.values() if isinstance(spec, dict)] if isinstance(specs, dict) else []
