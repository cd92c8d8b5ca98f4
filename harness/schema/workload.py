"""One call of an operator: the sizes of its var axes and where each input comes from."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationError, field_validator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from harness.schema.fields import FilePath, Model, Name, Size, extension


class RandomInput(Model):
    type: Literal["random"] = "random"


class ScalarInput(Model):
    type: Literal["scalar"] = "scalar"
    value: int | float | bool

    @field_validator("value", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("should be a number, true or false") from None


class SafetensorsInput(Model):
    type: Literal["safetensors"] = "safetensors"
    path: FilePath  # absolute, or relative to the dataset's root
    tensor_key: Name


class CustomInput(Model):
    """The definition's `custom_inputs_entrypoint` makes it."""

    type: Literal["custom"] = "custom"


Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Tolerance(Model):
    """A workload's own. An element may be off by max_atol + max_rtol * |expected|."""

    max_atol: Bound = 0.01
    max_rtol: Bound = 0.01
    required_matched_ratio: Annotated[float, Field(ge=0, le=1)] = 0.99
    max_error_cap: Bound | None = None
    allow_negative_inf: bool = False


def _infer_type(data: Any) -> Any:
    # Half a safetensors input is an error here. The official tool would draw it at random.
    if not isinstance(data, dict) or "type" in data:
        return data
    if "path" in data or "tensor_key" in data:
        return {**data, "type": "safetensors"}
    return {**data, "type": "scalar" if "value" in data else "random"}


Input = Annotated[
    RandomInput | ScalarInput | SafetensorsInput | CustomInput,
    Field(discriminator="type"),
    BeforeValidator(_infer_type),
]


class Workload(Model):
    uuid: Name
    axes: dict[str, Size]
    inputs: dict[str, Input]  # one that is not listed is random
    sol_tolerance: Tolerance | None = extension()  # any format's; stores and locks know it by this name

    def input(self, name: str) -> RandomInput | ScalarInput | SafetensorsInput | CustomInput:
        return self.inputs.get(name) or RandomInput()

    @property
    def blob_paths(self) -> list[str]:
        """The tensor files that it names, each once."""
        return list(dict.fromkeys(i.path for i in self.inputs.values() if isinstance(i, SafetensorsInput)))


class EdgeCase(Workload):
    """Valid inputs that no dataset has. Its family makes them; it gives only the axes and the numbers."""

    PREFIX: ClassVar[str] = "edge-"  # of its uuid, before its name

    @property
    def name(self) -> str:
        return self.uuid.removeprefix(self.PREFIX)
