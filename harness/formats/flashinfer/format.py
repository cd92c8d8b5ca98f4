"""The contest's own format."""

import os
from pathlib import Path

from harness.formats.base import Format
from harness.formats.flashinfer.records import read_records
from harness.formats.records import Records


class FlashInfer(Format):
    title = "FlashInfer-Bench"
    layout = "a folder with definitions/ and workloads/"
    contest_rules = True

    def recognises(self, folder: Path, *, nested: bool = True) -> bool:
        return os.path.isdir(folder / "definitions") or os.path.isdir(folder / "workloads")

    def read(self, folder: Path) -> Records:
        return read_records(folder)


FORMAT = FlashInfer()
