"""A real Redis on a Unix socket."""

import signal
import subprocess
import tempfile
from contextlib import suppress

import redis

from foredraft_common.secret import ClusterSecret
from foredraft_common.settings import RedisSettings
from support.processes import wait_until

SECRET = "a secret for the tests only"


class RedisServer:
    def __init__(self, program):
        self._program, self._folder = program, tempfile.TemporaryDirectory()
        self._socket = f"{self._folder.name}/redis.sock"
        self.url = f"unix://{self._socket}"
        self.client = redis.Redis.from_url(self.url, socket_timeout=10)
        self.start()

    def start(self):
        command = [self._program, "--port", "0", "--unixsocket", self._socket, "--save", ""]
        self.popen = subprocess.Popen(command, cwd=self._folder.name, stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()

    def kill(self):
        self.popen.kill()
        self.popen.wait(10)

    def pause(self):
        self.popen.send_signal(signal.SIGSTOP)

    def resume(self):
        self.popen.send_signal(signal.SIGCONT)

    def settings(self, deployment="", secret=SECRET):
        return RedisSettings(self.url, ClusterSecret(secret.encode()), deployment)

    def blocks(self):
        return self.client.keys("foredraft:kv:*")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()
