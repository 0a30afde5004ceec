"""Starts a local cluster's processes in order, and ends them in order."""

import asyncio
import secrets
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from foredraft.errors import ForedraftError, SetupError
from foredraft_cli.banner import show_sample, show_usage
from foredraft_cli.flags import NO_REDIS, REDIS_VARIABLE
from foredraft_cli.redis_settings import SECRET_VARIABLE
from foredraft_cli.supervisor import Child, RedisChild, RoleChild, say
from foredraft_common.lifecycle import Signals


class Launcher:
    def __init__(
        self, workers: Sequence[RoleChild], routers: Sequence[RoleChild], redis_url: str | None
    ) -> None:
        """Without a URL it starts a private Redis, if it can."""
        self._workers = workers
        self._routers = routers
        self._redis_url = redis_url
        self._children: list[Child] = [*workers, *routers]
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self, demo: bool, drain_seconds: float) -> None:
        """Returns after a signal, with every child ended."""
        signals = Signals()
        with tempfile.TemporaryDirectory(prefix="foredraft-") as folder:
            cluster = asyncio.create_task(self._keep_running(Path(folder), demo))
            signalled = asyncio.create_task(signals.any.wait())
            try:
                await asyncio.wait([cluster, signalled], return_when=asyncio.FIRST_COMPLETED)
                if cluster.done():
                    cluster.result()
                self._stop_supervising(cluster)
                await signals.allow(self._drain, drain_seconds)
            finally:
                self._stop_supervising(cluster)
                await asyncio.wait([cluster, *self._tasks])
                roles = [child for child in self._children if isinstance(child, RoleChild)]
                await asyncio.gather(*(child.stop() for child in roles))
                await asyncio.gather(*(child.stop() for child in self._children))

    def _stop_supervising(self, cluster: asyncio.Task[None]) -> None:
        for task in (cluster, *self._tasks):
            task.cancel()

    async def _drain(self) -> None:
        # Once the routers' requests have ended, the others have no work but their last writes to Redis.
        await asyncio.gather(*(child.drain() for child in self._routers))
        await asyncio.gather(*(child.drain() for child in self._workers))

    async def _keep_running(self, folder: Path, demo: bool) -> None:
        # Not flags, which every user of the machine can read.
        environment = (
            {REDIS_VARIABLE: self._redis_url} if self._redis_url else await self._start_redis(folder)
        )
        for child in (*self._workers, *self._routers):
            child.environment |= environment
        router_flags: dict[str, object] = {"group-folder": folder if len(self._routers) > 1 else None}
        # Drafters first: each process times its own steps as it starts, and needs the cores for that.
        for role in ("drafter", "verifier"):
            group = [child for child in self._workers if child.role == role]
            await self._start(group)
            router_flags[role] = [child.addresses[0] for child in group]
        for child in self._routers:
            child.flags |= router_flags
        await self._start(self._routers)
        address, url = self._routers[0].addresses
        self._tasks = [asyncio.create_task(child.keep_running()) for child in self._children]
        if demo:
            try:
                await show_sample(address)
            except ForedraftError as error:
                say(f"the sample failed: {error}")
        show_usage(str(self._workers[0].flags["served-name"]), address, url, len(self._routers))
        await asyncio.gather(*self._tasks)

    async def _start(self, children: Sequence[Child]) -> None:
        self._tasks = [asyncio.create_task(child.start()) for child in children]
        await asyncio.gather(*self._tasks)

    async def _start_redis(self, folder: Path) -> dict[str, str]:
        """Returns the environment that tells the children of it."""
        cause = "redis-server is not installed"
        if program := shutil.which("redis-server"):
            redis = RedisChild(program, folder)
            self._children.append(redis)
            try:
                await redis.start()
                return {REDIS_VARIABLE: redis.addresses[0], SECRET_VARIABLE: secrets.token_hex(32)}
            except SetupError as error:
                self._children.remove(redis)
                cause = str(error)
        say(f"{cause}, so each process runs with its local prefix cache only")
        return {REDIS_VARIABLE: NO_REDIS}
