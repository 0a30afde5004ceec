"""Real Foredraft processes on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from foredraft import Client
from support.fork_server import Fork


class Forked(tuple):
    """A command that the fork server runs: Python's arguments, from `-m` or `-c` on."""


FORKED = Forked(("-m", "foredraft_cli"))
# A new interpreter, for tests of imports, of variables that are read on import, or of a process's children.
COMMAND = (sys.executable, *FORKED)
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def _start(command, arguments, stdin, stdout, stderr, **options):
    start = Fork if isinstance(command, Forked) else subprocess.Popen
    streams = {"stdin": stdin.fileno(), "stdout": stdout.fileno(), "stderr": stderr.fileno()}
    return start([*command, *map(str, arguments)], **streams, **options)


def run(*arguments, command=FORKED, input="", **options):
    with ExitStack() as stack:
        stdin, stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(3))
        stdin.write(input)
        stdin.seek(0)
        process = _start(command, arguments, stdin, stdout, stderr, **options)
        try:
            process.wait(240)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout.read(), stderr.read())


def run_json(*arguments, **options):
    done = run(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


@contextmanager
def refusing_port():
    """Bound, so that no other process is given it, but not listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    def __init__(self, *arguments, command=FORKED, **options):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log, open(os.devnull) as nothing:
            self.popen = _start(command, arguments, nothing, log, log, **options)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def records(self):
        """The JSON lines of the log so far."""
        return [json.loads(line) for line in re.findall(r"^\{.*\}$", self.output, re.MULTILINE)]

    def expect(self, pattern, seconds=240):
        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        try:
            return wait_until(found, seconds)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if not self._log.exists():
            return
        # SIGINT cuts the drain short.
        for number in (signal.SIGCONT, signal.SIGTERM, signal.SIGINT):
            self.popen.send_signal(number)
        try:
            self.popen.wait(20)
        finally:
            self.popen.kill()
            print(self.output)
            self._folder.cleanup()


class Role(Process):
    """`foredraft router`, `drafter` or `verifier`."""

    @property
    def address(self):
        return self.expect(r"listening on (\S+) (\S+)\n")[1]

    @property
    def url(self):
        return self.expect(r"listening on (\S+) (\S+)\n")[2]


class Cluster(Process):
    """`foredraft serve`, on free ports."""

    def __init__(self, *arguments, **options):
        super().__init__("serve", *arguments, "--port=0", "--http-port=0", **options)
        self.address, self.url = self.expect(r"on (\S+) \(gRPC\) and (\S+) \(HTTP\)").groups()

    def members(self):
        with Client(self.address) as client:
            return client.status().members

    def member(self, role):
        return next(member for member in self.members() if member.role == role)

    def is_idle(self):
        return all(one.ready and not one.running and not one.kv_blocks_used for one in self.members())
