"""Schemathesis on the OpenAPI description, in all its phases, with a token that may write. Exits 1 on any 5xx."""

import subprocess
import sys
import tempfile
from pathlib import Path

from made_up import filled_store
from team import Server

# Random names get no further than "unknown machine", so a second pass gives these two routes stored ones.
STORED_NAMES = """
[[operations]]
include-path = "/api/speedup"
parameters = { by = "attention" }

[[operations]]
include-path = "/api/compare"
parameters = { by = "machine", side = ["1xA10", "1xH100"] }
"""

with tempfile.TemporaryDirectory() as scratch, Server(filled_store(Path(scratch, "team.db"), 1000).path) as server:
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {server.token}", "--checks", "not_a_server_error"]
    command += ["--max-examples", "300", "--seed", "1", "--suppress-health-check", "all", "--continue-on-failure"]
    everything = subprocess.run(command, cwd=scratch, timeout=1800)
    Path(scratch, "schemathesis.toml").write_text(STORED_NAMES)
    named = subprocess.run([*command, "--include-path-regex", "speedup|compare"], cwd=scratch, timeout=1800)
    server.visit()  # with whatever it has stored
sys.exit(everything.returncode or named.returncode)
