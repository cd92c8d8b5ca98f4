"""`harness traces` and `harness cache`."""

from typing import Any

import click

from harness.bench import Bench
from harness.cli import options
from harness.cli.output import finish


@click.group()
def traces() -> None:
    """Move results between the store and the official JSONL format."""


@traces.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path())
def import_(paths: tuple[str, ...]) -> None:
    """Add the results in trace files, folders of them or datasets. Each goes in once."""
    finish(Bench.import_traces, *paths)


@traces.command()
@click.option("--out", type=click.Path(), metavar="FILE", help="A new file. Default: print them.")
@options.definitions
@options.repeatable("--solution", "NAME", "Only this solution.")
def export(out: str | None, **flags: Any) -> None:
    """Write stored results as official traces, one a line."""
    finish(Bench.export_traces, out or click.open_file("-", "w", encoding="utf-8"), **flags)


@click.group()
def cache() -> None:
    """Show or clear the caches. Stored results are kept elsewhere and are never touched."""


@cache.command()
@options.as_json
def show(**flags: Any) -> None:
    """Where the caches are, and how large."""
    finish(Bench.show_cache, **flags)


@cache.command()
@click.argument("parts", nargs=-1)
def clear(parts: tuple[str, ...]) -> None:
    """Delete these caches (references, builds, digests, operators, debug), or all of them."""
    finish(Bench.clear_cache, *parts)
