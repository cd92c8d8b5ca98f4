"""Add results and read them back. Nothing is ever rewritten."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Self

from harness import home
from harness.formats.solution import Solution
from harness.formats.trace import Trace
from harness.formats.workload import Workload
from harness.model.result import Digests, Result
from harness.store.convert import context_of, figures_of, identity_of
from harness.store.database import connect, transaction
from harness.store.records import Context, Measurement, Snapshot, Subject, Version


def store_path() -> Path:
    return home.data_folder() / "results.sqlite"


class Store:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection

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
        )
        digests = result.digests
        version = Version(
            solution.name, result.definition, digests.solution or solution.digest, solution.author
        )
        subject = Subject(
            result.definition, digests.definition, workload.uuid, digests.workload, workload.model_dump_json()
        )
        figures = {field: getattr(result, field) for field in Measurement._fields[4:]}
        with self.batch():
            row = self._append(version, solution.model_dump_json(), subject, context, figures)
            self._insert("details", result=row, body=_json(result))

    def add_trace(self, trace: Trace, source: str) -> bool:
        """False if the store holds this very trace already."""
        body = trace.model_dump_json()
        key = _digest(json.dumps(json.loads(body), sort_keys=True))
        version, subject = identity_of(trace)
        with self.batch():
            if self._sql.execute("SELECT 1 FROM details WHERE trace_key = ?", (key,)).fetchone():
                return False
            row = self._append(version, None, subject, context_of(trace, source), figures_of(trace))
            self._insert("details", result=row, trace_key=key, body=body)
        return True

    def find(self, digests: Digests, hardware: str, solution: str, workload: str) -> Result | None:
        """The latest result with these digests, by solution name and workload uuid. Never an edge case's."""
        rows = self._sql.execute(
            """SELECT d.body FROM solutions s JOIN results r ON r.solution = s.id
               JOIN workloads w ON w.id = r.workload JOIN details d ON d.result = r.id
               WHERE s.name = ? AND s.digest = ? AND w.uuid = ? AND w.digest = ? AND w.definition_digest = ?
                 AND r.edge_case IS NULL AND d.trace_key IS NULL ORDER BY r.id DESC""",
            (solution, digests.solution, workload, digests.workload, digests.definition),
        ).fetchall()
        results = (Result.model_validate(json.loads(body)) for (body,) in rows)
        return next((r for r in results if r.digests == digests and r.environment.hardware == hardware), None)

    def snapshot(self) -> Snapshot:
        query = self._sql.execute
        with transaction(self._sql, write=False):
            solutions = query(f"SELECT id, {', '.join(Version._fields)} FROM solutions").fetchall()
            workloads = query(f"SELECT id, {', '.join(Subject._fields)} FROM workloads").fetchall()
            contexts = query("SELECT id, body FROM contexts").fetchall()
            results = query(f"SELECT {', '.join(Measurement._fields)} FROM results ORDER BY id").fetchall()
        return Snapshot(
            {row[0]: Version(*row[1:]) for row in solutions},
            {row[0]: Subject(*row[1:]) for row in workloads},
            {number: Context.model_validate(json.loads(body)) for number, body in contexts},
            list(map(Measurement._make, results)),
        )

    def details(self, result_id: int) -> Result | Trace:
        """A result measured here, or a trace as it was imported."""
        row = self._sql.execute("SELECT trace_key, body FROM details WHERE result = ?", (result_id,))
        trace_key, body = row.fetchone()
        return (Trace if trace_key else Result).model_validate(json.loads(body))

    def solution(self, solution_id: int) -> Solution | None:
        (body,) = self._sql.execute("SELECT body FROM solutions WHERE id = ?", (solution_id,)).fetchone()
        return None if body is None else Solution.model_validate_json(body)

    def _append(
        self,
        version: Version,
        source: str | None,
        subject: Subject,
        context: Context,
        figures: dict[str, Any],
    ) -> int:
        return self._insert(
            "results",
            solution=self._intern("solutions", **version._asdict(), body=source),
            workload=self._intern("workloads", **subject._asdict()),
            context=self._intern("contexts", body=_json(context)),
            **figures,
        )

    def _intern(self, table: str, **columns: Any) -> int:
        key = _digest("\0".join(value or "" for value in columns.values()))
        found = self._sql.execute(f"SELECT id FROM {table} WHERE key = ?", (key,)).fetchone()
        return found[0] if found else self._insert(table, key=key, **columns)

    def _insert(self, table: str, **columns: Any) -> int:
        statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        row = self._sql.execute(statement, tuple(columns.values())).lastrowid
        assert row is not None
        return row


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _json(record: Result | Context) -> str:
    try:
        return record.model_dump_json()
    except ValueError:  # a log or a path with bytes that are not UTF-8; the standard library escapes them
        return json.dumps(record.model_dump())
