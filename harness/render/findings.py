"""A finding, for a terminal."""

from harness.files.text import one_line, printable
from harness.schema.result import Finding


def finding_text(finding: Finding) -> str:
    return f"[{one_line(finding.code)}] {printable(finding.text)}".replace("\n", "\n    ")
