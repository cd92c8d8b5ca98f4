"""The pieces of a definition's JSON."""

from typing import Any

Json = dict[str, Any]


def var(description: str) -> Json:
    return {"type": "var", "description": description}


def const(value: int, description: str) -> Json:
    return {"type": "const", "value": value, "description": description}


def tensor(shape: list[str] | None, dtype: str, description: str, **extra: bool) -> Json:
    return {"shape": shape, "dtype": dtype, "description": description, **extra}
