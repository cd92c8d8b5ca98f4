"""`harness dataset`. Subcommands import what only they need, to keep `list` quick."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from harness.cli import options
from harness.cli.dataset_common import finish, verbose_option
from harness.cli.output import replacing
from harness.dataset.load import Dataset, Pairs, open_dataset
from harness.formats.definition import Definition
from harness.formats.errors import InputError, suggest
from harness.formats.text import counted, size
from harness.model.problem import Problem
from harness.render.dataset_common import as_text, identity, problems_json, strict_json
from harness.render.dataset_listing import listing_json, listing_lines


def dataset_argument(function: Callable[..., Any]) -> Callable[..., Any]:
    """The dataset, as an argument or as --dataset, which other commands take."""
    function = click.option("--dataset", "flag", metavar="D", help="The same as the argument.")(function)
    return click.argument("argument", metavar="[D]", required=False)(function)


class Subcommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands and not ctx.resilient_parsing:
            ctx.fail(f"No such command {cmd_name!r}. {suggest(cmd_name, self.commands)}".strip())
        return self.commands.get(cmd_name)


@click.group("dataset", cls=Subcommands)
def command() -> None:
    """Pull, list, check and compare datasets.

    D, OLD and NEW are each a folder, `bundled` or hf:OWNER/NAME[@REVISION]. The default is $FIB_DATASET_PATH,
    or else `bundled`.
    """


@command.command()
@dataset_argument
@options.definitions
@options.workloads
@options.as_json
def pull(
    argument: str | None,
    flag: str | None,
    definitions: tuple[str, ...],
    workloads: tuple[str, ...],
    as_json: bool,
) -> None:
    """Download a hub dataset ahead of time, for use offline."""
    dataset = _open(argument, flag)
    pairs = dataset.select(definitions, workloads)
    dataset.fetch(workload for _, workload in pairs)
    if not (definitions or workloads):
        dataset.traces()
    files, problems = set(), list(dataset.problems)
    for definition, workload in pairs:
        found = dataset.fit(definition, workload)
        files |= {tensor.file for tensor in found.tensors.values()}
        problems += [problem for problem in found.problems if problem.code == "blob"]
    total = sum(file.stat().st_size for file in files)
    if as_json:
        counts = {"workloads": len(pairs), "files": len(files), "bytes": total}
        where = {"spec": dataset.spec, "folder": str(dataset.root)}
        click.echo(strict_json(identity(dataset) | where | counts | {"problems": problems_json(problems)}))
    else:
        held = f"{counted(len(pairs), 'workload')} with {counted(len(files), 'tensor file')} ({size(total)})"
        pin = f"To pin this revision: --dataset {dataset.spec}"
        last = pin if dataset.is_remote else "Nothing to download: only hf:OWNER/NAME is on the hub."
        click.echo(as_text([f"{dataset.label}: {held}", f"in {dataset.root}", last]))
    finish(problems)


@command.command("list", short_help="Show definitions, signatures, sizes and workloads.")
@dataset_argument
@click.option("--definition", "definitions", multiple=True, metavar="NAME", help="List its workloads too.")
@options.workloads
@options.as_json
def list_(
    argument: str | None,
    flag: str | None,
    definitions: tuple[str, ...],
    workloads: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show definitions, signatures and sizes, or a definition's workloads."""
    dataset = _open(argument, flag)
    chosen, pairs = _selection(dataset, definitions, workloads)
    shown = pairs if definitions or workloads else None
    if as_json:
        click.echo(strict_json(listing_json(dataset, chosen, shown)))
    else:
        click.echo(as_text(listing_lines(dataset, chosen, shown)))
    finish(dataset.problems)


@command.command()
@dataset_argument
@options.definitions
@options.workloads
@click.option(
    "--run", is_flag=True, help="Also run and judge the references. This executes the dataset's code."
)
@click.option("--strict", is_flag=True, help="Exit with status 1 on warnings too.")
@options.devices
@options.seed
@options.timeout
@verbose_option
@options.as_json
def check(
    argument: str | None,
    flag: str | None,
    definitions: tuple[str, ...],
    workloads: tuple[str, ...],
    run: bool,
    strict: bool,
    verbose: bool,
    as_json: bool,
    devices: list[str],
    seed: int | None,
    timeout_s: float | None,
) -> None:
    """Report every fault in one pass. Without --run, none of the dataset's code is executed."""
    from harness.dataset.check import check as find_faults
    from harness.render.dataset_faults import fault_lines, faults_json

    dataset = _open(argument, flag)
    chosen, pairs = _selection(dataset, definitions, workloads)
    checked = find_faults(dataset, chosen, pairs)
    if run:
        from harness.cli.observe import Observer

        checked.references_run = 0
        observer = Observer(devices, seed or 0, timeout_s)
        for job, outcome in observer.judge_references(dataset, checked.runnable(pairs)):
            checked.add_reference(dataset, job.definition, job.workload, outcome.reference)
    click.echo(
        strict_json(faults_json(dataset, checked))
        if as_json
        else as_text(fault_lines(dataset, checked, verbose))
    )
    failed = checked.count("error") or (strict and checked.count("warning"))
    raise click.exceptions.Exit(1 if failed else 3 if checked.not_judged else 0)


@command.command("diff")
@click.argument("old")
@click.argument("new")
@options.definitions
@click.option("--exit-code", is_flag=True, help="Exit with status 1 if a change can alter a verdict.")
@verbose_option
@options.as_json
def diff_(
    old: str, new: str, definitions: tuple[str, ...], exit_code: bool, verbose: bool, as_json: bool
) -> None:
    """Say what changed between two revisions, and which of it matters. Either may be a lock file."""
    from harness.regression.diff import diff
    from harness.regression.lock import open_revisions
    from harness.render.dataset_diff import diff_json, diff_lines

    before, after, _ = open_revisions(old, new, definitions)
    found = diff(before, after)
    click.echo(strict_json(diff_json(found)) if as_json else as_text(diff_lines(found, verbose)))
    status = 1 if exit_code and found.can_alter_verdicts else 3 if found.unread else 0
    finish([*before.problems, *after.problems], status)


@command.command(short_help="Record a revision in a small file, for `harness regress`.")
@click.argument("spec", metavar="D")
@click.argument("solutions", nargs=-1, metavar="[SOLUTION...]")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="dataset.lock",
    show_default=True,
    help="The file to write.",
)
@options.definitions
@click.option("--no-run", is_flag=True, help="Record fingerprints only, and execute nothing.")
@options.devices
@options.seed
@options.timeout
@options.as_json
def lock(
    spec: str,
    solutions: tuple[str, ...],
    out: Path,
    definitions: tuple[str, ...],
    no_run: bool,
    as_json: bool,
    devices: list[str],
    seed: int | None,
    timeout_s: float | None,
) -> None:
    """Record a revision in a small file that `harness regress` takes as OLD.

    It holds fingerprints, the references' statistics, and each SOLUTION's verdicts and times.
    """
    from harness.cli.observe import Observer, resolve_entrants
    from harness.regression.lock import lock_text, require_lock_target, whole_snapshot

    if no_run and solutions:
        raise click.UsageError("A SOLUTION cannot be recorded with --no-run.")
    require_lock_target(out)
    dataset = open_dataset(spec)
    entrants = resolve_entrants(solutions, dataset)
    snapshot = whole_snapshot(dataset, [d.name for d in _selection(dataset, definitions, ())[0]])
    with replacing(out) as file:
        if not no_run:
            observer = Observer(devices, seed or 0, timeout_s)
            observer.observe_references(snapshot, snapshot.entries)
            observer.observe_solutions(snapshot, snapshot.entries, entrants)
        file.write(lock_text(snapshot, list(definitions), seed or 0))

    observations = [(entry, entry.observed) for entry in snapshot.entries if entry.observed]
    skipped = [
        dataset.placed(Problem("not-judged", f"could not be run: {observed.trouble}"), *snapshot.pair(entry))
        for entry, observed in observations
        if observed.trouble
    ]
    invalid = sum(observed.verdict == "invalid" for _, observed in observations)
    failed = sum(run.verdict == "fail" for _, observed in observations for run in observed.solutions.values())
    if as_json:
        counts = {"workloads": len(snapshot.entries), "invalid": invalid, "failed": failed}
        click.echo(
            strict_json(identity(dataset) | {"file": str(out), **counts, "problems": problems_json(skipped)})
        )
    else:
        lines = [f"Wrote {out}: {counted(len(snapshot.entries), 'workload')} of {dataset.label}."]
        if invalid or failed:
            lines.append(
                f"It records {counted(invalid, 'invalid workload')} and {counted(failed, 'failure')}."
            )
        click.echo(as_text(lines))
    finish(skipped)


def _open(argument: str | None, flag: str | None) -> Dataset:
    if argument is not None and flag is not None:
        raise click.UsageError("Name the dataset once. To select a definition, use --definition.")
    return open_dataset(flag if argument is None else argument)


def _selection(
    dataset: Dataset, definitions: tuple[str, ...], workloads: tuple[str, ...]
) -> tuple[list[Definition], Pairs]:
    if not dataset.definitions and not dataset.problems:
        raise InputError("the dataset is empty", path=dataset.label, remedy="Add a file under definitions/.")
    pairs = dataset.select(definitions, workloads)
    names = (
        {definition.name for definition, _ in pairs} if workloads else set(definitions or dataset.definitions)
    )
    return [definition for name, definition in dataset.definitions.items() if name in names], pairs
