"""Places the ranks on Ray, takes them through their start, and watches them."""

import itertools
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from foredraft.errors import SetupError
from foredraft_verifier.ranks.actor import RankActor, node_address
from foredraft_verifier.ranks.plan import HEARTBEAT_SECONDS, Plan, Ready
from foredraft_verifier.ranks.private_ray import NO_NVLS

_PLACEMENT_SECONDS = 60
_LOAD_SECONDS = 3600
# How long a rank may stay silent. A starting one holds Python's lock through long imports.
_STARTING_SILENCE_SECONDS = 90
_SERVING_SILENCE_SECONDS = 5
# When one rank dies its neighbours fail too, and Ray may report them first.
_ERROR_GRACE_SECONDS = 1
# Nodes that are set up for other engines may show a worker every GPU, and all ranks would take the first.
_OWN_GPU_ONLY = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0"}

Call = Any  # Ray's reference to the result of a call.


class RankFailure(Exception):
    pass


def _describe(error: RayError) -> str:
    if not isinstance(error, RayTaskError):
        return "died"
    cause = error.cause
    return f"failed: {cause}" if isinstance(cause, SetupError) else f"failed: {type(cause).__name__}: {cause}"


class RankGroup:
    def __init__(self, plan: Plan, on_heartbeat: Callable[[tuple[int, int]], None]) -> None:
        """`on_heartbeat` is called regularly, with how far rank 0 has loaded."""
        if plan.backend.device == "auto":
            kind = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
            plan = replace(plan, backend=replace(plan.backend, name=kind, device=kind))
        self._plan = plan
        self._on_heartbeat = on_heartbeat
        self._actors: list[Any] = []
        self._locations: list[tuple[str, int]] = []
        self._progress = (0, 1)

    def start(self, private_folder: str) -> Ready:
        self._place()
        actors = self._actors
        self._locations = self._finish([actor.locate.remote() for actor in actors])
        # A head on loopback says nothing about its nodes' addresses.
        self._plan.check_nodes([node_address(), *self._finish([actor.address.remote() for actor in actors])])
        self._finish([actor.start.remote(self._plan, index) for index, actor in enumerate(actors)])
        store = self._open_store(private_folder)
        machines = [machine for machine, _ in self._locations]
        joining = [
            actor.join.remote(store, machines.count(at)) for actor, at in zip(actors, machines, strict=True)
        ]
        blocks = min(self._finish(joining))
        ranks = self._finish([actor.load.remote(blocks) for actor in actors])
        return Ready(ranks, blocks, store, node_address())

    def serve(self) -> NoReturn:
        """Raises RankFailure when the first rank fails, dies or freezes."""
        serving = [actor.serve.remote() for actor in self._actors]
        while True:
            self._watch(serving, _SERVING_SILENCE_SECONDS)

    def end(self) -> None:
        for _, pid in self._locations:
            # A frozen rank ignores other signals. A private Ray's are in this process's session.
            with suppress(OSError):
                if not self._plan.ray_address and os.getsid(pid) == os.getpid():
                    os.kill(pid, signal.SIGKILL)
        if self._plan.ray_address:
            for actor in self._actors:
                ray.kill(actor)

    def _place(self) -> None:
        size, gpus = self._plan.size, int(self._plan.backend.on_gpu)
        # Ray shows each rank only its own GPU, so every one of them uses the first.
        bundle: dict[str, float] = {"CPU": 1, "GPU": 1} if gpus else {"CPU": 1}
        group = ray.util.placement_group([bundle] * size, strategy="PACK")
        deadline = time.monotonic() + _PLACEMENT_SECONDS
        while not group.wait(1):
            self._on_heartbeat(self._progress)
            if time.monotonic() > deadline:
                free = ray.available_resources()
                raise SetupError(
                    f"Ray found no room for {size} ranks within {_PLACEMENT_SECONDS} s: each needs one "
                    f"{' and one '.join(bundle)}, and the cluster has "
                    f"{' and '.join(f'{free.get(kind, 0):g} {kind}s' for kind in bundle)} free"
                )
        remote: Any = ray.remote(RankActor)
        needs: dict[str, Any] = {"num_cpus": 1, "num_gpus": gpus, "max_concurrency": 2}
        if gpus and self._plan.ray_address:
            needs["runtime_env"] = {"env_vars": _OWN_GPU_ONLY | NO_NVLS}
        for index in range(size):
            place = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)
            self._actors.append(remote.options(scheduling_strategy=place, **needs).remote())

    def _open_store(self, folder: str) -> str:
        # A file is better where it serves: torch's TCP store lets anyone in, and looks its peers up in DNS.
        if all(self._finish([actor.can_write.remote(folder) for actor in self._actors])):
            return os.path.join(folder, "store")
        return str(self._finish([self._actors[0].open_store.remote()])[0])

    def _finish(self, calls: list[Call]) -> list[Any]:
        deadline = time.monotonic() + _LOAD_SECONDS
        while not self._watch(calls, _STARTING_SILENCE_SECONDS):
            if time.monotonic() > deadline:
                raise SetupError(f"the ranks did not load within {_LOAD_SECONDS} s")
        results: list[Any] = ray.get(calls)
        return results

    def _watch(self, calls: list[Call], silence_seconds: float) -> bool:
        """Hears from every rank once. Returns whether the calls, one for each rank, have all returned."""
        heartbeats = [actor.heartbeat.remote() for actor in self._actors]
        # Counting waits, not reading a clock, so that a pause of this process is blamed on no rank.
        for waits in itertools.count(1):
            _, silent = ray.wait(heartbeats, num_returns=len(heartbeats), timeout=HEARTBEAT_SECONDS)
            self._check(heartbeats, calls)
            self._on_heartbeat(self._progress)
            if not silent:
                break
            if waits * HEARTBEAT_SECONDS >= silence_seconds:
                raise RankFailure(f"{self._name(heartbeats.index(silent[0]))} froze for {silence_seconds} s")
        self._progress = ray.get(heartbeats[0])
        _, running = ray.wait(calls, num_returns=len(calls), timeout=HEARTBEAT_SECONDS)
        self._check(heartbeats, calls)
        return not running

    def _check(self, *rounds: list[Call]) -> None:
        if not self._errors(rounds):
            return
        time.sleep(_ERROR_GRACE_SECONDS)
        errors = self._errors(
            [*rounds, [actor.heartbeat.remote() for actor in self._actors]], HEARTBEAT_SECONDS
        )

        def distance_from_cause(found: tuple[int, RayError]) -> int:
            # Gloo and NCCL report a lost peer as a RuntimeError.
            error = found[1]
            return 1 + isinstance(error.cause, RuntimeError) if isinstance(error, RayTaskError) else 0

        index, error = min(errors, key=distance_from_cause)
        raise RankFailure(f"{self._name(index)} {_describe(error)}")

    @staticmethod
    def _errors(rounds: Sequence[list[Call]], seconds: float = 0) -> list[tuple[int, RayError]]:
        errors = []
        for calls in rounds:
            for call in ray.wait(calls, num_returns=len(calls), timeout=seconds)[0]:
                try:
                    ray.get(call)
                except RayError as error:
                    errors.append((calls.index(call), error))
        return errors

    def _name(self, index: int) -> str:
        if not self._locations:
            return f"rank {index}"
        machine, pid = self._locations[index]
        return f"rank {index} (process {pid} on {machine})"
