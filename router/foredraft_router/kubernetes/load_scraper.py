"""Asks pods for their load."""

import asyncio
from collections.abc import Sequence

import grpc

from foredraft_common.authentication import pod_metadata
from foredraft_common.pod_channels import open_pod_channel
from foredraft_proto.internal import member_pb2, member_pb2_grpc
from foredraft_router.kubernetes.pods import Pod

_DESCRIBE_SECONDS = 2.0


class LoadScraper:
    """Keeps one channel to each pod that answers."""

    def __init__(self) -> None:
        self._channels: dict[str, grpc.aio.Channel] = {}

    async def scrape(self, pods: Sequence[Pod]) -> dict[str, member_pb2.DescribeResponse]:
        """Returns the answers by the pods' names. Closes the channels to all other pods."""
        running = [pod for pod in pods if pod.address]
        for address in self._channels.keys() - {pod.address for pod in running}:
            await self._channels.pop(address).close()
        answers = await asyncio.gather(*map(self._describe, running))
        # The next attempt gets a new channel, and with it the latest certificate.
        for address in {pod.address for pod, answer in zip(running, answers, strict=True) if not answer}:
            await self._channels.pop(address).close()
        return {pod.name: answer for pod, answer in zip(running, answers, strict=True) if answer}

    async def close(self) -> None:
        await self.scrape([])

    async def _describe(self, pod: Pod) -> member_pb2.DescribeResponse | None:
        if pod.address not in self._channels:
            self._channels[pod.address] = open_pod_channel(pod.address, aio=True)
        stub = member_pb2_grpc.MemberServiceStub(self._channels[pod.address])
        try:
            answer = await stub.Describe(
                member_pb2.DescribeRequest(), timeout=_DESCRIBE_SECONDS, metadata=pod_metadata()
            )
        except grpc.RpcError:
            return None
        # The address may have passed to another release's pod.
        return answer if answer.deployment == pod.deployment else None
