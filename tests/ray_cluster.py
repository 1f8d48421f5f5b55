"""A real Ray cluster in namespaces of its own: only loopback is in reach, and no process outlives them."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
HOST = "127.0.0.2"  # the head's; Ray would swap 127.0.0.1 for the address that faces outward
ADDRESS = f"{HOST}:6379"
# `ray start`. To join a node it must believe in clusters, and would then seek its address by the route to a public one.
RAY_START = f"""
import ray._private.ray_constants, ray._private.services, ray.scripts.scripts
ray._private.ray_constants.ENABLE_RAY_CLUSTER = True
ray._private.services.node_ip_address_from_perspective = lambda address=None: "{HOST}"
ray.scripts.scripts.main()
"""


def obstacle():
    """Why no such cluster can run here."""
    if missing := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
        return f"{', '.join(missing)} not found"
    tried = subprocess.run([*UNSHARE, "ip", "link", "set", "lo", "up"], capture_output=True, text=True)
    return tried.stderr if tried.returncode else None


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class RayCluster:
    """Its ports are fixed, since nothing else is in its network."""

    def __init__(self, **environment):
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))  # short, since sockets lie in it
        # Without this file the head asks the clouds' metadata services where it runs, even with reporting off.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._environment = {
            "HOME": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # with reporting off, the head would still report that it is off
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray seeks its own address by the route to a public one
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "200",
            "RAY_enable_worker_prestart": "0",
            "HF_HUB_OFFLINE": "1",
            **environment,
        }
        self._started, self._numbers = [], count()
        # With no name server listed, look-ups too stay on loopback. The shell reaps orphans while it waits.
        script = "mount --bind /dev/null /etc/resolv.conf; ip link set lo up && echo ready; sleep 1800 & wait"
        self._keeper = subprocess.Popen([*UNSHARE, "sh", "-c", script], stdout=subprocess.PIPE, text=True)
        assert self._keeper.stdout.readline() == "ready\n"
        (self._first,) = psutil.Process(self._keeper.pid).children()

    def start_head(self):
        flags = ["--head", "--num-cpus=0", "--num-gpus=0", "--include-dashboard=false", "--no-monitor"]
        return self._start_ray(flags)

    def start_node(self, name, gpus=0):
        """Ray takes the counts on trust. The name is both a resource and $NODE_NAME."""
        flags = [f"--address={ADDRESS}", "--num-cpus=2", f"--num-gpus={gpus}", f'--resources={{"{name}": 1}}']
        return self._start_ray(flags, NODE_NAME=name)

    def await_nodes(self, *nodes):
        for node in nodes:
            wait_until(lambda node=node: node.poll() is not None or "runtime started" in node.log.read_text())
            assert node.poll() is None, node.log.read_text()

    def pin(self, node, cpus):
        """The workers that it starts from now on may use these CPUs."""
        (raylet,) = [child for child in psutil.Process(node.pid).children(recursive=True) if child.name() == "raylet"]
        os.sched_setaffinity(raylet.pid, cpus)

    def start(self, command, environment=(), **options):
        enter = ["nsenter", f"--target={self._first.pid}", "--user", "--net", "--pid", "--mount"]
        enter += ["--preserve-credentials", f"--wd={Path.cwd()}"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment = inherited | self._environment | dict(environment)
        self._started.append(subprocess.Popen([*enter, *map(str, command)], env=environment, text=True, **options))
        return self._started[-1]

    def kill(self, node):
        """As a power cut would: all its processes at once, with no farewell."""
        processes = psutil.Process(node.pid).children(recursive=True)
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    action(process)
        node.kill()
        node.wait()

    def close(self):
        self._first.kill()  # which ends all in its namespace
        for process in (*self._started, self._keeper):
            process.kill()
            process.wait()
        self._keeper.stdout.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start_ray(self, flags, **environment):
        number = next(self._numbers)
        first_port = 20000 + 1000 * number  # nodes on one host must not pick the same ports
        flags = [*flags, f"--node-ip-address=127.0.0.{2 + number}", "--object-store-memory=80000000"]
        flags += [f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 900}"]
        flags += [f"--dashboard-agent-listen-port={first_port + 901}", "--disable-usage-stats", "--block"]
        flags += [f"--temp-dir={self.folder / str(number)}"]  # nor the same names for their sockets
        log = self.folder / f"node-{number}.log"
        with log.open("w") as output:
            command = [sys.executable, "-c", RAY_START, "start", *flags]
            node = self.start(command, environment, stdout=output, stderr=output)
        node.log = log
        return node
