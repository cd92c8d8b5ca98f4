"""Where the harness keeps things on disk."""

import os
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).resolve().parents[1]


def data_folder() -> Path:
    """Holds the result store. May not exist yet."""
    return _override() or platformdirs.user_data_path("kernel-harness")


def cache_folder() -> Path:
    """Holds whatever can be made again. May not exist yet, and may be read-only."""
    home = _override()
    return home / "cache" if home else platformdirs.user_cache_path("kernel-harness")


def bundled_folder() -> Path:
    """Holds the bundled dataset and `solution/`, in a wheel or in a checkout."""
    return PACKAGE / "_bundled" if (PACKAGE / "_bundled").is_dir() else PACKAGE.parent


def _override() -> Path | None:
    home = os.environ.get("HARNESS_HOME")
    return Path(home).expanduser().absolute() if home else None
