import asyncio
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from foredraft.channels import CHANNEL_OPTIONS
from foredraft_common import rpc


@pytest.mark.full
def test_calls_outlast_a_server_that_is_starved_for_over_half_a_minute():
    async def starve():
        server = rpc.Server(rpc.Endpoint(), [])
        async with server.running():
            with grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
                check = health_pb2_grpc.HealthStub(channel).Check
                calls = [check.future(health_pb2.HealthCheckRequest(), timeout=90) for _ in range(5)]
                time.sleep(33)
                return [await asyncio.to_thread(call.code) for call in calls]

    assert asyncio.run(starve()) == [grpc.StatusCode.OK] * 5
