"""This commit's stored results and profiles against another's."""

from collections.abc import Mapping
from functools import partial

import polars as pl

from tokendyno.analysis.filters import select, with_current_names
from tokendyno.analysis.picking import outside_profiles
from tokendyno.analysis.table import load_table
from tokendyno.errors import TokendynoError
from tokendyno.gate.judging import judge_pairs, name_causes, parse_metrics
from tokendyno.gate.report import Report
from tokendyno.gate.subjects import Subject, profile_subjects, result_subjects
from tokendyno.git import git, git_state, same_commit
from tokendyno.records import Note
from tokendyno.records.wording import short_commit
from tokendyno.stats.verdict import judge
from tokendyno.store import Store


def check_against(
    reference: str,
    store: Store,
    *,
    commit: str | None = None,
    filters: Mapping[str, object] | None = None,
    metrics: object = None,
    tolerance: float = 0.02,
    allow_unmatched: bool = False,
) -> Report:
    wanted, filters = parse_metrics(metrics), with_current_names(filters or {}, store._machine_names())
    everything, saved = load_table(store), store._profiles()
    table, matching = select(everything, filters), set(outside_profiles(saved, filters)["id"])
    stored = set(filter(None, [*everything["commit"].unique(), *(own.provenance.commit for own in saved)]))
    if not (current := commit or git_state(None)[0]):
        raise TokendynoError("This is no git checkout, so say which commit is the candidate, with --commit.")
    new_commit = _stored_commit(current, stored, "the candidate")
    old_commit = _stored_commit(_baseline_commit(reference, new_commit, stored), stored, f"the baseline {reference}")
    if old_commit == new_commit:
        raise TokendynoError(f"{reference} leads to the candidate's own commit. Give an earlier one, such as HEAD~1.")

    def subjects(at: str) -> dict[str, Subject]:
        found = result_subjects(table.filter(pl.col("commit") == at), store)
        found += profile_subjects([own for own in saved if own.id in matching and own.provenance.commit == at], store)
        return {subject.key: subject for subject in found}

    old, new = subjects(old_commit), subjects(new_commit)
    report = Report(title=f"{short_commit(new_commit)} against {short_commit(old_commit)}")
    # A shared store also holds other machines' baselines, which this job is not expected to repeat.
    machines = {subject.machine for subject in new.values()}
    unmatched = [f"{_described(new[key])} has no baseline." for key in new if key not in old]
    unmatched += [
        f"{_described(own)} was not measured for the candidate."
        for key, own in old.items()
        if key not in new and own.machine in machines
    ]
    if allow_unmatched:
        report.notes += [Note("unmatched", message) for message in unmatched]
    else:
        report.problems += [f"{message} Measure it, filter it out, or give --allow-unmatched." for message in unmatched]
    pairs = [(old[key], subject) for key, subject in new.items() if key in old]
    name_causes(report.metrics, judge_pairs(report, pairs, wanted, partial(judge, tolerance=tolerance)))
    if not report.metrics and not report.problems:
        report.problems.append("The two commits have no result or profile in common that matches the filters.")
    return report


def _baseline_commit(reference: str, candidate: str, stored: set[str]) -> str:
    """A branch means the commit at which the candidate left it, since the branch's later changes are not its doing."""
    resolved = git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{reference}^{{commit}}")
    if resolved is None:
        return reference
    if not (git("rev-parse", "--symbolic-full-name", reference) or "").startswith(("refs/heads/", "refs/remotes/")):
        return reference if reference in stored else resolved
    if base := git("merge-base", "--end-of-options", resolved, candidate.removesuffix("-dirty")):
        return base
    raise TokendynoError(
        f"git finds no merge base of {reference} and {short_commit(candidate)}. Fetch the whole history."
    )


def _stored_commit(commit: str, stored: set[str], role: str) -> str:
    if commit in stored:
        return commit
    found = [other for other in stored if same_commit(other, commit)]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(sorted(map(short_commit, found or stored))[:10]) or "none"
    problem = "matches several stored commits" if found else "has nothing stored. Measure it first. Stored commits"
    raise TokendynoError(f"Commit {short_commit(commit)}, {role}, {problem}: {listed}.")


def _described(subject: Subject) -> str:
    return f"{subject.name} on {subject.machine}" if subject.machine else subject.name
