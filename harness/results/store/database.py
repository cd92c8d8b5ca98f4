"""The store's SQLite file: its tables, its migrations and its transactions."""

import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from harness.schema.errors import InputError

_LOCK_WAIT_S = 120
_TURN_S = 0.2
_NOTICE_S = 3

# `results` is narrow, so that ranking reads little; whatever repeats or is long lives beside it.
# Every `key` is a digest of the rest of its row.
_TABLES = (
    """CREATE TABLE solutions (
        id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL, definition TEXT NOT NULL, digest TEXT NOT NULL, author TEXT,
        body TEXT  -- the official JSON; null where a trace gave only the name
    )""",
    """CREATE TABLE workloads (
        id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE,
        definition TEXT NOT NULL, definition_digest TEXT NOT NULL, uuid TEXT NOT NULL, digest TEXT NOT NULL,
        body TEXT NOT NULL
    )""",
    "CREATE TABLE contexts (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, body TEXT NOT NULL)",
    """CREATE TABLE results (
        id INTEGER PRIMARY KEY,
        solution INTEGER NOT NULL REFERENCES solutions,
        workload INTEGER NOT NULL REFERENCES workloads,
        context INTEGER NOT NULL REFERENCES contexts,
        verdict TEXT NOT NULL, official TEXT,
        latency_ms REAL, spread_ms REAL, floor_ms REAL, reference_latency_ms REAL,
        timestamp TEXT NOT NULL, edge_case TEXT
    )""",
    "CREATE INDEX results_by_pair ON results (solution, workload)",
    """CREATE TABLE details (
        result INTEGER PRIMARY KEY REFERENCES results,
        trace_key TEXT UNIQUE,
        body TEXT NOT NULL  -- our Result; for an imported one, the official trace
    )""",
)


def _create_tables(connection: sqlite3.Connection) -> None:
    for table in _TABLES:
        connection.execute(table)


# A store of format N has had the first N, so add at the end and never change one that is released.
# Each runs in a transaction, which `executescript` would end.
MIGRATIONS: list[Callable[[sqlite3.Connection], None]] = [_create_tables]


class _Patient(sqlite3.Connection):
    """Waits for a lock in short turns: Ctrl-C is not seen while SQLite itself waits."""

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        start, told = monotonic(), False
        while True:
            try:
                return super().execute(sql, parameters)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or monotonic() - start > _LOCK_WAIT_S:
                    raise
            if not told and (told := monotonic() - start > _NOTICE_S):
                logging.getLogger("harness").info(
                    "Waiting for the result store, which another program holds."
                )


@contextmanager
def connect(path: Path | None) -> Iterator[sqlite3.Connection]:
    """None gives a store in memory. SQLite's faults inside the block become InputErrors."""
    try:
        # The default journal, not WAL, which needs shared memory that network home folders lack.
        connection = sqlite3.connect(path or ":memory:", _TURN_S, isolation_level=None, factory=_Patient)
        connection.text_factory = partial(str, encoding="utf-8", errors="replace")  # or one row fails a query
        try:
            _migrate(connection, path)
            yield connection
        finally:
            connection.close()
    except sqlite3.DatabaseError as error:
        remedy = "Check the disk and permissions. To start anew, move the file away or set HARNESS_HOME."
        if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
            remedy = "Close the other program that has it open, then try again."
        raise InputError(f"cannot use the result store: {error}", path=path, remedy=remedy) from None


@contextmanager
def transaction(connection: sqlite3.Connection, *, write: bool = True) -> Iterator[None]:
    """All or nothing. Inside another transaction it joins that one."""
    if connection.in_transaction:
        yield
        return
    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    try:
        yield
        connection.execute("COMMIT")  # as a statement, so that it waits its turn
    finally:
        connection.rollback()


def _migrate(connection: sqlite3.Connection, path: Path | None) -> None:
    def version() -> int:
        return connection.execute("PRAGMA user_version").fetchone()[0]

    latest = len(MIGRATIONS)
    while 0 <= (found := version()) < latest:
        with transaction(connection):
            if version() == found:  # another process may have been first
                MIGRATIONS[found](connection)
                connection.execute(f"PRAGMA user_version = {found + 1}")
    if found != latest:
        cause = f"the result store has format {found}, and this release reads up to format {latest}"
        remedy = "Upgrade kernel-harness, or set HARNESS_HOME to another folder."
        raise InputError(cause, path=path, remedy=remedy)
