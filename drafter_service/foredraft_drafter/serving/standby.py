"""A drafter pod whose model runs inside the verifiers. Whatever started it could not know that."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import torch
from prometheus_client import CollectorRegistry

from foredraft_common import rpc
from foredraft_common.lifecycle import Service
from foredraft_common.settings import PodSettings
from foredraft_common.worker import Worker
from foredraft_drafter.serving.hidden_state_drafter import TargetIdentity
from foredraft_engine.pod import Pod
from foredraft_kv.pool import BlockPool
from foredraft_proto.internal import drafter_pb2, member_pb2
from foredraft_proto.v1 import generation_pb2


class _NoCalls:
    is_idle = True

    def add_state(self, description: member_pb2.DescribeResponse) -> None:
        pass


@asynccontextmanager
async def stand_by(
    target_folder: Path, model: str, endpoint: rpc.Endpoint, settings: PodSettings
) -> AsyncIterator[Service]:
    """Passes its probes, so that a rollout can end, and loads nothing."""
    identity = TargetIdentity(target_folder, BlockPool(1), "", torch.device("cpu"))
    name = drafter_pb2.DESCRIPTOR.services_by_name["DrafterService"].full_name
    pod = Pod(identity, Worker(lambda: False), endpoint, name, settings, CollectorRegistry())
    async with pod.running(generation_pb2.ROLE_DRAFTER, model, _NoCalls()) as running:
        yield running
