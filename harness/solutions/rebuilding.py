"""Runs a function's gathered source, to see where what it makes differs from the function that is held."""

import ast
import json
import linecache
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from harness.files.scratch import scratch_folder
from harness.solutions import fingerprint, syntax
from harness.solutions.fingerprint import Fingerprint, Steps

_TIMEOUT_S = 600  # it may build an extension
_SLOW_TO_IMPORT = {"torch", "triton"}
_HARMLESS = {"jit", "autotune", "heuristics", "Config", "constexpr", "cdiv", "next_power_of_2", "no_grad"}
_HARMLESS |= {"inference_mode", "cache", "lru_cache", "dict", "float", "range"}


class DoesNotRun(Exception):
    """The text is the error that the source gave."""


def differences(text: str, entry: str, held: Fingerprint) -> list[Steps]:
    """The nearest to the function first."""
    parts = (_here if _is_harmless(text) and not held.patched else _in_new_process)(text, entry, held.state)
    return sorted({steps for steps, _ in held.parts.items() ^ parts.items()}, key=lambda s: (len(s), s))


def _is_harmless(text: str) -> bool:
    """Whether it only defines things, so that this process may run it and save the import of torch."""
    packages = {found.package for found in syntax.imports(text)}
    if not packages & _SLOW_TO_IMPORT or packages - _SLOW_TO_IMPORT - sys.stdlib_module_names:
        return False
    called: list[ast.expr] = []
    for statement in ast.parse(text).body:
        if not isinstance(
            statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.Assign | ast.AnnAssign
        ):
            return False
        called += [
            node for node in getattr(statement, "decorator_list", ()) if not isinstance(node, ast.Call)
        ]
        for node in _run_on_import(statement):
            if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                return False
            called += [node.func] if isinstance(node, ast.Call) else []
    return all(ast.unparse(node).rpartition(".")[2] in _HARMLESS for node in called)


def _run_on_import(statement: ast.stmt) -> Iterator[ast.AST]:
    is_function = isinstance(statement, ast.FunctionDef)
    for part in [statement.args, *statement.decorator_list] if is_function else [statement]:  # type: ignore[attr-defined]
        yield from ast.walk(part)


def _here(text: str, entry: str, state: set[str]) -> dict[Steps, str]:
    names: dict[str, object] = {"__name__": "<run_path>"}
    file = f"<source {id(names)}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # where Triton looks
    try:
        exec(compile(text, file, "exec", dont_inherit=True), names)
        return Fingerprint(state=set(state)).take(names[entry]).parts
    except Exception as error:
        raise DoesNotRun(f"{type(error).__name__}: {error}") from None
    finally:
        linecache.cache.pop(file, None)


def _in_new_process(text: str, entry: str, state: set[str]) -> dict[Steps, str]:
    with scratch_folder() as folder:
        source, exchange = Path(folder, "source.py"), Path(folder, "exchange.json")
        source.write_text(text, encoding="utf-8")
        exchange.write_text(json.dumps(list(state)))
        command = [sys.executable, "-P", fingerprint.__file__, str(source), entry, str(exchange)]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S)
        except subprocess.TimeoutExpired as error:
            raise DoesNotRun(error) from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise DoesNotRun(said or f"it exited with status {done.returncode}")
        return {tuple(steps): part for steps, part in json.loads(exchange.read_text())}
