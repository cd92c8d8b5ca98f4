"""`harness cache`."""

import json
from dataclasses import asdict

import click

from harness import home
from harness.cli import options
from harness.formats.text import counted, one_line, size
from harness.store import caches


@click.group("cache")
def command() -> None:
    """Show or clear the caches. Stored results are kept elsewhere and are never touched."""


@command.command()
@options.as_json
def show(as_json: bool) -> None:
    """Where the caches are, and how large."""
    usages = {part: caches.usage(part) for part in caches.PARTS}
    if as_json:
        parts = {part: asdict(usage) for part, usage in usages.items()}
        click.echo(
            json.dumps(
                {"folder": str(home.cache_folder()), "reference_cap_bytes": caches.cap_bytes(), **parts}
            )
        )
        return
    click.echo(one_line(str(home.cache_folder())))
    for part, usage in usages.items():
        cap = f" of at most {size(caches.cap_bytes())} ($HARNESS_CACHE_GB)" if part == "references" else ""
        click.echo(f"  {part:<11} {counted(usage.files, 'file')}, {size(usage.bytes)}{cap}")


@command.command()
@click.argument("parts", nargs=-1, type=click.Choice(caches.PARTS))
def clear(parts: tuple[str, ...]) -> None:
    """Delete these caches, or all of them."""
    for part in parts or caches.PARTS:
        freed = caches.usage(part).bytes
        caches.clear(part)
        click.echo(f"Cleared {part}: {size(freed)}.")
