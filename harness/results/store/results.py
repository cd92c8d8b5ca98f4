"""Add results and read them back. No result is ever rewritten."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

from pydantic import TypeAdapter, ValidationError

from harness.files import home
from harness.formats.flashinfer.trace import Trace
from harness.results.store.convert import context_of, figures_of, identity_of
from harness.results.store.database import connect, transaction
from harness.results.store.records import Context, Snapshot, StoredResult, StoredSolution, StoredWorkload
from harness.schema.dependencies import Dependencies
from harness.schema.problem import Problem
from harness.schema.result import Result, Status, Verdict
from harness.schema.solution import Solution
from harness.schema.validation import invalid
from harness.schema.workload import Workload

T = TypeVar("T")

_SOLUTION = TypeAdapter(StoredSolution)
_WORKLOAD = TypeAdapter(StoredWorkload)
# In SQL, since there are many. Text compares above every number, so it is out of range too.
_DAMAGED_RESULTS = f"""SELECT id, 'a time or a verdict in it is not one' FROM results
    WHERE verdict NOT IN {get_args(Verdict)} OR official NOT IN {get_args(Status)}
       OR latency_ms NOT BETWEEN 0 AND 1e15 OR spread_ms NOT BETWEEN 0 AND 1e15
       OR floor_ms NOT BETWEEN 0 AND 1e15 OR reference_latency_ms NOT BETWEEN 0 AND 1e15
       OR typeof(timestamp) != 'text' OR typeof(edge_case) = 'blob'
    UNION ALL SELECT id, 'a row that it needs is gone' FROM results
    WHERE solution NOT IN (SELECT id FROM solutions) OR workload NOT IN (SELECT id FROM workloads)
       OR context NOT IN (SELECT id FROM contexts)"""


def store_path() -> Path:
    return home.data_folder() / "results.sqlite"


class Store:
    """Reading leaves out a damaged row, with the results that rest on it, and notes it in `problems`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection
        self._last_used: dict[str, int] = {}
        self.problems: list[Problem] = []

    @classmethod
    @contextmanager
    def open(cls, *, create: bool = True) -> Iterator[Self]:
        """Without `create`, a store that does not exist yet reads as empty and stays unwritten."""
        path = store_path()
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
        with connect(path if create or path.exists() else None) as connection:
            yield cls(connection)

    def batch(self) -> AbstractContextManager[None]:
        """Whatever is added inside the block is kept together or not at all."""
        return transaction(self._sql)

    def add(
        self,
        result: Result,
        solution: Solution,
        workload: Workload,
        *,
        dataset: str,
        revision: str | None,
        commit: str | None = None,
        licence: str | None = None,
        source: str | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        """On disk when it returns."""
        context = Context(
            origin="measured",
            hardware=result.environment.hardware,
            timer=result.timer,
            device=result.environment.device,
            libs=result.environment.libs,
            settings=result.settings,
            role=result.role,
            dataset=dataset,
            revision=revision,
            commit=commit,
            licence=licence,
            source=source,
            judge_version=result.judge_version,
            checks=result.checks,
            dependencies=dependencies or Dependencies(complete=False),
        )
        digests = result.digests
        version = StoredSolution(
            solution.name, result.definition, digests.solution or solution.digest, solution.author
        )
        stored_workload = StoredWorkload(
            result.definition, digests.definition, workload.uuid, digests.workload, workload.model_dump_json()
        )
        figures = {field: getattr(result, field) for field in StoredResult._fields[4:]}
        with self.batch():
            row = self._append(version, solution.model_dump_json(), stored_workload, context, figures)
            self._insert("details", "REPLACE", result=row, body=_json(result))

    def add_trace(self, trace: Trace, source: str) -> bool:
        """False if the store holds this very trace already."""
        body = trace.model_dump_json()
        key = _digest(json.dumps(json.loads(body), sort_keys=True))
        version, stored_workload = identity_of(trace)
        with self.batch():
            known = "SELECT 1 FROM details JOIN results ON id = result WHERE trace_key = ?"
            if self._sql.execute(known, (key,)).fetchone():
                return False
            row = self._append(version, None, stored_workload, context_of(trace, source), figures_of(trace))
            self._insert("details", "REPLACE", result=row, trace_key=key, body=body)
        return True

    def snapshot(self) -> Snapshot:
        with transaction(self._sql, write=False):
            solutions = self._rows("solutions", StoredSolution._fields, _SOLUTION.validate_python)
            workloads = self._rows("workloads", StoredWorkload._fields, _stored_workload)
            contexts = self._rows(
                "contexts", ["body"], lambda row: Context.model_validate(json.loads(row[0]))
            )
            damaged = dict(self._sql.execute(_DAMAGED_RESULTS))
            rows = self._sql.execute(f"SELECT {', '.join(StoredResult._fields)} FROM results ORDER BY id")
            whole = [m for m in map(StoredResult._make, rows) if m.id not in damaged]
        for number, cause in damaged.items():
            self._note("results", number, cause)
        sound = [
            m for m in whole if m.solution in solutions and m.workload in workloads and m.context in contexts
        ]
        return Snapshot(solutions, workloads, contexts, sound)

    def details(self, result_id: int) -> Result | Trace | None:
        """A result measured here, or a trace as it was imported. None if its row is damaged."""
        row = self._sql.execute(
            "SELECT trace_key, body FROM details WHERE result = ?", (result_id,)
        ).fetchone()
        with self._noting("details", result_id):
            if row is None:
                raise ValueError("it is gone")
            record = (Trace if row[0] else Result).model_validate(json.loads(row[1]))
            if isinstance(record, Trace) and not record.evaluation:
                raise ValueError("it holds no result")
            return record
        return None

    def solution(self, solution_id: int) -> Solution | None:
        (body,) = self._sql.execute("SELECT body FROM solutions WHERE id = ?", (solution_id,)).fetchone()
        with self._noting("solutions", solution_id):
            return None if body is None else Solution.model_validate_json(body)
        return None

    def _rows(self, table: str, columns: Sequence[str], parse: Callable[[Sequence[Any]], T]) -> dict[int, T]:
        records = {}
        for number, *row in self._sql.execute(f"SELECT id, {', '.join(columns)} FROM {table}").fetchall():
            with self._noting(table, number):
                records[number] = parse(row)
        return records

    @contextmanager
    def _noting(self, table: str, number: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, RecursionError) as error:
            self._note(
                table, number, invalid(error).cause if isinstance(error, ValidationError) else str(error)
            )

    def _note(self, table: str, number: int, cause: str) -> None:
        remedy = "Evaluate or import again what is missing"
        if table in ("results", "details"):
            remedy += f", and drop this with `DELETE FROM results WHERE id = {number}` in sqlite3"
        problem = Problem("record", f"row {number} of {table} is damaged: {cause}", f"{remedy}.")
        if (problem := problem.at(store_path())) not in self.problems[-100:]:
            self.problems.append(problem)

    def _append(
        self,
        version: StoredSolution,
        source: str | None,
        stored_workload: StoredWorkload,
        context: Context,
        figures: dict[str, Any],
    ) -> int:
        return self._insert(
            "results",
            solution=self._intern("solutions", **version._asdict(), body=source),
            workload=self._intern("workloads", **stored_workload._asdict()),
            context=self._intern("contexts", body=_json(context)),
            **figures,
        )

    def _intern(self, table: str, **columns: Any) -> int:
        key = _digest("\0".join(value or "" for value in columns.values()))
        same = f"({', '.join(columns)}) IS ({', '.join('?' * len(columns))})"
        found = self._sql.execute(f"SELECT id, {same} FROM {table} WHERE key = ?", (*columns.values(), key))
        number, sound = found.fetchone() or (self._new_id(table), False)
        # A damaged row is written again, or every later result that shares it would be lost too.
        return number if sound else self._insert(table, "REPLACE", id=number, key=key, **columns)

    def _new_id(self, table: str) -> int:
        """Never that of a deleted row, whose results would pass for the new one's."""
        if table not in self._last_used:
            used = f"SELECT max({table[:-1]}) FROM results WHERE typeof({table[:-1]}) = 'integer'"
            self._last_used[table] = self._sql.execute(used).fetchone()[0] or 0
        return (
            max(self._sql.execute(f"SELECT max(id) FROM {table}").fetchone()[0] or 0, self._last_used[table])
            + 1
        )

    def _insert(self, table: str, verb: str = "INSERT", **columns: Any) -> int:
        statement = f"{verb} INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        row = self._sql.execute(statement, tuple(columns.values())).lastrowid
        assert row is not None
        return row


def _stored_workload(row: Sequence[Any]) -> StoredWorkload:
    Workload.model_validate_json((stored_workload := _WORKLOAD.validate_python(row)).body)
    return stored_workload


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _json(record: Result | Context) -> str:
    try:
        return record.model_dump_json()
    except ValueError:  # a log or a path with bytes that are not UTF-8; the standard library escapes them
        return json.dumps(record.model_dump())
