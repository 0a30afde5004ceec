"""What a verifier and a drafter have in common as members of a cluster."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from typing import NoReturn, Protocol

from prometheus_client import CollectorRegistry

from foredraft_common import rpc, telemetry
from foredraft_common.authentication import pod_check
from foredraft_common.lifecycle import Service, until
from foredraft_common.membership import RENEWAL_SECONDS, Leases
from foredraft_common.redis_link import RedisLink
from foredraft_common.settings import PodSettings
from foredraft_common.switches import Switches
from foredraft_common.tls import pod_certificate
from foredraft_common.worker import Worker
from foredraft_engine.member import Identity, MemberService
from foredraft_kv.costs import PrefillCost
from foredraft_kv.exchange import Exchange
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_kv.pool import BlockPool
from foredraft_kv.transfer.buffers import TransferBuffers
from foredraft_kv.transfer.sender import TransferService
from foredraft_proto.internal import member_pb2
from foredraft_proto.v1 import generation_pb2

_log = logging.getLogger(__name__)
_WATCH_SECONDS = 0.1
# Between failing the liveness check and exiting, so that routers and probes can see why.
_EXIT_DELAY_SECONDS = 3.0
# A drained pod stays this long after its last work and its last pull, for pulls yet to start.
_LINGER_SECONDS = 0.5
_FLUSH_SECONDS = 10


class Engine(Protocol):
    """The part of a pod that runs the model."""

    @property
    def runner(self) -> Identity: ...

    @property
    def pool(self) -> BlockPool: ...

    @property
    def prefill_cost(self) -> PrefillCost: ...


class RoleService(Protocol):
    """The part of a pod that takes calls."""

    @property
    def is_idle(self) -> bool: ...

    def add_state(self, description: member_pb2.DescribeResponse) -> None: ...


def link_host(endpoint: rpc.Endpoint, settings: PodSettings) -> str:
    """Where a pod's KV transfer links listen. It is one address, because each end tells the other of it."""
    return (settings.advertise or endpoint.reachable_host()) if endpoint.is_wildcard else endpoint.host


class Pod:
    """Make it in the event loop, add the role's service to `server`, then enter `running`."""

    def __init__(
        self,
        engine: Engine,
        worker: Worker,
        endpoint: rpc.Endpoint,
        service_name: str,
        settings: PodSettings,
        registry: CollectorRegistry,
        transfer_buffers: TransferBuffers | None = None,
    ) -> None:
        self.worker = worker
        self.server = rpc.Server(
            replace(endpoint, tls=pod_certificate()),
            [service_name, MemberService.NAME, TransferService.NAME],
            check=pod_check(),
        )
        self.switches = Switches()
        self.draining = False
        self.failure = ""
        self._engine = engine
        self._endpoint = endpoint
        self._settings = settings
        self._registry = registry
        self._host = settings.advertise or endpoint.reachable_host()
        if transfer_buffers:
            transfer_buffers.address = str(rpc.Endpoint(self._host, self.server.port))
        self._url = ""
        redis = settings.redis
        self._redis = RedisLink(redis.url, redis.secret, registry) if redis else None
        self._deployment = redis.deployment if redis else ""
        self.exchange = Exchange(
            LocalBlocks(engine.pool, engine.runner.storage),
            engine.prefill_cost,
            post=worker.post,
            host=link_host(endpoint, settings),
            redis=self._redis,
            switches=self.switches,
            registry=registry,
            transfer_buffers=transfer_buffers,
        )
        self.exchange.service.add_to(self.server)
        self._add_metrics(registry, engine.pool)

    @asynccontextmanager
    async def running(
        self, role: generation_pb2.Role.ValueType, model: str, role_service: RoleService
    ) -> AsyncIterator[Service]:
        def add_state(description: member_pb2.DescribeResponse) -> None:
            role_service.add_state(description)
            description.deployment, description.draining = self._deployment, self.draining
            description.uses_redis, description.failed = self.exchange.uses_redis, bool(self.failure)
            description.member.problem = self.failure or ("it is draining" if self.draining else "")
            description.member.metrics_url = f"{self._url}/metrics"

        engine = self._engine
        member = MemberService(role, model, engine.runner, engine.pool, self.switches, add_state)
        member.add_to(self.server)
        async with AsyncExitStack() as stack:
            metrics_endpoint = replace(self._endpoint, port=self._settings.http_port)
            # For probes, which have no certificate to call the gRPC health check with.
            probes = {"/health": lambda: self.server.alive, "/ready": lambda: self.server.serving}
            port = stack.enter_context(telemetry.serve_metrics(self._registry, metrics_endpoint, probes))
            self._url = f"http://{rpc.Endpoint(self._host, port)}"
            if self._redis:
                stack.callback(self._redis.close)
            # Outside the worker's context, which a stalled step would never let end.
            stack.callback(asyncio.create_task(self._watch()).cancel)
            await stack.enter_async_context(self.worker.running())
            stack.callback(self.exchange.close)
            await stack.enter_async_context(self.server.running())
            if self._redis and self._deployment:
                leases = Leases(self._redis, self._deployment)
                stack.callback(asyncio.create_task(self._hold_lease(leases, member)).cancel)
            yield Service(self.server.address, self._url, lambda: self._drain(role_service))

    async def _drain(self, role_service: RoleService) -> None:
        _log.info("draining")
        self.draining = True
        await self.server.set_serving(False)
        idle_since = time.monotonic()
        while time.monotonic() - max(idle_since, self.exchange.service.last_pulled_at) < _LINGER_SECONDS:
            await asyncio.sleep(_WATCH_SECONDS)
            if not role_service.is_idle:
                idle_since = time.monotonic()
        with suppress(TimeoutError):
            await asyncio.wait_for(until(lambda: not self.exchange.backlog), _FLUSH_SECONDS)
        _log.info("drained")

    async def _hold_lease(self, leases: Leases, member: MemberService) -> None:
        while (description := member.describe()).member.ready:
            description.member.address = str(rpc.Endpoint(self._host, self.server.port))
            await leases.renew(description.instance_id, description.member)
            await asyncio.sleep(RENEWAL_SECONDS)
        await leases.withdraw(description.instance_id)

    async def _watch(self) -> NoReturn:
        limit, stalled = self._settings.stall_seconds, 0.0
        while not (failure := self._engine.runner.problem()) and stalled <= limit:
            await asyncio.sleep(_WATCH_SECONDS)
            # Counted in ticks, so that time for which the whole process was paused is no stall.
            stalled = min(stalled + _WATCH_SECONDS, self.worker.busy_seconds)
        self.failure = failure or f"a step has not ended in {limit:g} s"
        _log.error("giving up: %s", self.failure)
        await self.server.set_serving(False)
        await self.server.set_alive(False)
        await asyncio.sleep(_EXIT_DELAY_SECONDS)
        # Nothing else ends a process whose thread is stuck in native code.
        os._exit(1)

    def _add_metrics(self, registry: CollectorRegistry, pool: BlockPool) -> None:
        telemetry.add_common_metrics(registry, self.switches)
        for name, meaning, read in (
            ("kv_blocks", "KV blocks in all.", lambda: pool.size),
            ("kv_blocks_used", "KV blocks held by requests.", lambda: pool.used),
            ("draining", "1 after SIGTERM.", lambda: self.draining),
            ("step_age_seconds", "The time in the step under way.", lambda: self.worker.busy_seconds),
        ):
            telemetry.gauge(registry, f"foredraft_{name}", meaning, read)
