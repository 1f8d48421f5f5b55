"""Making an outside profile ready for the store."""

from pathlib import Path

from tokendyno.git import git_state
from tokendyno.profiles.packing import pack
from tokendyno.records import Provenance, SavedProfile
from tokendyno.records.clock import now
from tokendyno.records.names import model_name
from tokendyno.records.profile import Profile


def described(
    profile: Profile, file: str, *, label: str | None, machine: str | None, model: str | None, commit: str | None
) -> SavedProfile:
    commit, branch = git_state(commit)
    provenance = Provenance(profile.format, now(), commit=commit, branch=branch)
    label = label or Path(file).resolve().name
    return pack(profile, provenance, label=label, machine=machine, model=model_name(model) if model else None)
