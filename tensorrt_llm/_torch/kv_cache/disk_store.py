"""The disk tier's file: an SQLite database of pages and recurrent states. docs/formats.md describes it.

Whatever is wrong with it is a miss. A lock lets one process in at a time, so any may replace a damaged file.
"""

import hashlib
import json
import os
import sqlite3
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from tensorrt_llm._torch.kv_cache.prefix import Key
from tensorrt_llm.logger import logger

T = TypeVar("T")
VERSION = 1
FOLDER, FILE = "trtllm-kv-cache", f"v{VERSION}.sqlite"
SMALLEST_SIZE = 2**22
_PAGE_BYTES = 8192
_MOST_BATCH_BYTES = 2**24
_LOCK_SECONDS, _SECONDS_BEFORE_RETRY = 5, 60
_OUTSIDE_CAUSES = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_BUSY
# Rows of `entries` change with each use. They are apart from the data, which would be written again with them.
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE entries (
    id INTEGER PRIMARY KEY, prefix BLOB, kind INTEGER, layers INTEGER, part INTEGER, used REAL, depth INTEGER,
    UNIQUE (prefix, kind, layers, part));
CREATE INDEX by_use ON entries (used, depth DESC);
CREATE TABLE contents (id INTEGER PRIMARY KEY, checksum INTEGER, data BLOB);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_IS_KEY = "prefix = ? AND kind = ? AND layers = ? AND part = ?"
Name = tuple[bytes, int, int, int]  # A `Key` without its last field.


class DiskStore:
    """One thread at a time may use it."""

    def __init__(self, path: Path, size: int, identity: Mapping[str, str]) -> None:
        self._file = _private_folder(path) / FILE
        self._lock = FileLock(self._file.with_suffix(".lock"), _LOCK_SECONDS, mode=0o600, thread_local=False)
        self._identity = json.dumps(identity, sort_keys=True).encode()
        self.batch_bytes = min(size // 32, _MOST_BATCH_BYTES)
        self._most_pages = (size - 4 * self.batch_bytes) // _PAGE_BYTES  # The rest is for a transaction's journal.
        self._problem, self._locked_until = "", 0.0

    def shrink(self) -> None:
        """To the size limit, which may have been larger in an earlier run."""

        def step(database: sqlite3.Connection) -> bool:
            if _pragma(database, "page_count") <= self._most_pages:
                return False
            if _pragma(database, "freelist_count") == 0 and not self._evict(database, 2**63):
                return False
            database.executescript(f"PRAGMA incremental_vacuum({self.batch_bytes // _PAGE_BYTES})")
            return True

        while self._using(step, False):
            pass

    def look_up(self, hashes: Sequence[bytes], now: float) -> set[Name]:
        """What it has under these block hashes. That then counts as used."""

        def find(database: sqlite3.Connection) -> set[Name]:
            query = "SELECT kind, layers, part FROM entries WHERE prefix = ?"
            return {
                (x, kind, group, part)
                for x in hashes
                for kind, group, part in database.execute(query, [self._prefix(x)])
            }

        found = self._using(find, set[Name]())
        self.touch({name[0] for name in found}, now)
        return found

    def touch(self, hashes: Iterable[bytes], now: float) -> None:
        def update(database: sqlite3.Connection) -> None:
            with database:
                database.executemany("UPDATE entries SET used = ? WHERE prefix = ?", rows)

        if rows := [(now, self._prefix(each)) for each in hashes]:
            self._using(update, None)

    def read(self, keys: Sequence[Key]) -> dict[Key, bytes]:
        """Those that it has undamaged."""

        def read_all(database: sqlite3.Connection) -> dict[Key, bytes]:
            found = {}
            query = (
                f"SELECT id, checksum, CAST(data AS BLOB) FROM entries LEFT JOIN contents USING (id) WHERE {_IS_KEY}"
            )
            for key in keys:
                for number, checksum, data in database.execute(query, self._name(key)).fetchall():
                    if checksum == self._checksum(key, data or b""):
                        found[key] = data
                    else:
                        logger.warning("An entry of %s is damaged, and is dropped", self._file)
                        _delete(database, [number])
            return found

        return self._using(read_all, {})

    def write(self, entries: Sequence[tuple[Key, int, bytes]], now: float) -> None:
        """Each comes with its block's number. Room is made only from what was last used before `now`."""

        def write_all(database: sqlite3.Connection) -> None:
            is_known = f"SELECT 1 FROM entries WHERE {_IS_KEY}"
            new = [each for each in entries if not database.execute(is_known, self._name(each[0])).fetchall()]
            # SQLite splits an entry between a page that it shares and pages of its own, and needs some for its trees.
            needed = 8 + sum(1 + len(data) * 65 // 64 // _PAGE_BYTES for _, _, data in new)
            while _pragma(database, "page_count") - _pragma(database, "freelist_count") + needed > self._most_pages:
                if not self._evict(database, now):
                    return
            with database:
                for key, depth, data in new:
                    row = (*self._name(key), now, depth)
                    number = database.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?)", row).lastrowid
                    database.execute("INSERT INTO contents VALUES (?, ?, ?)", (number, self._checksum(key, data), data))

        self._using(write_all, None)

    def _evict(self, database: sqlite3.Connection, before: float) -> bool:
        """A few of the least recently used, from a prefix's end."""
        query = "SELECT id FROM entries WHERE used < ? ORDER BY used, depth DESC LIMIT 8"
        return _delete(database, [number for (number,) in database.execute(query, [float(before)])]) > 0

    def _prefix(self, block_hash: bytes) -> bytes:
        return hashlib.sha256(self._identity + block_hash).digest()

    def _name(self, key: Key) -> Name:
        return self._prefix(key.block_hash), key.kind, key.group, key.part

    def _checksum(self, key: Key, data: bytes) -> int:
        """It covers the key too, so that a damaged index cannot lead to another entry's data."""
        prefix, *numbers = self._name(key)
        return zlib.crc32(data, zlib.crc32(prefix + json.dumps(numbers).encode()))

    def _using(self, work: Callable[[sqlite3.Connection], T], otherwise: T) -> T:
        if time.monotonic() < self._locked_until:
            return otherwise
        try:
            with self._lock.acquire(poll_interval=0.005):
                try:
                    with closing(self._connect()) as database:
                        return work(database)
                except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
                    if getattr(error, "sqlite_errorcode", 0) & 0xFF in _OUTSIDE_CAUSES:
                        raise
                    logger.warning("%s is damaged (%s), and starts empty again", self._file, error)
                    for name in (f"{FILE}-journal", FILE):
                        self._file.with_name(name).unlink(missing_ok=True)
        except (OSError, sqlite3.Error) as error:
            if str(error) != self._problem:
                logger.warning("The disk tier cannot use %s (%s), so prompts may be computed again", self._file, error)
            self._problem = str(error)
            if isinstance(error, TimeoutError):  # Each prompt would wait for the lock in turn.
                self._locked_until = time.monotonic() + _SECONDS_BEFORE_RETRY
        return otherwise

    def _connect(self) -> sqlite3.Connection:
        os.close(os.open(self._file, os.O_CREAT | os.O_RDWR, 0o600))  # SQLite gives its journal the same mode.
        database = sqlite3.connect(self._file)
        try:
            # After a power cut the file may be damaged, which costs only its contents.
            database.executescript("PRAGMA synchronous = OFF; PRAGMA secure_delete = OFF")
            if _pragma(database, "user_version") != VERSION:
                database.executescript(_SCHEMA)
            database.execute(f"PRAGMA max_page_count = {self._most_pages}")
        except BaseException:
            database.close()
            raise
        return database


def _pragma(database: sqlite3.Connection, name: str) -> int:
    return int(database.execute(f"PRAGMA {name}").fetchone()[0])


def _delete(database: sqlite3.Connection, numbers: list[int]) -> int:
    with database:
        database.executemany("DELETE FROM contents WHERE id = ?", [(each,) for each in numbers])
        return database.executemany("DELETE FROM entries WHERE id = ?", [(each,) for each in numbers]).rowcount


def _private_folder(path: Path) -> Path:
    """Keys and values give their prompts away."""
    folder = path.absolute() / FOLDER
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or (hasattr(os, "geteuid") and status.st_uid != os.geteuid()):
            raise PermissionError(f"{folder} is a link, or another user's")
        folder.chmod(0o700)
    except OSError as error:
        raise ValueError(f"disk_cache_path cannot be used ({error}); name an existing folder of your own") from error
    return folder
