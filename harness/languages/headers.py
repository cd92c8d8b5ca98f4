"""The headers that a build read, from the compilers' dependency files."""

import os
import site
import subprocess
import sysconfig
from contextlib import suppress

_SYSTEM_HEADERS = ("/usr/include/", "/usr/lib/", "/usr/local/cuda")


def headers_of(folder: str) -> list[str]:
    """Every file that the compilers read for what ninja built there."""
    with suppress(OSError):
        listing = subprocess.run(["ninja", "-t", "deps"], cwd=folder, capture_output=True).stdout
        lines = [os.fsdecode(line) for line in listing.splitlines() if line.startswith(b" ")]
        return sorted({os.path.abspath(os.path.join(folder, line.strip())) for line in lines})
    return []


def is_system_header(path: str) -> bool:
    return path.startswith((*_SYSTEM_HEADERS, *site.getsitepackages(), sysconfig.get_path("include")))
