import pytest
from helpers import serve

from tokendyno import Store
from tokendyno.store.tokens import create_token


@pytest.fixture
def team(monkeypatch):
    """A server's store, with its token in the environment."""
    store = Store("team.db")
    monkeypatch.setenv("TOKENDYNO_TOKEN", create_token(store, "ci", "write"))
    return store


@pytest.fixture
def url(team):
    with serve(team) as address:
        yield address
