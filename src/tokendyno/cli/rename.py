from typing import Annotated

from typer import Argument, Option

from tokendyno.cli.flags import StoreFlag
from tokendyno.errors import TokendynoError, unknown_choice


def rename(
    old: Annotated[str, Argument(metavar="MACHINE", help="The machine's name now.")],
    new: Annotated[str | None, Argument(metavar="NAME", help="Its new name. Another machine's joins the two.")] = None,
    undo: Annotated[bool, Option("--undo", help="Give MACHINE's results that old name back.")] = False,
    store: StoreFlag = None,
) -> None:
    """Rename a machine.

    The old name stays as an alias: results that arrive under it, and flags that give it, mean the new one.
    """
    from tokendyno.analysis.picking import Records
    from tokendyno.cli.console import say
    from tokendyno.store import Store, edits

    target = Store(store)._require_existing()
    new = new and new.strip()
    if undo == bool(new):
        raise TokendynoError("Give a machine and its new name, or --undo and an old name.")
    if not new:
        edits.undo_renaming(target, old)
        say(f"The results that were stored as {old} have that name again.")
        return
    stored = Records.load(target)
    machines = sorted({*stored.results["machine"].unique(), *stored.profiles["machine"].drop_nulls()})
    if target._machine_names().get(old) == new:
        say(f"{old} is already named {new}.")
        return
    if old not in machines:
        raise unknown_choice("machine", old, machines) if machines else TokendynoError("The store has no machine yet.")
    if old == new:
        raise TokendynoError(f"The new name is the same as the old one, {old!r}.")
    edits.rename(target, old, new)
    say(f"{old} is now {new}." + f" Its results join those that {new} had." * (new in machines))
