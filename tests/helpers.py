"""Made-up results, and the command line as a user calls it."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

from tokendyno.records import Provenance, Result, Score, Setup, Trial, Workload

COMMAND = [sys.executable, "-m", "tokendyno"]
SETUP = {
    "backend": "pytorch",
    "device": "cpu",
    "dtype": "float32",
    "attention": "sdpa",
    "quantization": "none",
    "kernel": "none",
    "compile": "none",
    "cache": "dynamic",
}
WORKLOAD = {"kind": "generate", "batch_size": 1, "prompt_tokens": 64, "new_tokens": 16}


def make_result(trials=None, **given):
    """Any row key may be given. A metric takes one value, or a list with a value for each trial."""

    def take(record):
        return {key: given.pop(key) for key in record.__struct_fields__ if key in given}

    setup, workload = Setup(**SETUP | take(Setup)), Workload(**WORKLOAD | take(Workload))
    provenance = Provenance(**{"source": "test"} | take(Provenance))
    header = {"id": "r" + uuid.uuid4().hex[:16], "machine": "box", "model": "org/model"} | take(Result)
    outcome = take(Trial)
    if trials is None:
        series = {key: value if isinstance(value, list) else [value] for key, value in given.items()}
        trials = [
            Trial(str(n), samples={key: [values[n]] for key, values in series.items() if n < len(values)}, **outcome)
            for n in range(max(map(len, series.values()), default=1))
        ]
    return Result(**header, setup=setup, workload=workload, provenance=provenance, trials=tuple(trials))


def cli(*arguments, expect=0, stdin=None, **environment):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        input=stdin,
        timeout=300,
        env=os.environ | environment,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == expect, done.stderr
    return done


def cli_json(*arguments, **options):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(cli(*arguments, "--format", "json", **options).stdout, parse_constant=refuse)


@contextmanager
def serve(store, *flags, prefix=()):
    """A real server on loopback. Yields its address."""
    command = [*prefix, *COMMAND, "serve", "--port", "0", "--store", store.path, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def make_profile(**names):
    from tokendyno import read_profile
    from tokendyno.profiles.packing import pack

    return pack(read_profile(Path(__file__).parent / "profiles/fixtures/kineto/cpu.json"), Provenance("ops"), **names)


def note_codes(row):
    return [note["code"] for note in row["notes"]]


def make_score(model, score, benchmark="quiz", metric="acc", **given):
    return Score("s" + uuid.uuid4().hex[:16], model, benchmark, metric, score, Provenance("test"), **given)


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()
