"""Removing records and renaming machines."""

import sqlite3
from collections.abc import Iterable

from tokendyno.errors import TokendynoError, unknown_choice
from tokendyno.records import Removal, Renaming
from tokendyno.records.clock import moment_after
from tokendyno.records.identity import digest
from tokendyno.store import Store, tables
from tokendyno.store.adding import Tally, add_removal, add_renaming


def remove(store: Store, ids: Iterable[str], *, undo: bool = False) -> None:
    with store._writing() as db:
        moment = _next_moment(db, "removals")
        for record_id in ids:
            removal = Removal("t" + digest("removal", moment, record_id, undo), moment, record_id, undo)
            add_removal(db, removal, Tally())


def removed_last(store: Store, ids: Iterable[str]) -> list[str]:
    """Those of these removed records that went most recently, in one command."""
    with store._reading() as db:
        moments = {own.record_id: own.at_ms for own in sorted(tables.read_removals(db), key=lambda own: own.at_ms)}
    moments = {own: moments[own] for own in ids if own in moments}
    latest = max(moments.values(), default=None)
    return [own for own, at_ms in moments.items() if at_ms == latest]


def rename(store: Store, old: str, new: str) -> None:
    if not new.isprintable():
        raise TokendynoError(f"A machine's name holds only printable characters, unlike {new!r}.")
    if old == new:
        raise TokendynoError(f"The new name is the same as the old one, {old!r}.")
    with store._writing() as db:
        if any(alias.lower() == new.lower() and now != old for alias, now in tables.read_machine_names(db).items()):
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
