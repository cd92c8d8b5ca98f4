"""What a result says beyond its verdict and its time, for a terminal."""

from collections.abc import Iterable

from harness.files.text import axes_text, number, one_line, printable
from harness.render.report import Styled
from harness.render.table import Table
from harness.schema.result import CompiledKernel, Finding, Result, errors_in


def finding_text(finding: Finding) -> str:
    return f"[{one_line(finding.code)}] {printable(finding.text)}".replace("\n", "\n    ")


def error_lines(result: Result) -> list[Styled]:
    return [Styled(f"  {finding_text(finding)}") for finding in errors_in(result.findings)]


def compiled_table(kernels: Iterable[CompiledKernel]) -> Table:
    """A row for each that differs."""
    columns = ("kernel", "target", "constants", "warps", "registers", "spill bytes", "shared bytes")
    rows = []
    for k in kernels:
        figures = map(number, (k.num_warps, k.registers, k.spill_bytes, k.shared_bytes))
        rows.append((k.kernel, k.target, axes_text(k.constants)[:60], *figures))
    return Table(columns, columns[3:], rows=[(row, "", ()) for row in dict.fromkeys(rows)])
