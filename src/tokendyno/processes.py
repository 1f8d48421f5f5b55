"""Ending a user's command, with all that it started."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil

_GRACE_S = 5  # for it to stop its own children and close its files before all are killed


def end_command(process: subprocess.Popen[bytes]) -> None:
    """For one started with `start_new_session`. A child in a session of its own hears no signal to the group."""
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True) if process.returncode is None else []
    _signal_group(process, "SIGTERM")
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
    finally:
        _signal_group(process, "SIGKILL")
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        process.wait()


def _signal_group(process: subprocess.Popen[bytes], name: str) -> None:
    if os.name != "posix":
        process.kill()
        return
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.Signals[name])
