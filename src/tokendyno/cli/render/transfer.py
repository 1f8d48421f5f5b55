"""The outcome of `push` and `pull`."""

from collections.abc import Iterator
from contextlib import contextmanager

from typer import Exit

from tokendyno.cli.console import say
from tokendyno.cli.flags import Format
from tokendyno.cli.render.formats import print_rows
from tokendyno.cli.render.sheets import Sheet
from tokendyno.cli.render.tally import COUNT_HEADERS, count_columns, counts_in_brief
from tokendyno.errors import TokendynoError
from tokendyno.records.row import Row
from tokendyno.sharing.transfer import Transfer


@contextmanager
def reported(done: str, url: str, form: Format) -> Iterator[Transfer]:
    transfer = Transfer(say)
    try:
        yield transfer
    except (TokendynoError, KeyboardInterrupt):
        if transfer.counts.total():
            say(f"Stopped after {counts_in_brief(transfer.counts)}. Those are kept, and a repeat brings the rest.")
        raise
    row = {"url": url, **{key: transfer.counts[key] for key in COUNT_HEADERS}, "skipped": transfer.skipped}
    print_rows([row], list(row), form, _sheets)
    is_empty = not transfer.counts.total() and not transfer.skipped
    say(f"{done} {url}: {'nothing, since no record matches' if is_empty else counts_in_brief(transfer.counts)}.")
    if transfer.skipped:
        raise Exit(2)


def _sheets(rows: list[Row]) -> list[Sheet]:
    columns = count_columns(rows, COUNT_HEADERS)
    return [Sheet("", "", [columns])] if columns else []
