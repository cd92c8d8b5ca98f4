"""The store's SQLite file: its tables, its version and its transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.formats.errors import InputError

FORMAT_VERSION = 1
_LOCK_WAIT_S = 120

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


@contextmanager
def connect(path: Path | None) -> Iterator[sqlite3.Connection]:
    """None gives a store in memory. SQLite's faults inside the block become InputErrors."""
    try:
        # The default journal, not WAL, which needs shared memory that network home folders lack.
        connection = sqlite3.connect(path or ":memory:", timeout=_LOCK_WAIT_S, isolation_level=None)
        try:
            _prepare(connection, path)
            yield connection
        finally:
            connection.close()
    except sqlite3.DatabaseError as error:
        remedy = "Check the disk and permissions. To start anew, move the file away or set HARNESS_HOME."
        raise InputError(f"cannot use the result store: {error}", path=path, remedy=remedy) from None


@contextmanager
def transaction(connection: sqlite3.Connection, *, write: bool = True) -> Iterator[None]:
    """All or nothing. Inside another transaction it joins that one."""
    if connection.in_transaction:
        yield
        return
    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    with connection:
        yield


def _prepare(connection: sqlite3.Connection, path: Path | None) -> None:
    def version() -> int:
        return connection.execute("PRAGMA user_version").fetchone()[0]

    if version() == 0:
        with transaction(connection):
            if version() == 0:  # another process may have been first
                for table in _TABLES:
                    connection.execute(table)
                connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    if version() != FORMAT_VERSION:
        cause = f"the result store has format {version()}, and this release reads format {FORMAT_VERSION}"
        raise InputError(
            cause, path=path, remedy="Upgrade kernel-harness, or set HARNESS_HOME to another folder."
        )
