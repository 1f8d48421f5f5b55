"""Running a user's command once, with a store of its own."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tokendyno.errors import TokendynoError
from tokendyno.processes import end_command
from tokendyno.store import Store

DEFAULT_TIMEOUT_S = 3600
_OUTPUT_LINES = 15


class Run(NamedTuple):
    wall_s: float
    store: Store


@contextmanager
def run_command(command: str, role: str, timeout_s: float, folder: Path | None = None) -> Iterator[Run]:
    """Through the shell. A crash or a time-out is an error that carries the command's last output."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        store = Store(Path(scratch, "store.db"))
        timed_out = threading.Event()
        started = time.perf_counter()
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=folder,
            env=os.environ | {"TOKENDYNO_STORE": str(store.path)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

        def expire() -> None:
            timed_out.set()
            end_command(process)

        # A timer, because waiting with a time-out polls, which would round the wall time.
        timer = threading.Timer(min(timeout_s, threading.TIMEOUT_MAX), expire)
        timer.start()
        try:
            status = process.wait()
            wall_s = time.perf_counter() - started
        except BaseException:
            end_command(process)
            raise
        finally:
            timer.cancel()
            timer.join()
        if status or timed_out.is_set():
            how = f"timed out after {timeout_s:g} s" if timed_out.is_set() else f"crashed ({_ending(status)})"
            output.seek(max(0, output.seek(0, os.SEEK_END) - 4000))
            lines = output.read().decode(errors="replace").strip().splitlines()[-_OUTPUT_LINES:]
            raise TokendynoError(
                "\n  ".join([f"{role} {how}. " + ("Its last output:" if lines else "It printed nothing."), *lines])
            )
        yield Run(wall_s, store)


def _ending(status: int) -> str:
    return f"exit status {status}" if status > 0 else str(signal.strsignal(-status))
