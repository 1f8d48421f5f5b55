"""Removing records and renaming machines."""

import sqlite3
from collections.abc import Iterable

from tokendyno.errors import TokendynoError, unknown_choice
from tokendyno.records import Removal, Renaming
from tokendyno.records.edits import moment_after
from tokendyno.records.identity import digest
from tokendyno.store import Store, tables
from tokendyno.store.adding import Tally, add_removal, add_renaming


def remove(store: Store, ids: Iterable[str], *, undo: bool = False) -> None:
    with store._writing() as db:
        moment = _next_moment(db, "removals")
        for record_id in ids:
            removal = Removal("t" + digest("removal", moment, record_id, undo), moment, record_id, undo)
            add_removal(db, removal, Tally())


def rename(store: Store, old: str, new: str) -> None:
    if old == new:
        raise TokendynoError(f"The new name is the same as the old one, {old!r}.")
    with store._writing() as db:
        if tables.read_machine_names(db).get(new, old) != old:
            raise TokendynoError(
                f"{new!r} is an old name of another machine, whose results still carry it. "
                "Choose another name, or first free this one with `tokendyno rename --undo`."
            )
        _add_renaming(db, old, new)


def undo_renaming(store: Store, old: str) -> None:
    with store._writing() as db:
        if old not in (names := tables.read_machine_names(db)):
            raise unknown_choice("old name", old, names) if names else TokendynoError("No machine has been renamed.")
        _add_renaming(db, old, None)


def _add_renaming(db: sqlite3.Connection, old: str, new: str | None) -> None:
    moment = _next_moment(db, "renamings")
    add_renaming(db, Renaming("n" + digest("renaming", moment, old, new), moment, old, new), Tally())


def _next_moment(db: sqlite3.Connection, table: str) -> int:
    return moment_after(db.execute(f"SELECT max(at_ms) FROM {table}").fetchone()[0])
