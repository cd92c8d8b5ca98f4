"""Options that several commands share. Their values are checked by the Bench."""

import functools
from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_FORMS = {
    "json": "Print one JSON object and nothing else.",
    "csv": "Print CSV.",
    "markdown": "Print Markdown.",
}


def flag(name: str, text: str) -> Decorator:
    return click.option(name, is_flag=True, help=text)


def repeatable(name: str, metavar: str, text: str) -> Decorator:
    """It arrives under its plural."""
    return click.option(name, f"{name[2:]}s", metavar=metavar, multiple=True, help=text)


def form(name: str) -> Decorator:
    """--json, --csv or --markdown, which all arrive as `form`."""

    def choose(context: click.Context, _option: click.Parameter, given: bool) -> None:
        if given and context.params.setdefault("form", name) != name:
            raise click.UsageError("Give only one of --json, --csv and --markdown.")

    return click.option(f"--{name}", is_flag=True, expose_value=False, callback=choose, help=_FORMS[name])


def together(*members: Decorator) -> Decorator:
    """In the order that --help lists them."""
    return lambda command: functools.reduce(lambda done, add: add(done), reversed(members), command)


table_forms = together(form("json"), form("csv"), form("markdown"))
as_json = form("json")
solutions = click.argument("solutions", metavar="[SOLUTION]...", nargs=-1)
dataset = click.option(
    "--dataset",
    metavar="D",
    help="A folder, `bundled` or hf:OWNER/NAME[@REVISION]. Default: $FIB_DATASET_PATH, else bundled.",
)
definitions = repeatable("--definition", "NAME", "Only this definition.")
workloads = repeatable("--workload", "UUID_PREFIX", "Only this workload, or those whose uuid starts so.")
devices = repeatable(
    "--device",
    "DEVICE",
    "cpu, cuda[:N] or all; repeat it for several GPUs. Default: the first GPU, else the CPU.",
)
reference = click.option(
    "--reference", metavar="FILE.py", help="Any operator: a file whose `run` gives the right outputs."
)
inputs = repeatable(
    "--input",
    "INPUT",
    "An argument of that `run`: 'x:bf16[M,4096]', eps=1e-6, 'ids:i32[M]=randint(0,N)' or "
    "w=FILE.safetensors:KEY.",
)
axes = click.option(
    "--axis", "axes", metavar="NAME=N1,N2", multiple=True, help="An axis's sizes. Every combination runs."
)
seed = click.option("--seed", type=int, metavar="N", help="Seeds the random inputs. Default: 0.")
timeout = click.option(
    "--timeout",
    type=float,
    metavar="S",
    help="Seconds for each solution on each workload, build included. Default: 300.",
)
normalize_keys = flag(
    "--normalize-keys", "Scale Gated DeltaNet keys to unit length, where raw ones make the reference diverge."
)
fresh_process = flag("--fresh-process", "A new process for each workload, as in the contest.")
verbose = click.option("--verbose", "-v", is_flag=True, help="Leave nothing out.")

any_operator = together(reference, inputs, axes)
selection = together(dataset, definitions, workloads, any_operator, devices)
running = together(seed, timeout, normalize_keys)
limits = together(
    click.option("--atol", type=float, help="Absolute tolerance. Default, here and below: the track's."),
    click.option("--rtol", type=float, help="Relative tolerance."),
    click.option("--matched-ratio", type=float, help="Share of elements that must be within one of them."),
    click.option("--error-limit", type=float, help="Relative L2 error allowed per token and per state."),
    click.option("--trials", type=int, help="Sets of random inputs."),
)
