"""Pydantic's complaints in plain words."""

import json
import re
from difflib import get_close_matches
from os import PathLike

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from harness.schema.errors import InputError, suggest

_PROBLEMS_SHOWN = 5


def invalid(
    error: ValidationError, path: str | PathLike[str] | None = None, line: int | None = None
) -> InputError:
    problems = [_explain(details) for details in error.errors()[:_PROBLEMS_SHOWN]]
    causes = [cause for cause, _ in problems]
    if error.error_count() > len(problems):
        causes.append(f"and {error.error_count() - len(problems)} more")
    remedy = " ".join(dict.fromkeys(remedy for _, remedy in problems if remedy))
    return InputError("; ".join(causes), path=path, line=line, remedy=remedy or "Correct it and try again.")


def _explain(details: ErrorDetails) -> tuple[str, str]:
    field = ".".join(str(part)[:80] for part in details["loc"])
    found, context = details["input"], details.get("ctx", {})
    if details["type"] == "missing":
        key = str(details["loc"][-1])
        near = get_close_matches(key, map(str, found), n=1, cutoff=0.75) if isinstance(found, dict) else []
        return f'"{field}" is missing', f'Is "{near[0]}" meant to be "{key}"?' if near else "Add it."
    remedy = ""
    if details["type"] == "value_error":
        message, remedy = str(context["error"]), getattr(context["error"], "remedy", "")  # of a BadValue
    elif details["type"] in ("literal_error", "union_tag_invalid"):
        choices = context.get("expected") or context["expected_tags"]
        if "tag" in context:
            field, found = f"{field}.type", found["type"]
        message = f"should be one of {choices}, not {_quote(found)}"
        remedy = suggest(str(found).lower(), re.findall(r"'([^']*)'", choices))
    elif details["type"] in ("model_type", "dict_type", "model_attributes_type"):
        message = f"should be an object with keys, not {_quote(found)}"
    elif details["type"] in ("string_too_short", "too_short"):
        message = "cannot be empty"
    else:
        message = f"{details['msg'].removeprefix('Input ')}, not {_quote(found)}"
    return f"{field}: {message}" if field else message, remedy


def _quote(value: object) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
