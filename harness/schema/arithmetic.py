"""Sizes written as arithmetic on axes, such as `heads * width // 2`. Nothing is run as code."""

import ast
import operator
from collections.abc import Mapping

from simpleeval import InvalidExpression, SimpleEval

from harness.schema import python_source

_LONGEST = 200  # characters; with the bound on powers, it keeps every number small
_SIGNS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.UAdd, ast.USub)


def names_in(expression: str) -> list[str]:
    """Raises ValueError unless it is arithmetic."""
    if len(expression) > _LONGEST:
        raise ValueError(f"an expression may have at most {_LONGEST} characters")
    try:
        nodes = list(ast.walk(python_source.expression(expression)))
    except ValueError:
        nodes = []
    if not nodes or not all(map(_is_arithmetic, nodes)):
        raise ValueError(f'"{expression}" is not arithmetic on numbers and axes (+ - * / // % **)')
    return list(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name)))


def whole_number(expression: str, axes: Mapping[str, int]) -> int:
    """Raises ValueError with the cause."""
    if unset := [name for name in names_in(expression) if name not in axes]:
        raise ValueError(f'"{expression}" needs the axis "{unset[0]}"')
    evaluator = SimpleEval(functions={}, names=dict(axes))
    evaluator.operators[ast.Pow] = _power
    try:
        value = evaluator.eval(expression, python_source.expression(expression))
        if value == int(value) and -(2**63) <= value < 2**63:
            return int(value)
    except (ArithmeticError, InvalidExpression, TypeError, ValueError):
        pass
    where = ", ".join(f"{name}={axes[name]}" for name in names_in(expression))
    raise ValueError(f'"{expression}" is no whole number of 64 bits' + f" at {where}" * bool(where))


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) in (int, float)
    return isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, *_SIGNS))


def _power(base: float, exponent: float) -> float:
    if abs(base) > 2**64 or abs(exponent) > 64:
        raise OverflowError
    return operator.pow(base, exponent)
