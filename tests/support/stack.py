"""Real service processes on loopback."""

import fcntl
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil

from steeple import Client

ROOT = Path(__file__).parents[2]
STEEPLE = [sys.executable, "-m", "steeple_cli"]
_handed_out = set()
# Byte n of this file is locked by the test process that has handed out port n, until that process ends.
_port_locks = (Path(tempfile.gettempdir()) / f"steeple-test-ports-{os.getuid()}").open("a")


def free_port():
    """A port that nothing takes while its service starts: no other test process, and no outgoing connection."""
    while True:
        port = 20000 + uuid.uuid4().int % 12000  # Below the range that the kernel picks from.
        if port in _handed_out:
            continue
        with suppress(OSError):
            fcntl.lockf(_port_locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            socket.create_server(("127.0.0.1", port)).close()
            _handed_out.add(port)
            return port


def eventually(condition, timeout=60, pause=0.02):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def http_get(port, route, host="127.0.0.1"):
    """The status and the body; 0 if nothing listens."""
    connection = HTTPConnection(host, port, timeout=10)
    try:
        connection.request("GET", route)
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")
    except OSError:
        return 0, ""
    finally:
        connection.close()


def metric(service, name):
    text = http_get(service.metrics_port, "/metrics")[1]
    return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)))


def as_flags(options):
    flags = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        for each in value if isinstance(value, list) else [value]:
            flags.append(f"--{flag}" if each is True else f"--no-{flag}" if each is False else f"--{flag}={each}")
    return flags


class Service:
    def __init__(self, command, log_path, metrics_port, env=None, cwd=ROOT):
        self.command, self.log_path, self.metrics_port = command, log_path, metrics_port
        self._env, self._cwd = os.environ | (env or {}), cwd
        self.start()

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, cwd=self._cwd, env=self._env)
        return self

    def is_ready(self):
        return http_get(self.metrics_port, "/ready")[0] == 200

    def wait_ready(self):
        # At the usual pace, the probes would take a tenth of a core from the service that is loading.
        eventually(lambda: self.process.poll() is not None or self.is_ready(), timeout=400, pause=0.1)
        assert self.process.poll() is None, self.log()
        return self

    def ranks(self):
        """A worker's processes, in order."""
        leader = psutil.Process(self.process.pid)
        return [leader, *leader.children()]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return self.log_path.read_text()

    def events(self, name=None):
        usual, _, crash = self.log().partition("Fatal Python error")
        lines = [line for line in usual.splitlines(keepends=True) if line.endswith("}\n")]
        # A crash's traceback is written word by word, so an event can begin in the middle of its lines.
        lines += re.findall(r'\{"time".*\}\n', crash)
        return [event for event in map(json.loads, lines) if name in (None, event["event"])]


class Stack:
    """Starts nothing by itself. `common` flags go to every service, and `env` is added to their environment."""

    def __init__(self, folder, env=None, **common):
        self.folder, self.env, self.common = folder, env, common
        self.scheduler_port = free_port()
        self.services, self.workers, self.gateways = [], [], []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for service in self.services:
            service.kill()
        for service in self.services:
            print(f"--- {service.log_path.name}\n{service.log()[-3000:]}")

    def run(self, name, command, metrics_port=None, env=None):
        log_path = self.folder / f"{name}-{len(self.services)}.log"
        self.services.append(Service(command, log_path, metrics_port, (self.env or {}) | (env or {})))
        return self.services[-1]

    def _service(self, name, options, *arguments, env=None):
        options = {"metrics_port": free_port()} | self.common | options
        if name != "scheduler":
            options.setdefault("scheduler", f"127.0.0.1:{self.scheduler_port}")
        return self.run(name, [*STEEPLE, name, *arguments, *as_flags(options)], options["metrics_port"], env)

    def add_scheduler(self, **options):
        self.scheduler = self._service(
            "scheduler", {"port": self.scheduler_port, "perf_log_dir": self.folder} | options
        )
        return self.scheduler

    def add_gateway(self, **options):
        port, grpc_port = free_port(), free_port()
        gateway = self._service("gateway", {"port": port, "grpc_port": grpc_port} | options)
        gateway.port, gateway.address, gateway.url = port, f"127.0.0.1:{grpc_port}", f"http://127.0.0.1:{port}"
        self.gateways.append(gateway)
        return gateway

    def add_worker(self, model, env=None, **options):
        self.workers.append(self._service("worker", options, str(model), env=env))
        return self.workers[-1]

    def add_fake_worker(self, settings=None, **options):
        own = {"scheduler": f"127.0.0.1:{self.scheduler_port}", "metrics_port": free_port()}
        options |= {"settings": own | self.common | (settings or {}), "scripts": self.folder}
        command = [sys.executable, "-m", "tests.support.fake_worker", json.dumps(options, default=str)]
        self.workers.append(self.run("fake", command, own["metrics_port"]))
        return self.workers[-1]

    def start(self, model=None, /, workers=1, scheduler=None, gateway=None, **worker):
        """A whole server. Without a model, its workers are model-free."""
        self.add_scheduler(**scheduler or {})
        self.add_gateway(**gateway or {})
        for _ in range(workers):
            self.add_worker(model, **worker) if model else self.add_fake_worker(**worker)
        for service in reversed(self.services) if workers else [self.scheduler]:
            service.wait_ready()
        eventually(lambda: http_get(self.gateway.metrics_port, "/health")[0])
        return self

    @property
    def gateway(self):
        return self.gateways[0]

    def client(self, **options):
        return Client(self.gateway.address, **{"timeout": 300} | options)

    def generate_together(self, prompts, **options):
        """Holds the worker still until all have arrived, so that they compete however slowly this host sends them."""

        def arrived(status):
            return status.num_waiting + sum(w.num_running + w.num_paused for w in status.workers) >= len(prompts)

        (worker,) = self.workers
        with self.client() as client, ThreadPoolExecutor(1) as pool:
            worker.process.send_signal(signal.SIGSTOP)
            try:
                results = pool.submit(client.generate_many, prompts, **options)
                eventually(lambda: results.done() or arrived(client.status()))
            finally:
                worker.process.send_signal(signal.SIGCONT)
            return results.result()

    def script(self, token_ids):
        """The request id that makes a model-free worker say these tokens, and then end."""
        name = f"script{uuid.uuid4().hex}"
        (self.folder / name).write_text(json.dumps(token_ids))
        return name

    def records(self):
        path = self.folder / "request_metrics.jsonl"  # After a rotation, it comes with the next record.
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def record(self, request_id):
        (record,) = eventually(lambda: [record for record in self.records() if record["request_id"] == request_id])
        return record

    def wait_idle(self):
        def idle(status):
            return not status.num_waiting and not any(w.used_blocks or w.num_running for w in status.workers)

        with self.client() as client:
            eventually(lambda: idle(client.status()))
