"""The contest's checks on an entry function's parameters and return annotation."""

import inspect
from collections.abc import Callable

from harness.formats import format_of
from harness.schema.definition import Definition
from harness.schema.failure import BuildError


def check_signature(
    function: Callable[..., object], definition: Definition, *, destination_passing: bool
) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return  # compiled functions have none
    inputs, outputs = list(definition.inputs), list(definition.outputs)
    expected, other_style = (inputs + outputs, inputs) if destination_passing else (inputs, inputs + outputs)
    if problem := _binding_problem(signature, expected):
        name = getattr(function, "__name__", "run")
        message = (
            f"{name}({', '.join(signature.parameters)}) cannot take {len(expected)} positional arguments: "
            f"{problem}.\nExpected: {name}({', '.join(expected)})"
        )
        if not _binding_problem(signature, other_style):
            style = "returns its outputs" if destination_passing else "takes its outputs as arguments"
            setting = str(not destination_passing).lower()
            message += f"\nIf it {style}, set destination_passing_style = {setting}."
        raise BuildError(message)
    annotation = signature.return_annotation
    read = not destination_passing and format_of(definition).contest_rules  # only the contest reads it
    if read and _annotated_count(annotation) not in (None, len(outputs)):
        raise BuildError(
            f"The contest reads the return annotation {inspect.formatannotation(annotation)} as "
            f"{_annotated_count(annotation)} output(s), but the definition has {len(outputs)}: "
            f"{', '.join(outputs)}.\nRemove the annotation, or write tuple[...] with one member per output. "
            "A string counts as one output, as does anything under `from __future__ import annotations`."
        )


def _binding_problem(signature: inspect.Signature, arguments: list[str]) -> str | None:
    try:
        signature.bind(*arguments)
    except TypeError as error:
        return str(error)
    return None


def _annotated_count(annotation: object) -> int | None:
    if annotation is inspect.Signature.empty:
        return None
    if getattr(annotation, "__origin__", None) is tuple:
        members = getattr(annotation, "__args__", None)
        return None if members is None else len(members)
    return 0 if annotation is None else 1
