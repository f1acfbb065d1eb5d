"""Finished trials, kept so that a run can resume."""

import json
import sqlite3
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tilegauge.core.errors import TilegaugeError

# Raise this only with a migration: stores of every earlier format must keep opening.
FORMAT = 1
_connect = partial(sqlite3.connect, timeout=60, isolation_level=None, check_same_thread=False)


class TrialStore:
    """JSON records under a scope and a name. A scope hashes the verb, the problem, the machine, the toolchain and
    the settings, so a record is never seen where any of those differ."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()  # the sessions of a cluster share it
        self._connection: sqlite3.Connection | None = None
        if (version := self._execute("PRAGMA user_version")[0][0]) > FORMAT:
            raise TilegaugeError(f"{path} has format {version}, which needs a newer tilegauge or another --cache-dir")
        # A write-ahead log needs memory that all users share, which machines on a network file system do not have.
        # The journal keeps a kill from damaging the file, even though we never wait for the disk.
        self._execute("PRAGMA journal_mode = DELETE")
        self._execute("PRAGMA synchronous = OFF")
        if version == 0:
            columns = "scope TEXT, name TEXT, record TEXT NOT NULL, PRIMARY KEY (scope, name)"
            self._execute(f"CREATE TABLE IF NOT EXISTS trials ({columns})")
            self._execute(f"PRAGMA user_version = {FORMAT}")

    def _execute(self, statement: str, *parameters: str) -> list[Any]:
        try:
            with self._lock:
                self._connection = self._connection or _connect(self._path)
                return self._connection.execute(statement, parameters).fetchall()
        except sqlite3.Error as error:
            damaged = getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
            hint = "`tilegauge cache clear --trials` starts anew" if damaged else "check that disk, or use --cache-dir"
            raise TilegaugeError(f"cannot use {self._path} ({error}); {hint}") from error

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None  # a later use connects again

    def read(self, scope: str) -> dict[str, dict[str, Any]]:
        return self._records("SELECT name, record FROM trials WHERE scope = ? ORDER BY rowid", scope)

    def named(self, name: str) -> list[dict[str, Any]]:
        """Returns the records of that name in any scope, the latest first."""
        return list(self._records("SELECT scope, record FROM trials WHERE name = ? ORDER BY rowid DESC", name).values())

    def _records(self, query: str, value: str) -> dict[str, dict[str, Any]]:
        records = {}
        for key, text in self._execute(query, value):
            with suppress(ValueError, TypeError):  # a damaged trial is one that has not been made
                records[key] = dict(json.loads(text))
        return records

    def write(self, scope: str, name: str, record: dict[str, Any]) -> None:
        upsert = "INSERT INTO trials VALUES (?, ?, ?) ON CONFLICT (scope, name) DO UPDATE SET record = excluded.record"
        self._execute(upsert, scope, name, json.dumps(record))

    def forget(self, *scopes: str) -> None:
        """Forgets all of the scopes in one step."""
        self._execute("DELETE FROM trials WHERE scope IN (SELECT value FROM json_each(?))", json.dumps(scopes))
