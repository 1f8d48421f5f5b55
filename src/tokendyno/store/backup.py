"""An exact copy of a store, made while others go on using it."""

import os
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from tokendyno.errors import TokendynoError
from tokendyno.store import Store
from tokendyno.store.connection import LOCK_TIMEOUT_S, UnwritableError, connect_untouched, explained
from tokendyno.store.migrations import pending_migrations


def back_up(store: Store, target: Path, *, overwrite: bool = False) -> None:
    """The target appears whole, checked and synced, or not at all. It keeps the store's format, however old."""
    _require_free(target, store, overwrite)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".tokendyno-", dir=target.parent) as folder:
            draft = Path(folder, "backup.db")
            _copy(store.path, draft, target)
            draft.chmod(store.path.stat().st_mode & 0o666 | 0o600)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise TokendynoError(f"Cannot write the backup {target}: {error.strerror}.") from error


def _require_free(target: Path, store: Store, overwrite: bool) -> None:
    if target.is_dir():
        raise TokendynoError(f"{target} is a folder. Name the backup's file, such as {target / 'backup.db'}.")
    if str(target.resolve()) in [f"{store.path.resolve()}{ending}" for ending in ("", "-wal", "-shm")]:
        raise TokendynoError(f"{target} is the store itself. Name another file.")
    if target.exists() and not overwrite:
        raise TokendynoError(f"{target} exists. Name another file, or give --overwrite.")
    if Path(f"{target}-wal").exists():  # SQLite would apply that log to the new file, and so damage it
        raise TokendynoError(f"{target}-wal exists, so a store of that name is in use or was. Name another file.")


def _copy(source: Path, draft: Path, target: Path) -> None:
    with ExitStack() as stack:
        db = _snapshot(source, stack)
        try:
            with closing(sqlite3.connect(draft)) as copy:
                db.backup(copy)
                (verdict,) = copy.execute("PRAGMA integrity_check(1)").fetchone()
        except sqlite3.OperationalError as error:
            raise TokendynoError(f"Cannot write the backup {target}: {error}. Is its disk full?") from error
        if verdict != "ok":
            raise TokendynoError(f"{source} is damaged, so no backup was made: {verdict}. Restore an earlier one.")


def _snapshot(path: Path, stack: ExitStack) -> sqlite3.Connection:
    if os.access(path, os.W_OK):
        try:
            with explained(path):
                db = stack.enter_context(closing(sqlite3.connect(path, LOCK_TIMEOUT_S)))
                pending_migrations(db, path)  # which refuses what is no store
            stack.enter_context(explained(path))
            return db
        except UnwritableError:  # as on a full disk, when a backup to another is most wanted
            stack.close()
    db = stack.enter_context(connect_untouched(path))
    pending_migrations(db, path)
    return db
