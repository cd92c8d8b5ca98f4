"""Evaluate a definition's constraints without running them as code.

Arithmetic, comparisons, indexing, shapes and a few reductions are understood. A constraint that uses
anything else, or a value that is not at hand, is passed over.
"""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from simpleeval import DEFAULT_OPERATORS, InvalidExpression, SimpleEval

from harness.schema import python_source
from harness.schema.definition import Definition

# The library's own limits on these would refuse a long tensor, and allow a power that takes minutes.
_OPERATORS = DEFAULT_OPERATORS | {ast.Add: operator.add, ast.Mult: operator.mul, ast.Pow: operator.pow}
_FUNCTIONS = {"min": min, "max": max, "abs": abs, "len": len, "int": int}
_ATTRIBUTES = {"shape", "item", "min", "max", "sum", "all", "any"}
_UNDECIDED = (InvalidExpression, ArithmeticError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True, eq=False)
class _Unread:
    """A tensor of which only the shape is known."""

    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def _refuse(self, *_: object) -> NoReturn:
        raise LookupError("its values are not at hand")

    __bool__ = __eq__ = _refuse  # whatever else needs values fails by itself


def broken_constraints(
    definition: Definition, axes: Mapping[str, int], tensors: Mapping[str, Any] | None = None
) -> list[str]:
    """A sentence for each false constraint. `tensors` holds inputs by name: torch, NumPy or numbers."""
    sizes = definition.bind(axes)
    names: dict[str, Any] = {
        name: _Unread(tuple(sizes[axis] for axis in spec.shape))
        for name, spec in [*definition.inputs.items(), *definition.outputs.items()]
        if spec.shape is not None and all(axis in sizes for axis in spec.shape)
    }
    names |= {**(tensors or {}), **sizes}
    evaluate, broken = _evaluator(names), []
    for constraint in definition.constraints:
        with suppress(*_UNDECIDED):
            tree = python_source.expression(constraint)
            if all(map(_is_understood, ast.walk(tree))) and not evaluate(tree):
                broken.append(f"the constraint `{constraint.strip()}` is false{_sides(tree, evaluate)}")
    return broken


def unknown_names(definition: Definition, constraint: str) -> list[str]:
    """Names in `constraint` that are no axis, input or output."""
    tree = python_source.expression(constraint)
    known = {*definition.axes, *definition.inputs, *definition.outputs, "torch", "math"}
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    known |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    known |= {
        node.func.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    }
    return sorted({node.id for node in names} - known)


def _sides(tree: ast.AST, evaluate: Callable[[ast.AST], Any]) -> str:
    if isinstance(tree, ast.Compare) and len(tree.ops) == 1:
        left, right = evaluate(tree.left), evaluate(tree.comparators[0])
        if isinstance(left, int | float) and isinstance(right, int | float):
            return f" ({left} against {right})"
    return ""


def _is_understood(node: ast.AST) -> bool:
    """The library allows more: text, and any public method, such as one that writes a file."""
    match node:
        case ast.Constant(value=value):
            return isinstance(value, int | float)
        case ast.Attribute(attr=name):
            return name in _ATTRIBUTES
        case ast.keyword() | ast.JoinedStr() | ast.Call(func=ast.Attribute(), args=[_, *_]):
            return False
    return True


def _evaluator(names: Mapping[str, Any]) -> Callable[[ast.AST], Any]:
    library = SimpleEval({kind: functools.partial(_bounded, kind) for kind in _OPERATORS}, _FUNCTIONS, names)
    evaluate = functools.partial(library.eval, "")
    library.nodes[ast.Tuple] = library.nodes[ast.List] = lambda node: tuple(map(evaluate, node.elts))
    library.nodes[ast.Subscript] = lambda node: evaluate(node.value)[_index(evaluate(node.slice))]
    return evaluate


def _bounded(kind: type, *operands: Any) -> Any:
    """So that no constraint can take long or take much memory."""
    for operand in operands if issubclass(kind, ast.operator) else ():
        if isinstance(operand, tuple) or (isinstance(operand, int) and abs(operand) > 2**128):
            raise OverflowError
    if kind is ast.Pow and abs(operands[1]) > 128:
        raise OverflowError
    if len({tuple(getattr(operand, "shape", ())) for operand in operands} - {()}) > 1:
        raise ValueError("broadcasting could make a huge tensor")
    return _OPERATORS[kind](*operands)


def _index(index: Any) -> Any:
    if not all(isinstance(part, int | slice) for part in (index if isinstance(index, tuple) else [index])):
        raise TypeError("a gather could make a huge tensor")
    return index
