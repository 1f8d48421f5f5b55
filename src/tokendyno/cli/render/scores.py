"""Score rows as a sheet."""

from tokendyno.cli.render.results import note_marks
from tokendyno.cli.render.sheets import Column, Sheet, text_columns
from tokendyno.records.row import Row


def score_sheets(rows: list[Row]) -> list[Sheet]:
    marks, footnotes = note_marks(rows)
    columns = text_columns(rows, "model", "benchmark", "metric", "filter")
    columns.append(Column("Score", [f"{row['score']:,.2f}" for row in rows], numeric=True))
    columns += text_columns(rows, "shots", "precision", optional_from=0)
    columns += [Column("Notes", marks)] * any(marks)
    columns.append(Column("Id", [row["id"][:9] for row in rows], optional=True))
    return [Sheet("", "", [columns], footnotes)]
