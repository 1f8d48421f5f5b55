"""Getting the figure that a target is about."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from tokendyno.analysis.filters import select, why_empty, with_current_names
from tokendyno.analysis.snapshot import SAME_SETUP
from tokendyno.analysis.table import load_table
from tokendyno.errors import TokendynoError, unknown_choice
from tokendyno.gate.commands import run_command
from tokendyno.gate.subjects import WALL_TIME, incompleteness, result_subjects, stored_failure
from tokendyno.gate.target_file import Target
from tokendyno.git import same_commit
from tokendyno.profiles.loading import is_id, load
from tokendyno.profiles.reading import profile_files
from tokendyno.profiles.summary import summarise
from tokendyno.records import Note
from tokendyno.records.metrics import METRICS
from tokendyno.records.profile import Profile
from tokendyno.store import Store


@dataclass
class Measured:
    """A value for each independent trial. `name` tells it from the target's other matches."""

    name: str
    values: list[float]
    notes: list[Note] = field(default_factory=list)
    profile: Profile | None = None


def measure_target(target: Target, folder: Path, store: Store, head: str | None) -> list[Measured]:
    """Paths and commands are relative to `folder`. `head` is the commit that is being checked, if known."""
    if not target.profile and target.metric not in (valid := [*METRICS, *[WALL_TIME] * bool(target.command)]):
        raise unknown_choice("metric", target.metric, valid)
    if not target.command:
        return list(_from_profile(target, folder, store) if target.profile else _from_results(target, store, head))
    merged: dict[str, Measured] = {}
    for _ in range(target.runs):
        before = _file_states(target, folder)
        with run_command(target.command, "Its command", target.timeout, folder) as run:
            if target.profile and set(before) & set(_file_states(target, folder)):
                raise TokendynoError(f"Its command did not write {target.profile} anew, so all or part of it is stale.")
            if target.profile:
                found = _from_profile(target, folder, run.store)
            elif target.metric == WALL_TIME:
                if failure := stored_failure(result_subjects(load_table(run.store), run.store)):
                    raise TokendynoError(failure)
                found = iter([Measured("", [run.wall_s])])
            else:
                found = _from_results(target, run.store, None)
            for measured in found:
                earlier = merged.get(measured.name)
                measured.values[:0] = earlier.values if earlier else []
                merged[measured.name] = measured
    return list(merged.values())


def load_beside(names: str | list[str], target: Target, folder: Path, store: Store) -> Profile:
    given = [names] if isinstance(names, str) else names
    return load([name if is_id(name) else str(folder / name) for name in given], target.query.request, store)


def _from_profile(target: Target, folder: Path, store: Store) -> Iterator[Measured]:
    profile = load_beside(target.profile or [], target, folder, store)
    summary = summarise(profile, target.query)
    figures = [key for key, value in summary.items() if not isinstance(value, str | list)]
    if target.metric not in figures:
        raise unknown_choice("metric", target.metric, figures)
    if summary[target.metric] is None:
        raise TokendynoError(f"The profile gives no {target.metric}.")
    if not target.allow_untimed and target.metric != "untimed_calls" and (lost := incompleteness(summary)):
        raise TokendynoError(f"{lost} To check the rest anyway, set allow_untimed = true.")
    yield Measured("", [summary[target.metric]], [Note(**note) for note in summary["notes"]], profile)


def _from_results(target: Target, store: Store, head: str | None) -> Iterator[Measured]:
    everything = load_table(store)
    table = select(everything, with_current_names(target.select or {}, store._machine_names()))
    if table.is_empty():
        source = "Its command stored no result." if target.command else f"The store {store.path} holds no result."
        raise TokendynoError(why_empty(everything, target.select or {}) if len(everything) else source)
    head = None if "commit" in (target.select or {}) else head
    if head:  # where a setup was measured at this commit, a later run of another branch must not stand in for it
        here = pl.col("commit").is_in(
            [commit for commit in table["commit"].unique() if commit and same_commit(commit, head)]
        )
        table = table.filter(here | ~here.any().over(SAME_SETUP))
    for subject in result_subjects(table, store):
        if subject.failure or not subject.values.get(target.metric):
            raise TokendynoError(f"{subject.name}: {subject.failure or f'it measured no {target.metric}.'}")
        if head and subject.commit and not same_commit(subject.commit, head):
            subject.notes.append(
                Note("other_commit", f"This result is of commit {subject.commit[:10]}, not of this one.")
            )
        yield Measured(f"{subject.name} on {subject.machine}", subject.values[target.metric], subject.notes)


def _file_states(target: Target, folder: Path) -> list[tuple[Path, int]]:
    names = [target.profile] if isinstance(target.profile, str) else target.profile or []
    try:
        return [(file, file.stat().st_mtime_ns) for name in names for file in profile_files(folder / name)]
    except (OSError, TokendynoError):
        return []
