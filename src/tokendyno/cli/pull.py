from typing import Any

from tokendyno.cli.flags import Format, FormatFlag, ServerArgument, StoreFlag, TokenFlag, filter_flags


@filter_flags
def pull(
    url: ServerArgument,
    *,
    fields: dict[str, Any],
    token: TokenFlag = None,
    store: StoreFlag = None,
    form: FormatFlag = Format.table,
) -> None:
    """Fetch results, scores and profiles from a team's server.

    Only what the store lacks is fetched, with the server's removals and renamings, so it is safe to repeat.
    Only a private server needs a token.
    """
    from tokendyno.cli.console import say
    from tokendyno.cli.render.transfer import reported
    from tokendyno.sharing.link import Link
    from tokendyno.store import Store

    link = Link(url, token, say)
    with reported("Pulled from", link.url, form) as transfer:
        transfer.pull(Store(store), link, fields)
