"""Ray's driver, as a process of its own.

Ray takes over the signals, the exception hook and the exit of the process that joins it, and reads its
settings from the environment. So the verifier leaves all that to this child, which reads a plan from its
argument, writes one JSON event a line, and ends everything when its standard input closes.
"""

import json
import os
import shutil
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import asdict
from typing import NoReturn

import ray

from foredraft.errors import SetupError
from foredraft_verifier.ranks import private_ray
from foredraft_verifier.ranks.plan import Plan
from foredraft_verifier.ranks.rank_group import RankFailure, RankGroup

_CONNECT_SECONDS = 10
_END_SECONDS = 5
# NCCL explains its failures only on a rank's own output, which a private Ray deletes when it ends.
_SHOW_RANKS_OUTPUT = bool(os.environ.get("FOREDRAFT_DEBUG"))


def _start_private_ray(plan: Plan, home: str) -> None:
    ray.init(
        address="local",
        num_cpus=plan.size,
        num_gpus=plan.size if plan.backend.on_gpu else 0,
        resources=dict(private_ray.NO_TPUS),
        object_store_memory=private_ray.OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=_SHOW_RANKS_OUTPUT,
        _node_ip_address=private_ray.LOOPBACK,
        _temp_dir=home,
    )


def _join_cluster(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        # Ray itself would keep trying for many minutes.
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise SetupError(f"cannot reach Ray at {address}: {error.strerror or error}") from error
    try:
        ray.init(address=address, log_to_driver=_SHOW_RANKS_OUTPUT)
    except Exception as error:  # Ray raises its own errors and several built-in ones.
        raise SetupError(
            f"cannot join Ray at {address}; this machine must be one of its nodes, with the same Ray version "
            f"and token: {error}"
        ) from error


class _Driver:
    def __init__(self, plan: Plan, home: str) -> None:
        self._plan = plan
        self._home = home
        self._rank_group: RankGroup | None = None
        self._ending = threading.Lock()
        # Ray and its children print to standard output, so the events get a descriptor of their own.
        self._events = os.dup(1)
        os.dup2(2, 1)

    def run(self) -> NoReturn:
        threading.Thread(target=self._end_with_verifier, daemon=True).start()
        try:
            if self._plan.ray_address:
                _join_cluster(self._plan.ray_address)
            else:
                _start_private_ray(self._plan, self._home)
            self._rank_group = RankGroup(self._plan, lambda progress: self._emit(progress=progress))
            self._emit(ready=asdict(self._rank_group.start(self._home)))
            self._rank_group.serve()
        except (SetupError, RankFailure) as error:
            self._emit(problem=str(error))
        except Exception as error:
            traceback.print_exc()
            self._emit(problem=f"Ray failed: {type(error).__name__}: {error}")
        finally:
            self._end()

    def _emit(self, **event: object) -> None:
        with suppress(BrokenPipeError), open(self._events, "w", closefd=False) as events:
            print(json.dumps(event), file=events)

    def _end_with_verifier(self) -> None:
        while os.read(0, 1):
            pass
        self._end()

    def _end(self) -> NoReturn:
        with self._ending:
            try:
                # On a thread, because Ray's calls can hang when Ray is what failed.
                leaving = threading.Thread(target=self._leave, daemon=True)
                leaving.start()
                leaving.join(_END_SECONDS)
                shutil.rmtree(self._home, ignore_errors=True)
            finally:
                # The verifier made this process a group's leader, and a private Ray is in that group.
                os.killpg(os.getpid(), signal.SIGKILL)
        raise AssertionError("unreachable")

    def _leave(self) -> None:
        if self._rank_group:
            self._rank_group.end()
            ray.shutdown(wait_for_processes=True)


if __name__ == "__main__":
    _Driver(Plan.from_json(sys.argv[1]), sys.argv[2]).run()
