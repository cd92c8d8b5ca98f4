"""Adding to a dataset folder in the official layout. At every moment the folder is a readable dataset."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path

from harness.files.reading import MAX_JSONL_BYTES, read_text
from harness.files.writing import write_file
from harness.formats.flashinfer.trace import Trace
from harness.formats.records import Records
from harness.schema.definition import Definition
from harness.schema.errors import InputError
from harness.schema.workload import SafetensorsInput, Workload


def uuid_of(*parts: object) -> str:
    """The same workload gets the same uuid, so that adding it again adds nothing."""
    return str(uuid.UUID(bytes=hashlib.sha256(json.dumps(parts).encode()).digest()[:16], version=5))


def put_definition(root: Path, definition: Definition, records: Records) -> None:
    """Unless the folder has it already. Raises if another has its name or its file."""
    known, path = records.definitions.get(definition.name), _place(root, "definitions", definition, ".json")
    if known and known.digest == definition.digest:
        return
    if known or path.exists():
        place = records.definition_places[definition.name].path if known else path
        remedy = "Choose another --name, or remove that file and its workloads."
        raise InputError(f'another operator is already called "{definition.name}"', path=place, remedy=remedy)
    write_file(path, definition.model_dump_json(indent=2, exclude={"axes": _unset_values(definition)}) + "\n")


def blob_place(definition: Definition, key: str, content: bytes) -> SafetensorsInput:
    """Files are named by their contents, so workloads share the weights that they have in common."""
    name = f"{hashlib.sha256(content).hexdigest()[:24]}.safetensors"
    path = _place(Path(), "blob/workloads", definition, "") / name
    return SafetensorsInput(path=path.as_posix(), tensor_key=key)


def put_blob(root: Path, place: SafetensorsInput, content: bytes) -> None:
    path = root / place.path
    if not path.is_file() or path.stat().st_size != len(content):
        write_file(path, content)


def put_workloads(root: Path, definition: Definition, workloads: Sequence[Workload]) -> int:
    """Call it after their blobs are in place. Gives how many the file lacked; processes may share it."""
    import fcntl

    path = _place(root, "workloads", definition, ".jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        before = read_text(path, MAX_JSONL_BYTES).rstrip("\n") if path.exists() else ""
        new = [workload for workload in workloads if json.dumps(workload.uuid) not in before]
        lines = [Trace(definition=definition.name, workload=w).model_dump_json() for w in new]
        if lines:
            write_file(path, "\n".join([before, *lines]).lstrip("\n") + "\n")
        return len(new)
    finally:
        os.close(folder)


def _place(root: Path, kind: str, definition: Definition, suffix: str) -> Path:
    op_type, name = (re.sub(r"^\.|[^\w.-]", "_", part) for part in (definition.op_type, definition.name))
    return root / kind / op_type / f"{name}{suffix}"


def _unset_values(definition: Definition) -> dict[str, set[str]]:
    return {name: {"value"} for name in definition.var_axes}
