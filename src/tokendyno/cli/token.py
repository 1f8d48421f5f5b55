from typing import Annotated

from typer import Argument, Option, Typer

from tokendyno.cli.flags import Format, FormatFlag, StoreFlag

token = Typer(help="Manage the tokens that a server accepts.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[str, Argument(metavar="NAME", help="Who or what uses it, such as ci.")]


@token.command()
def create(
    name: Name,
    read_only: Annotated[bool, Option("--read-only", help="It may read a private server, and not push.")] = False,
    store: StoreFlag = None,
    form: FormatFlag = Format.table,
) -> None:
    """Make a token, and print it once."""
    from tokendyno.cli.console import say
    from tokendyno.cli.render.formats import print_fact
    from tokendyno.store import Store
    from tokendyno.store.tokens import create_token

    target = Store(store)
    made = create_token(target, name, "read" if read_only else "write")
    print_fact({"name": name.strip(), "token": made}, form, made)
    say(f"Copy it now: {target.path} keeps only its hash. `push` and `pull` take it from $TOKENDYNO_TOKEN.")


@token.command("list")
def list_(store: StoreFlag = None, form: FormatFlag = Format.table) -> None:
    """List the tokens by name."""
    from tokendyno.cli.render.formats import print_rows
    from tokendyno.cli.render.sheets import Sheet, text_columns
    from tokendyno.store import Store
    from tokendyno.store.tokens import TOKEN_COLUMNS, token_rows

    rows = token_rows(Store(store)._require_existing())
    hint = "There is no token, so nobody can push. `tokendyno token create NAME` makes one."
    print_rows(rows, [*TOKEN_COLUMNS], form, lambda rows: [Sheet("", "", [text_columns(rows, *TOKEN_COLUMNS)])], hint)


@token.command()
def revoke(name: Name, store: StoreFlag = None, form: FormatFlag = Format.table) -> None:
    """Refuse a token from now on, also on a running server."""
    from tokendyno.cli.console import say
    from tokendyno.cli.render.formats import print_fact
    from tokendyno.store import Store
    from tokendyno.store.tokens import revoke_token

    revoke_token(Store(store)._require_existing(), name)
    say(f"Revoked {name}.")
    print_fact({"name": name}, form)
