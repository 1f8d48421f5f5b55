"""How `check` and `ab` end: the report on stdout and in files, and the exit status."""

import os
from pathlib import Path
from typing import NoReturn

from typer import Exit

from tokendyno.cli.console import say
from tokendyno.cli.flags import Format
from tokendyno.cli.render.formats import print_object
from tokendyno.cli.render.sheets import Column, Sheet, as_markdown, footnote_marks
from tokendyno.gate.junit import junit_xml
from tokendyno.gate.report import WORST_FIRST, Finding, Policy, Report
from tokendyno.gate.wording import advice, change_words, reference_words, value_words
from tokendyno.records.wording import counts_in_words

_ROWS_IN_A_SUMMARY = 40  # GitHub drops a summary above 1 MB, and nobody reads a long one


def conclude(
    report: Report, policy: Policy, form: Format, summary: Path | None, junit: Path | None, *, margins: bool = False
) -> NoReturn:
    status = policy.exit_status(report)
    markdown = as_markdown(_sheet(report, margins, _ROWS_IN_A_SUMMARY, with_problems=True)) + "\n\n"
    step_summary = os.environ.get("GITHUB_STEP_SUMMARY")
    files = [(summary, markdown, "w"), (junit, junit_xml(report, policy), "w"), (step_summary, markdown, "a")]
    for path, text, mode in files:
        try:
            if path:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                with Path(path).open(mode, encoding="utf-8") as file:
                    file.write(text)
        except OSError as error:
            say(f"Error: {path} cannot be written: {error.strerror}.")
            status = status or 2
    shown = [_sheet(report, margins, with_problems=form == Format.markdown)]
    shown *= bool(report.metrics or form == Format.markdown)
    print_object(report.as_object(), "metrics", form, lambda: shown, list(Finding.__struct_fields__))
    for problem in report.problems:
        say(f"Error: {problem}")
    raise Exit(status)


def _sheet(report: Report, margins: bool, limit: int | None = None, *, with_problems: bool) -> Sheet:
    findings = sorted(report.metrics, key=lambda finding: WORST_FIRST.index(finding.outcome))[:limit]
    names = [finding.name for finding in findings]
    is_one = len(set(names)) == 1
    texts = [[" ".join(advice(own))] * bool(advice(own)) + [note.message for note in own.notes] for own in findings]
    marks, footnotes = footnote_marks(texts)
    columns = [
        *[Column("Name", names)] * (not is_one),
        Column("Metric", [finding.metric for finding in findings]),
        Column("Outcome", [finding.outcome for finding in findings]),
        Column("Against", [reference_words(finding) for finding in findings], numeric=True, optional=True),
        Column("Measured", [value_words(finding.metric, finding.candidate) for finding in findings], numeric=True),
        Column("Change", [change_words(finding) for finding in findings]),
    ]
    if margins:
        suggested = [f"{own.suggested_margin:g}" if own.suggested_margin else "needs 2 runs" for own in findings]
        columns.append(Column("Suggested margin", suggested, numeric=True))
    columns += [Column("Notes", marks)] * any(marks)
    footnotes += [
        ("", f"{change.name}: {change.baseline or 'absent'} → {change.candidate or 'absent'}")
        for change in report.environment
    ]
    footnotes += [("", note.message) for note in report.notes[:limit]]
    footnotes += [("", f"{len(report.metrics) - len(findings)} more rows are left out.")] * (
        len(findings) < len(report.metrics)
    )
    footnotes += [("Error:", problem) for problem in report.problems[:limit]] * with_problems
    outcome = "not checked in full" if report.problems and report.outcome != "regressed" else report.outcome
    caption = [names[0]] * is_one if names else []
    caption += [counts_in_words(pair=report.pairs)] if report.pairs else []
    if any(own.low and own.min is None and own.max is None for own in findings):
        caption.append("medians, and the change in the geometric mean")
    title = f"{report.title}: {outcome}" if findings or not report.problems else report.title
    return Sheet(title, " · ".join(caption), [columns], footnotes)
