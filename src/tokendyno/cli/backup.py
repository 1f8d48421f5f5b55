from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tokendyno.cli.flags import StoreFlag


def backup(
    file: Annotated[Path, Argument(metavar="FILE", help="The copy to write. It is a store itself.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE if it exists.")] = False,
    store: StoreFlag = None,
) -> None:
    """Copy the store, also while it is in use."""
    from tokendyno.cli.console import say
    from tokendyno.store import Store
    from tokendyno.store.backup import back_up

    source, target = Store(store)._require_existing(), file.expanduser()
    back_up(source, target, overwrite=overwrite)
    say(f"Copied {source.path} to {target} ({target.stat().st_size / 1e6:,.1f} MB), and checked the copy.")
