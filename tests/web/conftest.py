"""One browser, and one store of made-up results that is both served and exported."""

import os
import shutil

import pytest
from helpers import cli, make_result, make_score, serve

from tokendyno import Store
from tokendyno.records import Note

SCRIPT = "</script><img src=x onerror=alert(1)>"
LINK = '<a href="#x">%{x}</a>'
FORMULA = "=1+1"


def _records():
    def result(model, pace, **given):
        figures = {"ttft_s": 0.1 * pace, "itl_s": 0.02 * pace, "e2e_s": 0.4 * pace, "decode_tokens_per_s": 50 / pace}
        trials = {key: [value * 0.99, value, value * 1.01] for key, value in figures.items()}
        return make_result(model=model, memory_used_mb=[2000] * 3, **{"architecture": "llama"} | trials | given)

    return [
        result("org/small", 1, command="tokendyno run '/home/some one/models/small' --weights /srv/private/w.bin"),
        result("org/small", 2, attention="eager"),
        result("org/small", 1.001, cache="static"),
        result("org/large", 8, notes=(Note("doubt", SCRIPT),)),
        result("org/large", 4, quantization="int8"),
        result(SCRIPT, 16, architecture=LINK),
        result(SCRIPT, 20, architecture=LINK, attention="eager"),
        result(FORMULA, 32),
        result("org/small", 3, machine=LINK),
        result("org/small", 1.5, machine=LINK, cache="static"),
        result("org/small", 5, prompt_tokens=512),
        make_result(model="org/huge", status="failed", reason="Out of memory in /home/someone/lib/x.py"),
        make_score("org/small", 9.5),
        make_score("org/large", 70),
    ]


@pytest.fixture(scope="session")
def hostile():
    return {"script": SCRIPT, "link": LINK, "formula": FORMULA}


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("web") / "store.db")
    store.add(_records())
    return store


@pytest.fixture(scope="session")
def served(filled):
    with serve(filled) as address:
        yield address


@pytest.fixture(scope="session")
def exported(filled):
    return cli("export", filled.path.parent / "page", "--store", filled.path).stdout.strip()


# Not for the whole session: Playwright keeps an event loop running, which other tests must not find.
@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("Chromium is not on PATH, and $CHROMIUM is not set.")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens an address. Afterwards, no error, dialog or outside request may have occurred."""
    problems = []
    context = browser.new_context()
    context.set_default_timeout(20_000)

    def open_page(address, state=""):
        page, home = context.new_page(), (address.rpartition("/")[0], "blob:", "data:")
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append("a dialog"), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(home) or problems.append(request.url))
        page.goto(f"{address}#{state}")
        page.wait_for_selector("main[aria-busy=false]")
        return page

    yield open_page
    context.close()
    assert problems == []
