"""Evaluate a definition's constraints without running them as code.

Arithmetic, comparisons, indexing, shapes and a few reductions are understood. A constraint that uses
anything else, or a value that is not at hand, is passed over.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from harness.formats import python_source
from harness.formats.definition import Definition

_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_UNARY: dict[type, Callable[..., Any]] = {
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs, "len": len, "int": int}
_METHODS = {"item", "min", "max", "sum", "all", "any"}


@dataclass(frozen=True)
class _Unread:
    """A tensor of which only the shape is known."""

    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]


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
    broken = []
    for constraint in definition.constraints:
        try:
            tree = _expression(constraint)
            if not _evaluate(tree, names):
                broken.append(f"the constraint `{constraint.strip()}` is false{_sides(tree, names)}")
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            continue
    return broken


def unknown_names(definition: Definition, constraint: str) -> list[str]:
    """Names in `constraint` that are no axis, input or output."""
    tree = _expression(constraint)
    known = {*definition.axes, *definition.inputs, *definition.outputs, "torch", "math"}
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    known |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    known |= {
        node.func.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    }
    return sorted({node.id for node in names} - known)


def _expression(constraint: str) -> ast.AST:
    return next(ast.iter_child_nodes(python_source.parse(constraint, "eval")))


def _sides(tree: ast.AST, names: Mapping[str, Any]) -> str:
    if isinstance(tree, ast.Compare) and len(tree.ops) == 1:
        left, right = _evaluate(tree.left, names), _evaluate(tree.comparators[0], names)
        if isinstance(left, int | float) and isinstance(right, int | float):
            return f" ({left} against {right})"
    return ""


def _evaluate(node: ast.AST, names: Mapping[str, Any]) -> Any:
    def value(child: ast.AST | None) -> Any:
        found = None if child is None else _evaluate(child, names)
        if isinstance(found, _Unread):
            raise LookupError("its values are not at hand")
        return found

    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name):
            return names[name]
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(value, items))
        case ast.UnaryOp(op=op, operand=operand):
            return _UNARY[type(op)](value(operand))
        case ast.BinOp(left=left, op=op, right=right):
            return _arithmetic(op, value(left), value(right))
        case ast.BoolOp(op=op, values=operands):
            return (all if isinstance(op, ast.And) else any)(map(value, operands))
        case ast.IfExp(test=test, body=body, orelse=orelse):
            return value(body if value(test) else orelse)
        case ast.Compare(left=left, ops=[op], comparators=[right]):
            return _COMPARISONS[type(op)](*_alike(value(left), value(right)))
        case ast.Compare(left=left, ops=ops, comparators=rest):
            sides = [value(side) for side in (left, *rest)]
            return all(_COMPARISONS[type(op)](*_alike(*sides[i : i + 2])) for i, op in enumerate(ops))
        case ast.Attribute(value=tensor, attr="shape"):
            return tuple(_evaluate(tensor, names).shape)
        case ast.Subscript(value=whole, slice=index):
            return value(whole)[_index(value(index))]
        case ast.Slice(lower=lower, upper=upper, step=step):
            return slice(value(lower), value(upper), value(step))
        case ast.Call(func=ast.Name(id="len"), args=[tensor], keywords=[]):
            return len(_evaluate(tensor, names))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            return _FUNCTIONS[name](*map(value, arguments))
        case ast.Call(func=ast.Attribute(value=tensor, attr=name), args=[], keywords=[]) if name in _METHODS:
            return getattr(value(tensor), name)()
    raise LookupError("not understood")


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    """Bounded, so that no constraint can take long or take much memory."""
    for operand in (left, right):
        if isinstance(operand, tuple) or (isinstance(operand, int) and abs(operand) > 2**128):
            raise OverflowError
    if isinstance(op, ast.Pow) and abs(right) > 128:
        raise OverflowError
    return _ARITHMETIC[type(op)](*_alike(left, right))


def _alike(left: Any, right: Any) -> tuple[Any, Any]:
    if len({tuple(getattr(side, "shape", ())) for side in (left, right)} - {()}) > 1:
        raise ValueError("broadcasting could make a huge tensor")
    return left, right


def _index(index: Any) -> Any:
    if not all(isinstance(part, int | slice) for part in (index if isinstance(index, tuple) else [index])):
        raise TypeError("a gather could make a huge tensor")
    return index
