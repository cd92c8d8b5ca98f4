"""Options that several commands share."""

import functools
import math
from typing import Any

import click

from harness.gpu.devices import choose_devices


class FiniteRange(click.FloatRange):
    """NaN passes every comparison that a plain range makes, and would switch a check off."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value!r} is not a finite number.", param, ctx)
        return number


dataset = click.option(
    "--dataset",
    metavar="D",
    help="A folder, `bundled` or hf:OWNER/NAME[@REVISION]. Default: $FIB_DATASET_PATH, else bundled.",
)
definitions = click.option(
    "--definition", "definitions", metavar="NAME", multiple=True, help="Only this definition."
)
workloads = click.option(
    "--workload",
    "workloads",
    metavar="UUID_PREFIX",
    multiple=True,
    help="Only workloads whose uuid starts so.",
)
_device_option = functools.partial(
    click.option,
    "--device",
    "devices",
    metavar="DEVICE",
    multiple=True,
    help="cpu, cuda[:N] or all; repeat it for several GPUs. Default: the first GPU, else the CPU.",
)
devices = _device_option(callback=lambda _context, _parameter, names: choose_devices(names))
device_names = _device_option()  # as typed, for a command that calls `choose_devices` later
seed = click.option("--seed", type=int, metavar="N", help="Seeds the random inputs. Default: 0.")
timeout = click.option(
    "--timeout",
    "timeout_s",
    type=FiniteRange(0, min_open=True),
    metavar="S",
    help="Seconds for each solution on each workload, build included. Default: 300.",
)
normalize_keys = click.option(
    "--normalize-keys",
    is_flag=True,
    help="Scale Gated DeltaNet keys to unit length, where raw ones make the reference diverge.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
