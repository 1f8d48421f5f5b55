from typing import Annotated

from typer import Argument, Option

from tokendyno.cli.flags import Format, FormatFlag, StoreFlag
from tokendyno.errors import TokendynoError, unknown_choice


def rename(
    old: Annotated[str, Argument(metavar="MACHINE", help="The machine's name now.")],
    new: Annotated[str | None, Argument(metavar="NAME", help="Its new name. Another machine's joins the two.")] = None,
    undo: Annotated[bool, Option("--undo", help="Give MACHINE's results that old name back.")] = False,
    store: StoreFlag = None,
    form: FormatFlag = Format.table,
) -> None:
    """Rename a machine.

    The old name stays as an alias: results that arrive under it, and flags that give it, mean the new one.
    """
    from tokendyno.cli.console import say
    from tokendyno.cli.render.formats import print_fact
    from tokendyno.store import Store, edits

    target, new = Store(store)._require_existing(), new and new.strip()
    if undo == bool(new):
        raise TokendynoError("Give a machine and its new name, or --undo and an old name.")
    if not new:
        edits.undo_renaming(target, old)
        say(f"The results that were stored as {old} have that name again.")
    elif target._machine_names().get(old) == new:
        say(f"{old} is already named {new}.")
    else:
        from tokendyno.analysis.picking import Records

        if old not in (machines := Records.load(target).machines):
            raise unknown_choice("machine", old, machines) if machines else TokendynoError("No machine is stored yet.")
        edits.rename(target, old, new)
        say(f"{old} is now {new}." + f" Its results join those that {new} had." * (new in machines))
    print_fact({"stored_as": old, "machine": new or old}, form)
