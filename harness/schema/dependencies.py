"""What a result or a build came from besides its own sources, and whether that is still as it was."""

import hashlib
import json
import os
import stat
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Self

from harness import __version__
from harness.schema.settings import Record

_MOST_HASHED_BYTES = 64 << 20
_MOST_FILES = 50_000  # in a folder; a larger one counts as changed
# Compiled libraries read these themselves, where nothing observes it.
_NATIVE_PREFIXES = (
    *("CUDA", "CUBLAS", "CUDNN", "CUTE", "CUTLASS", "NVIDIA_", "NVCC_", "NVRTC_", "PTXAS_", "LD_", "TRITON_"),
    *("TORCH", "PYTORCH_", "TVM_", "OMP_", "MKL_", "OPENBLAS_", "ATEN_", "PYTHONPATH"),
)
_DECIDE_NOTHING = {"CUDA_VISIBLE_DEVICES", "TMPDIR"}  # the GPU's name is compared instead


class Dependencies(Record):
    """Paths are absolute. Of variables it keeps the names and one digest, never a value."""

    files: dict[str, str] = {}  # SHA-256 of each that was read
    stamps: dict[str, str] = {}  # sizes and times of packages, folders, and files that are large or absent
    variables: list[str] = []
    environment: str = ""  # see `sealed`
    folder: str | None = None  # the working folder, where a relative path may have been used
    complete: bool = True  # False if it did something that cannot be followed, such as starting a program

    @classmethod
    def on(cls, files: Iterable[str] = (), stamped: Iterable[str] = ()) -> Self:
        """These paths as they are now."""
        digests = {path: content_digest(path) for path in files}
        unhashed = [path for path, digest in digests.items() if not digest]
        return cls(
            files={path: digest for path, digest in digests.items() if digest},
            stamps={path: stamp(path) for path in (*unhashed, *stamped)},
        )

    def __or__(self, later: "Dependencies") -> "Dependencies":
        """A path keeps the state in which it was first seen."""
        return Dependencies(
            files=later.files | self.files,
            stamps=later.stamps | self.stamps,
            variables=sorted({*self.variables, *later.variables}),
            folder=self.folder or later.folder,
            complete=self.complete and later.complete,
        )

    def sealed(self, environment: Mapping[str, str]) -> Self:
        """With the digest of this Python and of the variables that it or its libraries may have read."""
        return self.model_copy(update={"environment": _digest_of(self.variables, environment)})

    def edited(self) -> list[str]:
        """Files that are here, and not what they were. One that is gone may be another machine's."""
        return [path for path, was in self.files.items() if content_digest(path) not in (was, None)]

    def unchanged(self) -> bool:
        return (
            self.complete
            and (self.folder is None or self.folder == os.getcwd())
            and all(content_digest(path) == was for path, was in self.files.items())
            and all(stamp(path) == was for path, was in self.stamps.items())
        )

    def hold_in(self, environment: Mapping[str, str]) -> bool:
        """Whether a run with these variables would meet all the same."""
        return self.environment == _digest_of(self.variables, environment) and self.unchanged()


def content_digest(path: str) -> str | None:
    """None unless it is a readable file of modest size."""
    with suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size <= _MOST_HASHED_BYTES:
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def stamp(path: str) -> str:
    """Changes when the file, or any under the folder, is written, added or removed."""
    below = (
        os.path.join(parent, name)
        for parent, _, names in os.walk(path)
        if os.path.basename(parent) != "__pycache__"
        for name in names
    )
    files = sorted(islice(below, _MOST_FILES)) if os.path.isdir(path) else [path]
    if len(files) == _MOST_FILES:
        return os.urandom(8).hex()
    digest = hashlib.sha256()
    for file in files:
        with suppress(OSError):
            status = os.stat(file)
            digest.update(os.fsencode(f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"))
    return digest.hexdigest()[:16]


def _digest_of(names: Collection[str], environment: Mapping[str, str]) -> str:
    values = {
        name: value
        for name, value in environment.items()
        if (name in names or name.startswith(_NATIVE_PREFIXES)) and name not in _DECIDE_NOTHING
    }
    return hashlib.sha256(json.dumps([__version__, sys.prefix, values], sort_keys=True).encode()).hexdigest()
