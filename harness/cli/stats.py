"""`harness stats`."""

from pathlib import Path
from typing import Any

import click

from harness.backends.local import run_jobs
from harness.cli import options
from harness.cli.output import warn
from harness.dataset.load import Dataset, open_dataset
from harness.dataset.sizes import Pair
from harness.evaluation.plan import Options, plan
from harness.formats.errors import InputError, suggest
from harness.formats.solution import Solution
from harness.formats.text import one_line
from harness.model.result import Finding, errors_in
from harness.render import statistics
from harness.render.evaluation import describe
from harness.solutions.resolve import resolve_solutions


@click.command("stats")
@click.argument("solution", required=False)
@click.option("--workload", metavar="UUID_PREFIX", required=True, help="The workload whose uuid starts so.")
@options.dataset
@options.definitions
@options.devices
@click.option("--output", metavar="NAME", help="Which output to describe. Default: the first.")
@click.option("--mean", is_flag=True, help="Add the mean.")
@click.option("--max-abs", is_flag=True, help="Add the largest magnitude.")
@click.option("--nonfinite", is_flag=True, help="Add the count of NaNs and infinities.")
@click.option("--per-head", is_flag=True, help="A row for each token and head.")
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="Also draw them, on a log scale."
)
@options.seed
@options.timeout
@options.normalize_keys
@click.pass_context
def command(
    context: click.Context,
    /,
    solution: str | None,
    workload: str,
    dataset: str | None,
    definitions: tuple[str, ...],
    devices: list[str],
    output: str | None,
    per_head: bool,
    plot: Path | None,
    **flags: Any,
) -> None:
    """Print the reference's output as CSV: a row a token, with its standard deviation.

    With a SOLUTION, its statistics and its relative error stand beside the reference's.
    """
    fields = ["std", *(name for name in ("mean", "max_abs", "nonfinite") if flags.pop(name))]
    opened = open_dataset(dataset)
    pair = _one_workload(opened, definitions, workload)
    names = list(pair[0].outputs)
    if output is not None and output not in names:
        raise InputError(
            f"{pair[0].name} has no output {output!r}",
            remedy=suggest(output, names, f"It has {', '.join(names)}."),
        )
    index = names.index(output) if output else 0
    if plot:
        statistics.check_plot(plot)
    solutions = [_one_solution(solution, opened, pair[0].name)] if solution else []
    jobs = plan(
        opened, [pair], solutions, Options(settings=flags, statistics="heads" if per_head else "tokens")
    )
    if jobs[0].fault:
        raise InputError(jobs[0].fault)
    ((_, outcome),) = run_jobs(jobs, devices[:1])

    click.echo(f"Dataset: {one_line(opened.label)}; workload {one_line(pair[1].uuid)}", err=True)
    for problem in opened.problems:
        warn(f"skipped {problem}")
    reference = outcome.reference
    _tell(outcome.results[0].findings if solutions else reference.findings)
    if not reference.statistics:
        context.exit(3)
    theirs = outcome.statistics[solutions[0].name][index : index + 1] if solutions else []
    pairing = reference.statistics[index], theirs[0] if theirs else None
    click.echo("\n".join(statistics.csv_lines(*pairing, fields, per_head=per_head)))
    if plot:
        title = f"{names[index]} of {pair[0].name}, workload {pair[1].uuid[:8]}"
        statistics.plot(plot, title, *pairing, fields, reference.boundaries)
    if any(result.verdict == "fail" for result in outcome.results):
        context.exit(1)
    context.exit(3 if opened.problems or (solutions and not theirs) else 0)


def _tell(findings: list[Finding]) -> None:
    for finding in errors_in(findings):
        warn(describe(finding))


def _one_workload(dataset: Dataset, definitions: tuple[str, ...], prefix: str) -> Pair:
    pairs = dataset.select(definitions, [prefix])
    pairs = [pair for pair in pairs if pair[1].uuid == prefix] or pairs
    if len(pairs) > 1:
        examples = ", ".join(f"{workload.uuid} ({definition.name})" for definition, workload in pairs[:3])
        remedy = f"Give more of the uuid, or --definition. They include {examples}."
        raise InputError(f"{len(pairs)} workloads start with {prefix!r}", path=dataset.label, remedy=remedy)
    return pairs[0]


def _one_solution(argument: str, dataset: Dataset, definition: str) -> Solution:
    solutions = resolve_solutions([argument], dataset, [definition])
    if len(solutions) > 1:
        raise InputError(
            f"holds {len(solutions)} solutions for {definition}", path=argument, remedy="Name one."
        )
    return solutions[0]
