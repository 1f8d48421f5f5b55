"""Formats and backends that other packages add through entry points."""

import warnings
from collections.abc import Collection
from functools import cache
from typing import Any


def outside(group: str, taken: Collection[str]) -> dict[str, Any]:
    """By name. None can take the place of one of ours, since a name is stored with its records."""
    return {name: loaded for name, loaded in _loaded(group).items() if name not in taken}


@cache
def _loaded(group: str) -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import, and most commands never get here

    loaded = {}
    for point in sorted(entry_points(group=f"tokendyno.{group}"), key=lambda point: point.name):
        try:
            loaded[point.name] = point.load()
        except Exception as error:  # another package's fault must not stop what works without it
            warnings.warn(f"The plug-in {point.name} ({point.value}) is left out: {error!r}", stacklevel=1)
    return loaded
