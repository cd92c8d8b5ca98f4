"""The keywords of Bench's methods, which are the commands' flags, and their one check."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Required

from pydantic import (
    ConfigDict,
    Field,
    SkipValidation,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    with_config,
)
from typing_extensions import TypedDict

from harness.formats.errors import InputError, suggest
from harness.formats.files import AnyPath, invalid
from harness.model.source import Named

Amount = Annotated[float, Field(ge=0)]
Solution = Annotated[Named, SkipValidation, WithJsonSchema({"type": "string"})]
Count = Annotated[int, Field(ge=1)]

_REPEATABLE = (
    "params",
    "definitions",
    "workloads",
    "baselines",
    "solutions",
    "inputs",
    "axes",
    "overrides",
    "tools",
)
_FILES = ("out", "repo", "plot", "html", "markdown", "junit")


@with_config(ConfigDict(allow_inf_nan=False))  # NaN passes every comparison, and would switch a check off
class Definitions(TypedDict, total=False):
    definition: str
    definitions: Sequence[str]


class Workloads(Definitions, total=False):
    workload: str
    workloads: Sequence[str]


class Scope(Definitions, total=False):
    dataset: AnyPath


class Selection(Scope, Workloads, total=False): ...


class Baselines(Scope, total=False):
    baseline: Solution
    baselines: Sequence[Solution]


class Running(Definitions, total=False):
    seed: int
    timeout: Annotated[float, Field(gt=0)]


class Operator(TypedDict, total=False):
    reference: AnyPath
    input: str
    inputs: Sequence[str]
    axis: str
    axes: Sequence[str] | Mapping[str, int | Sequence[int]]


class Add(Operator, total=False):
    name: str
    timeout: Annotated[float, Field(gt=0)]


class Evaluate(Selection, Baselines, Running, Operator, total=False):
    judge: Literal["strict", "official"]
    normalize_keys: bool
    atol: Amount
    rtol: Amount
    matched_ratio: Annotated[float, Field(ge=0, le=1)]
    error_limit: Amount
    trials: Count
    warmup: Annotated[int, Field(ge=0)]
    iterations: Count
    edge_cases: bool
    quick: bool
    fail_fast: bool
    resume: bool
    fresh_process: bool
    no_cache: bool
    time_reference: bool
    no_compile: bool
    compile_for: str | Sequence[str]
    breakdown: bool
    verbose: bool


class Debug(Selection, Running, Operator, total=False):
    out: AnyPath
    normalize_keys: bool
    atol: Amount
    rtol: Amount
    matched_ratio: Annotated[float, Field(ge=0, le=1)]
    error_limit: Amount
    trials: Count


class Stats(Scope, Running, total=False):
    workload: Required[str]
    normalize_keys: bool
    output: str
    mean: bool
    max_abs: bool
    nonfinite: bool
    per_head: bool
    plot: AnyPath


class Tune(Selection, Running, Operator, total=False):
    param: str
    params: Sequence[str] | Mapping[str, list[Any]]
    budget: Annotated[float, Field(gt=0)]
    write: bool


SanitizerTool = Literal["memcheck", "racecheck", "initcheck", "synccheck"]


class Sanitize(Selection, Running, Operator, total=False):
    tool: SanitizerTool
    tools: Sequence[SanitizerTool]
    edge_cases: bool
    normalize_keys: bool


class Profile(Scope, Running, Operator, total=False):
    workload: str
    baseline: Solution
    out: AnyPath
    normalize_keys: bool


class Describe(TypedDict, total=False):
    definition: Required[str]
    dataset: AnyPath


class Init(TypedDict, total=False):
    dataset: AnyPath
    name: str
    author: str
    language: Literal["triton", "cuda", "python"]


class Pack(Scope, total=False):
    out: AnyPath


class Submit(Scope, total=False):
    repo: Required[AnyPath]
    tag: Required[str]
    push: bool
    remote: str
    dry_run: bool
    fresh_process: bool
    packed: bool
    allow_unjudged: bool
    quick: bool
    timeout: Annotated[float, Field(gt=0)]
    rules_only: bool
    override: str
    overrides: Sequence[str]


class Leaderboard(Baselines, total=False):
    evaluate: bool
    top: Count
    html: AnyPath
    sources: bool


class Regress(Workloads, Running, total=False):
    tolerance: Amount
    markdown: AnyPath
    junit: AnyPath
    verbose: bool


class Check(Selection, Running, total=False):
    run: bool
    strict: bool
    verbose: bool


class Diff(Definitions, total=False):
    exit_code: bool
    verbose: bool


class Lock(Scope, Running, total=False):
    out: AnyPath
    no_run: bool


class Export(Definitions, total=False):
    solution: str
    solutions: Sequence[str]


def checked(kind: type, flags: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """A repeatable flag becomes a list under its plural, and a file a Path. None is unset."""
    known = kind.__annotations__
    if unknown := next((name for name in flags if name not in known), None):
        remedy = suggest(unknown, known, f"The keywords are {', '.join(known)}.")
        raise InputError(f'there is no keyword "{unknown}"', remedy=remedy)
    given = defaults | {name: value for name, value in flags.items() if value is not None}
    given |= {name: [given[name]] for name in _REPEATABLE if isinstance(given.get(name), str)}
    try:
        values = _adapter(kind).validate_python(given)
    except ValidationError as error:
        raise invalid(error) from None
    if isinstance(axes := values.get("axes"), Mapping):
        sizes = {name: [size] if isinstance(size, int) else size for name, size in axes.items()}
        values["axes"] = [f"{name}={','.join(map(str, listed))}" for name, listed in sizes.items()]
    if isinstance(params := values.get("params"), Mapping):
        values["params"] = [f"{name}={','.join(map(str, listed))}" for name, listed in params.items()]
    for name in filter(known.__contains__, _REPEATABLE):
        singular = "axis" if name == "axes" else name[:-1]
        one = [values.pop(singular)] if singular in values else []
        values[name] = [*one, *values.get(name, ())]
    return values | {name: Path(values[name]) for name in _FILES if name in values}


def schema(kind: type) -> dict[str, Any]:
    return _adapter(kind).json_schema()


_adapter = functools.cache(TypeAdapter)
