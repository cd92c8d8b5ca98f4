"""A call of a marked function, read as a call of its definition."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import GlobalStateGuard

from harness.judge.tensors import dtype_name, torch_dtype
from harness.schema.definition import Definition, parameters_text
from harness.serving.operator import Operator

TENSORS = {Tensor, torch.nn.Parameter}  # a subclass may hold no data, or be sharded
NUMBERS = {int, float, bool}

_states: list[GlobalStateGuard] = []


class Misfit(Exception):
    """The text says why, and shows the right form."""


@dataclass(frozen=True)
class OperatorCall:
    inputs: dict[str, Any]  # in the definition's order
    places: list[int]  # of each, among the arguments, the keywords' values and `defaults`
    defaults: tuple[Any, ...]
    as_given: bool  # the positional arguments are the inputs
    axes: dict[str, int]  # the var axes that the inputs show
    device: torch.device

    @property
    def numbers(self) -> dict[str, int | float | bool]:
        return {name: x for name, x in self.inputs.items() if not isinstance(x, Tensor)}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.inputs.items() if isinstance(x, Tensor)}


def torch_state() -> GlobalStateGuard:
    """One object for each state of grad mode, autocast, the default dtype, TF32 and the like."""
    for state in _states:
        if state.check():
            return state
    _states.append(state := GlobalStateGuard())
    return state


def is_traced() -> bool:
    """Whether something follows torch's operations, and would miss a kernel's."""
    return torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def key_of(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Calls with equal keys are of one kind, and are treated alike."""
    key: tuple[Any, ...] = (operator, torch_state(), torch.is_inference_mode_enabled(), is_traced(), *kwargs)
    for x in (*args, *kwargs.values()) if kwargs else args:
        kind = type(x)
        if kind in TENSORS:
            try:
                misaligned = x.data_ptr() & 15 and x.is_cuda
                key += (x.shape, x.dtype, x.device, x.requires_grad, x.is_inference(), x.is_neg())
                key += (x.is_contiguous(), misaligned)
            except RuntimeError:  # it is sparse or nested, or has no memory
                key += (kind,)
        else:
            key += (kind, x) if kind in NUMBERS else (kind,)
    return key


def read_call(
    definition: Definition, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> OperatorCall:
    try:
        places, defaults = _places(definition, operator, len(args), list(kwargs))
        values = (*args, *kwargs.values(), *defaults)
        inputs = {name: values[place] for name, place in zip(definition.inputs, places, strict=True)}
        devices = {x.device for x in inputs.values() if isinstance(x, Tensor)} or {torch.device("cpu")}
        if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
            raise Misfit(f"its tensors are on {' and '.join(sorted(map(str, devices)))}")
        as_given = not kwargs and places == list(range(len(args)))
        return OperatorCall(inputs, places, defaults, as_given, _axes(definition, inputs), devices.pop())
    except Misfit as misfit:
        fixed = "".join(f", {name}={size}" for name, size in definition.bind({}).items())
        form = f"The form is {definition.name}({parameters_text(definition.inputs)}){fixed}."
        raise Misfit(f"a call does not fit {definition.name}: {misfit}. {form}") from None


def as_inputs(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """The call, as `--input` would describe it."""
    names = list(inspect.signature(operator.function).parameters)
    return [
        f"{name}:{dtype_name(x.dtype)}[{','.join(map(str, x.shape))}]"
        if isinstance(x, Tensor)
        else f"{name}={x if type(x) in NUMBERS else 'NUMBER'}"
        for name, x in [*zip(names, args, strict=False), *kwargs.items()]
    ]


def capturing_graph(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _places(
    definition: Definition, operator: Operator, count: int, keywords: list[str]
) -> tuple[list[int], tuple[Any, ...]]:
    """Arguments go to inputs by name if the function has all their names, and otherwise by position."""
    signature = inspect.signature(operator.function)
    try:
        bound = signature.bind(
            *range(count), **{name: count + i for i, name in enumerate(keywords)}
        ).arguments
    except TypeError as error:
        raise Misfit(str(error)) from None
    places: dict[str, int] = {}
    defaults: list[Any] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            places |= {f"{name}[{i}]": place for i, place in enumerate(bound.get(name, ()))}
        elif parameter.kind is parameter.VAR_KEYWORD:
            places |= bound.get(name, {})
        elif name in bound:
            places[name] = bound[name]
        else:
            places[name] = count + len(keywords) + len(defaults)
            defaults.append(parameter.default)
    wanted = list(definition.inputs)
    taken = wanted if places.keys() >= set(wanted) else list(places)[: len(wanted)]
    if len(taken) < len(wanted):
        raise Misfit(f"it has {len(taken)} of the {len(wanted)} inputs")
    if extra := [
        name for name, place in places.items() if name not in taken and place < count + len(keywords)
    ]:
        raise Misfit(f'"{extra[0]}" is no input of the definition')
    return [places[name] for name in taken], tuple(defaults)


def _axes(definition: Definition, inputs: dict[str, Any]) -> dict[str, int]:
    sizes = definition.bind({})
    for name, spec in definition.inputs.items():
        x = inputs[name]
        if type(x) in NUMBERS and not spec.shape:
            continue
        if type(x) not in TENSORS or not _is_dense(x) or spec.shape is None:
            raise Misfit(f'"{name}" is {"None" if x is None else f"a {type(x).__name__}"}')
        if (
            x.dtype != torch_dtype(spec.dtype)
            or x.ndim != len(spec.shape)
            or any(
                sizes.setdefault(axis, size) != size for axis, size in zip(spec.shape, x.shape, strict=True)
            )
        ):
            raise Misfit(f'"{name}" is {dtype_name(x.dtype)}{list(x.shape)}')
    return {axis: sizes[axis] for axis in definition.var_axes if axis in sizes}


def _is_dense(x: Tensor) -> bool:
    try:
        return x.layout is torch.strided and not x.is_nested and x.data_ptr() >= 0
    except RuntimeError:  # under a transform such as vmap
        return False
