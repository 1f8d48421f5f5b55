"""What `import`, `push` and `pull` say of the records that they brought."""

from collections.abc import Mapping, Sequence

from tokendyno.cli.render.sheets import Column
from tokendyno.records.row import Row

COUNT_HEADERS = {
    "new_results": "New results",
    "new_scores": "New scores",
    "new_profiles": "New profiles",
    "updated": "Updated",
    "already_stored": "Already stored",
    "still_removed": "Still removed",
    "removals": "Removals",
    "renamings": "Renamings",
}


def count_columns(rows: Sequence[Row], headers: Mapping[str, str]) -> list[Column]:
    return [
        Column(header, [f"{row[key]:,}" for row in rows], numeric=True)
        for key, header in headers.items()
        if any(row[key] for row in rows)
    ]


def counts_in_brief(counts: Mapping[str, int]) -> str:
    new = sum(counts[key] for key in ("new_results", "new_scores", "new_profiles"))
    parts = [
        f"{new:,} new",
        f"{counts['updated']:,} updated" * bool(counts["updated"]),
        f"{counts['already_stored']:,} already stored",
        f"{counts['still_removed']:,} removed earlier and still hidden" * bool(counts["still_removed"]),
        *(
            f"{counts[key]:,} {key[: -1 if counts[key] == 1 else None]}"
            for key in ("removals", "renamings")
            if counts[key]
        ),
    ]
    return ", ".join(filter(None, parts))
