"""Field types that the official formats share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


class Model(BaseModel):
    """Base of the official records. As in the official tool, unknown keys are dropped."""

    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True)


def extension(default: Any = None) -> Any:
    """A field beyond the official format. At its default it is left out, so official records stay so."""
    return Field(default, exclude_if=lambda value: value == default)


def _forward_slashes(path: str) -> str:
    if "\0" in path:
        raise ValueError("a path cannot hold a NUL character")
    return path.replace("\\", "/")


Name = Annotated[str, Field(min_length=1)]
Size = Annotated[int, Field(ge=0, lt=2**63)]
FilePath = Annotated[str, Field(min_length=1), AfterValidator(_forward_slashes)]
