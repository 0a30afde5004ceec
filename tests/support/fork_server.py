"""Forks Python programs from one process that has imported the libraries, which saves each of them seconds.

One server runs for a whole pytest run. It imports nothing heavy until its first caller arrives.
"""

import asyncio
import atexit
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress

_SOCKET_VARIABLE = "TEST_FORK_SERVER"
_START_SECONDS = 240
_PRELOADED = (
    "foredraft_cli.main",
    "foredraft_cli.wiring",
    "foredraft_router.server",
    "matplotlib.figure",
    "transformers.models.auto.tokenization_auto",
    "transformers.generation.configuration_utils",
)
# As `main` and `role_process.begin` set them before these imports.
_IMPORT_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "ERROR"}


@contextmanager
def running():
    """Workers of xdist inherit the variable, and so use their controller's server."""
    if _SOCKET_VARIABLE in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path := f"{folder}/socket")
            listener.listen()
            os.environ[_SOCKET_VARIABLE] = path
            server = subprocess.Popen(
                [sys.executable, "-P", __file__, str(listener.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env=_IMPORT_ENVIRONMENT | os.environ,
                start_new_session=True,
            )
        try:
            yield
        finally:
            del os.environ[_SOCKET_VARIABLE]
            server.communicate(timeout=60)


class Fork:
    """Like `Popen`, for `python -m ...` or `python -c ...`. The process leads a session of its own."""

    def __init__(self, arguments, stdin, stdout, stderr, env=None, cwd=None, finalize=False, server=None):
        """The streams are file descriptors. Only `finalize` has Python tear its modules down at the end."""
        self.args, self.returncode = arguments, None
        environment = {name: str(value) for name, value in (os.environ if env is None else env).items()}
        self._link = socket.socket(socket.AF_UNIX)
        self._link.settimeout(_START_SECONDS)
        self._link.connect(server or os.environ[_SOCKET_VARIABLE])
        socket.send_fds(self._link, [b"."], [stdin, stdout, stderr])
        self._link.sendall(json.dumps([arguments, environment, str(cwd or os.getcwd()), finalize]).encode())
        self._link.shutdown(socket.SHUT_WR)
        self.pid = _receive(self._link)
        self._link.setblocking(False)

    def poll(self):
        if self.returncode is None:
            with suppress(BlockingIOError):
                # Only a peek, since several threads may wait.
                self.returncode = _receive(self._link, socket.MSG_PEEK)
        return self.returncode

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._link.close()


def _send(link, number):
    with suppress(OSError):
        link.sendall(number.to_bytes(4, "big", signed=True))


def _receive(link, flags=0):
    if not (data := link.recv(4, flags)):
        raise ConnectionError("the fork server has ended")
    return int.from_bytes(data, "big", signed=True)


class _RoleFork(Fork):
    """As much of an asyncio process as the supervisor uses."""

    async def wait(self):
        while self.poll() is None:
            await asyncio.sleep(0.05)
        return self.returncode


def _fork_roles_of_serve(server):
    execute = asyncio.create_subprocess_exec

    async def start(*command, **options):
        if command[1:4] != ("-P", "-m", "foredraft_cli"):
            return await execute(*command, **options)
        (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
        role = _RoleFork(command[2:], their_input, their_output, 2, options["env"], server=server)
        os.close(their_input)
        os.close(their_output)
        role.stdin, role.stdout = os.fdopen(our_input, "wb"), asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(role.stdout), os.fdopen(our_output, "rb")
        )
        return role

    asyncio.create_subprocess_exec = start


def _serve(listener):
    """Returns the caller's link in each fork. The server itself exits when its standard input closes."""
    links, (woken, wake) = {}, socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno())
    while sys.stdin not in (ready := select.select([sys.stdin, listener, woken], [], [])[0]):
        if woken in ready:
            woken.recv(4096)
            while links and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with links.pop(ended[0]) as link:
                    _send(link, os.waitstatus_to_exitcode(ended[1]))
        if listener in ready:
            gc.disable()
            for name in _PRELOADED:
                importlib.import_module(name)
            gc.freeze()
            gc.enable()
            link, _ = listener.accept()
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (listener, woken, wake, *links.values()):
                    inherited.close()
                return link
            links[pid] = link
    for pid in links:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os._exit(0)


def _become_program(link):
    os.setsid()
    # A suite that a shell started in the background would pass on an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with link, link.makefile("rb") as request:
        for number, stream in enumerate(socket.recv_fds(link, 1, 3)[1]):
            os.dup2(stream, number)
            os.close(stream)
        (flag, program, *arguments), environment, folder, finalize = json.load(request)
        _send(link, os.getpid())
    # The server's own stream objects remember what kind of file they had.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    _fork_roles_of_serve(os.environ[_SOCKET_VARIABLE])
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv = [flag, *arguments]
    try:
        if flag == "-m":
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            exec(program, {"__name__": "__main__"})
    except SystemExit as end:
        if not finalize:
            _skip_teardown(end.code)
        raise


def _skip_teardown(code):
    """Freeing torch's modules would take longer than most commands do."""
    if isinstance(code, str):
        print(code, file=sys.stderr)
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(1 if isinstance(code, str) else code or 0)


if __name__ == "__main__":
    _become_program(_serve(socket.socket(fileno=int(sys.argv[1]))))
