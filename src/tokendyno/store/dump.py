"""The dump: a whole store as versioned JSON Lines. Later releases read every earlier version."""

from collections.abc import Iterator

import msgspec

from tokendyno.store import Store, tables
from tokendyno.version import __version__

# Also the version of what `push` and `pull` send. Raise it when a record gains a field: older releases drop those.
DUMP_VERSION = 2

_encode = msgspec.json.Encoder().encode


def dump_lines(store: Store) -> Iterator[bytes]:
    """A header, whose counts let a reader notice a missing end, and then a record a line.

    Of a removed record, only the tombstone goes in.
    """
    with store._reading() as db:
        db.execute("BEGIN")  # one snapshot, while others go on writing
        counts = {
            table: db.execute(f"SELECT count(*) FROM {table} WHERE {stands}").fetchone()[0]
            for table, stands in tables.STANDING.items()
        }
        yield _encode({"tokendyno_dump": DUMP_VERSION, "release": __version__, **counts}) + b"\n"
        for table in tables.STANDING:
            for record in tables.read_standing(db, table):
                yield _encode({table.removesuffix("s"): record}) + b"\n"
