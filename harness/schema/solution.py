"""A candidate: its source files and how to build and call them."""

import functools
import hashlib
import json
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, Literal, Self, get_args

from pydantic import Field, SerializerFunctionWrapHandler, field_validator, model_serializer, model_validator

from harness.schema.errors import BadValue, suggest
from harness.schema.fields import FilePath, Model, Name, extension

Language = Literal["python", "triton", "tilelang", "cpp", "cuda"]
Binding = Literal["tvm-ffi", "torch"]
SolPython = Literal["pytorch", "triton", "cute_dsl", "cutile", "cudnn_frontend"]
SolNative = Literal["cuda_cpp", "cutlass", "cudnn", "cublas"]


class SourceFile(Model):
    path: FilePath
    content: Name

    @field_validator("path")
    @classmethod
    def _stays_in_its_folder(cls, path: str) -> str:
        parts = PurePosixPath(path).parts
        if PureWindowsPath(path).anchor or path.startswith("/") or ".." in parts:
            raise BadValue(f'"{path}" leaves the solution\'s folder', 'Use a relative path with no "..".')
        if not parts or path.endswith("/"):
            raise ValueError(f'"{path}" names a folder, not a file')
        if len(parts) > 32 or any(len(part.encode()) > 255 for part in parts):
            raise BadValue("the path is too long", "Keep to 32 levels, and to 255 bytes a name.")
        return path


class CompileOptions(Model):
    cflags: list[str] = []
    cuda_cflags: list[str] = ["-O3", "--use_fast_math"]
    ld_flags: list[str] = ["-lcuda"]


class BuildSpec(Model):
    """SOL-ExecBench's has `languages` in place of `language`, and is written back so."""

    language: Language
    target_hardware: list[str] = Field(min_length=1)
    entry_point: FilePath  # "file::symbol"
    dependencies: list[Name] = Field(default_factory=list)
    destination_passing_style: bool = True
    binding: Binding | None = None  # C++ and CUDA only; None means tvm-ffi
    languages: list[Literal[SolPython, SolNative]] | None = extension()
    compile_options: CompileOptions | None = extension()

    @model_validator(mode="before")
    @classmethod
    def _one_dialect(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if "language" in data or not data.get("languages"):
            return data | {"languages": None, "compile_options": None}
        listed = data["languages"] if isinstance(data["languages"], list) else []
        native = [language for language in listed if language in get_args(SolNative)]
        if native and any(language in get_args(SolPython) for language in listed):
            raise BadValue("C++ and Python languages cannot be mixed", "Keep those of the entry file.")
        if native:
            return data | {"language": "cuda", "binding": "torch"}
        return data | {"language": "triton" if "triton" in listed else "python", "compile_options": None}

    @model_serializer(mode="wrap")
    def _as_it_was_read(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return {key: x for key, x in serialize(self).items() if key != "language" or not self.languages}

    @field_validator("entry_point")
    @classmethod
    def _file_and_symbol(cls, entry_point: str) -> str:
        parts = entry_point.split("::")
        if len(parts) != 2 or not all(parts):
            raise BadValue(f'"{entry_point}" is not FILE::FUNCTION', 'Write it like "kernel.py::run".')
        return entry_point


class Solution(Model):
    name: Name
    definition: Name
    author: Name
    description: str | None = None
    spec: BuildSpec
    sources: list[SourceFile] = Field(min_length=1)

    @model_validator(mode="after")
    def _sources_make_a_folder(self) -> Self:
        files: set[PurePosixPath] = set()
        for source in self.sources:
            if PurePosixPath(source.path) in files:
                raise BadValue(f'the source "{source.path}" is listed twice', "Keep one of them.")
            files.add(PurePosixPath(source.path))
        if clashes := files & {parent for file in files for parent in file.parents}:
            raise BadValue(f'the source "{min(clashes)}" is both a file and a folder', "Rename one of them.")
        paths = [source.path for source in self.sources]
        if self.entry_file not in paths:
            remedy = suggest(self.entry_file, paths, "Add it, or change the entry point.")
            raise BadValue(f'the entry file "{self.entry_file}" is not among the sources', remedy)
        return self

    @property
    def contents(self) -> dict[str, str]:
        return {source.path: source.content for source in self.sources}

    @property
    def entry_file(self) -> str:
        return self.spec.entry_point.partition("::")[0]

    @property
    def entry_symbol(self) -> str:
        return self.spec.entry_point.partition("::")[2]

    @property
    def digest(self) -> str:
        """Covers what affects behaviour, the calling style included; not the name, author or description."""
        spec = self.spec
        parts: tuple[object, ...] = (
            self.definition,
            spec.language,
            spec.entry_point,
            spec.destination_passing_style,
            (spec.binding or "tvm-ffi") if spec.language in ("cpp", "cuda") else None,
            tuple(sorted(spec.dependencies)),
            tuple(sorted((source.path, source.content) for source in self.sources)),
        )
        if spec.languages:
            parts += (
                *sorted(spec.languages),
                spec.compile_options and spec.compile_options.model_dump_json(),
            )
        return _digest_of(parts)


@functools.lru_cache(16)  # a sweep asks for the same few, several times a workload
def _digest_of(parts: tuple[object, ...]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
