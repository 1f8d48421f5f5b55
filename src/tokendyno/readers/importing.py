"""Reading files into a store, each in a transaction of its own."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from tokendyno.readers.finishing import Overrides
from tokendyno.readers.reading import FileOutcome, read_each
from tokendyno.store import Store
from tokendyno.store.adding import InvalidRecordError, Tally


class ImportedFile(NamedTuple):
    outcome: FileOutcome  # without its records
    tally: Tally


def import_each(paths: Iterable[str], overrides: Overrides, store: Store, *, dry_run: bool) -> Iterator[ImportedFile]:
    seen: set[str] = set()  # the files of one run folder all give its one result
    amend = overrides.described if overrides.describes_results else None
    if names := store._machine_names():
        overrides = overrides._replace(choose_id=partial(_stored_id, names, store._result_ids()))
    for outcome in read_each(paths, overrides):
        # A dump and a later one may hold different trials of one result.
        records = [record for record in outcome.records if record.id not in seen or outcome.format == "tokendyno-dump"]
        tally = Tally()
        try:
            if records:
                tally = store._write(records, amend, dry_run=dry_run)
            seen.update(record.id for record in records)
        except InvalidRecordError as error:
            outcome = outcome._replace(error=str(error))
        yield ImportedFile(outcome._replace(records=[]), tally)


def _stored_id(names: dict[str, str], stored: set[str], machine: str, id_on: Callable[[str], str]) -> str:
    """An id holds the machine's name, so a file imported again after a renaming would otherwise count twice."""
    current = names.get(machine, machine)
    ids = [id_on(name) for name in (machine, current, *(old for old, new in names.items() if new == current))]
    return next((own for own in ids if own in stored), ids[0])
