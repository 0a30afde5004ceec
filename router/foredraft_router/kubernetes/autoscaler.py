"""Runs the scaling policy on a Helm release's Deployments."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import NoReturn

from foredraft_common import rpc
from foredraft_common.lifecycle import Service
from foredraft_proto.internal import member_pb2
from foredraft_router.kubernetes.api import Api, ApiError
from foredraft_router.kubernetes.leader import LeaderElector
from foredraft_router.kubernetes.load_scraper import LoadScraper
from foredraft_router.kubernetes.pods import Pod, PodWatch
from foredraft_router.kubernetes.pool_scale import PoolScale
from foredraft_router.scaling import Policy, Pool, PoolState, ScalingSettings

_log = logging.getLogger(__name__)
_LEASE_SECONDS = 15
_LONGEST_PAUSE_SECONDS = 3.0
_ROUNDS_IN_A_WINDOW = 6


def _pool_state(
    desired: int, pods: Sequence[Pod], answers: Mapping[str, member_pb2.DescribeResponse]
) -> PoolState:
    return PoolState(
        desired=desired,
        ready=sum(pod.ready for pod in pods),
        loading=sum(pod.scheduled and not pod.ready for pod in pods),
        # A pod that a quota refuses never exists, and has no node either.
        pending=max(desired, len(pods)) - sum(pod.scheduled for pod in pods),
        pods={pod.name: answers[pod.name] for pod in pods if pod.name in answers},
    )


class Autoscaler:
    def __init__(
        self, api: Api, watch: PodWatch, release: str, identity: str, settings: ScalingSettings
    ) -> None:
        bounds = {
            Pool.VERIFIER: settings.verifiers,
            Pool.PREFILL: settings.prefill,
            Pool.DRAFTER: settings.drafters,
        }
        self._scales = {pool: PoolScale(api, f"{release}-{pool}", identity) for pool in Pool if bounds[pool]}
        self._elector = LeaderElector(api, f"{release}-autoscaler", identity, _LEASE_SECONDS)
        self._watch = watch
        self._settings = settings
        self._scraper = LoadScraper()
        self._policy, self._decided_at = Policy(settings), -math.inf

    async def run(self) -> NoReturn:
        pause = min(_LONGEST_PAUSE_SECONDS, self._settings.window_seconds / _ROUNDS_IN_A_WINDOW)
        failing = False
        try:
            while True:
                try:
                    await self._round()
                    failing = False
                except ApiError as error:
                    if not failing:
                        _log.warning("holding still: %s", error)
                    failing = True
                await asyncio.sleep(pause)
        finally:
            await self._scraper.close()
            await asyncio.to_thread(self._elector.resign)

    async def _leads(self) -> bool:
        return await asyncio.to_thread(self._elector.campaign)

    async def _round(self) -> None:
        if not await self._leads() or not self._watch.is_current:
            return
        staying = [pod for pod in self._watch.pods if not pod.terminating]
        pods = {pool: [pod for pod in staying if pod.component == pool] for pool in self._scales}
        answers = await self._scraper.scrape(staying)
        now = time.monotonic()
        states = {
            pool: _pool_state(await scale.read(), pods[pool], answers) for pool, scale in self._scales.items()
        }
        # A new policy delays scaling down, so make one only if another leader could have acted since.
        if now - self._decided_at > _LEASE_SECONDS:
            self._policy = Policy(self._settings)
        self._decided_at = now
        for pool, decision in self._policy.decide(now, states).items():
            if decision.replicas < states[pool].desired:
                await self._scales[pool].mark_costs(pods[pool], decision)
            if self._elector.leads or await self._leads():
                await self._scales[pool].apply(states[pool], decision)


@asynccontextmanager
async def serve_autoscaler(
    api: Api, release: str, identity: str, settings: ScalingSettings, endpoint: rpc.Endpoint
) -> AsyncIterator[Service]:
    """Scales until the context is left. `endpoint` serves only gRPC health."""
    server = rpc.Server(endpoint, [])
    with PodWatch(api, f"app.kubernetes.io/name=foredraft,app.kubernetes.io/instance={release}") as watch:
        async with server.running(), asyncio.TaskGroup() as group:
            scaling = group.create_task(Autoscaler(api, watch, release, identity, settings).run())
            try:
                yield Service(server.address, "", lambda: server.set_serving(False))
            finally:
                scaling.cancel()
