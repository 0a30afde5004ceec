"""How routers learn where verifiers and drafters are.

A directory only lists addresses. A router asks each process itself who it is and how it is doing.
"""

import asyncio
import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import redis

from foredraft.errors import SetupError
from foredraft_common.redis_link import RedisLink
from foredraft_proto.internal import member_pb2
from foredraft_proto.v1 import generation_pb2

LEASE_VERSION = 1
RENEWAL_SECONDS = 1.0
_LEASE_SECONDS = 10
# Wide enough for clocks that disagree. Redis itself ends a lease much sooner.
_OLDEST_LEASE_SECONDS = 600


class Listing(NamedTuple):
    """`deployment` is what the process must say that it belongs to. Empty takes any."""

    role: generation_pb2.Role.ValueType
    address: str
    deployment: str = ""


class Directory(Protocol):
    async def read(self) -> Sequence[Listing] | None:
        """Returns within seconds, with None if it cannot tell."""


class StaticDirectory:
    def __init__(self, verifiers: Sequence[str], drafters: Sequence[str]) -> None:
        self._listings = [
            *(Listing(generation_pb2.ROLE_VERIFIER, address) for address in verifiers),
            *(Listing(generation_pb2.ROLE_DRAFTER, address) for address in drafters),
        ]

    async def read(self) -> Sequence[Listing]:
        return self._listings


def check_deployment(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,128}", name):
        raise SetupError("a deployment's name needs 1 to 128 letters, digits, dots, dashes or underscores")


class Leases:
    """One expiring key for each process, and a set of their names."""

    def __init__(self, link: RedisLink, deployment: str) -> None:
        check_deployment(deployment)
        self._link = link
        self._deployment = deployment
        # The braces keep a deployment's keys in one hash slot.
        self._index = f"foredraft:lease:{LEASE_VERSION}:{{{deployment}}}"

    async def renew(self, instance_id: str, member: generation_pb2.Member) -> None:
        name = f"{self._index}:{instance_id}"
        lease = member_pb2.Lease(
            deployment=self._deployment, member=member, instance_id=instance_id, issued_at=time.time()
        )
        value = self._link.secret.seal(name, LEASE_VERSION, lease.SerializeToString())

        def commands(client: redis.Redis) -> None:
            batch = client.pipeline(transaction=False)
            batch.set(name, value, ex=_LEASE_SECONDS)
            batch.sadd(self._index, instance_id)
            batch.expire(self._index, _LEASE_SECONDS)
            batch.execute()

        await asyncio.to_thread(self._link.call, commands)

    async def withdraw(self, instance_id: str) -> None:
        await asyncio.to_thread(self._link.call, lambda client: client.delete(f"{self._index}:{instance_id}"))

    async def read(self) -> Sequence[Listing] | None:
        return await asyncio.to_thread(self._link.call, self._read)

    def _read(self, client: Any) -> list[Listing]:
        instance_ids = sorted(client.smembers(self._index))
        names = [f"{self._index}:{one.decode(errors='replace')}" for one in instance_ids]
        listings, ended = [], []
        for instance_id, name, value in zip(instance_ids, names, names and client.mget(names), strict=True):
            if value is None:
                ended.append(instance_id)
            elif lease := self._open(name, value):
                listings.append(Listing(lease.member.role, lease.member.address, self._deployment))
        if ended:
            client.srem(self._index, *ended)
        return listings

    def _open(self, name: str, value: object) -> member_pb2.Lease | None:
        payload = self._link.secret.unseal(name, LEASE_VERSION, value)
        lease = None if payload is None else member_pb2.Lease.FromString(bytes(payload))
        if lease and lease.issued_at > time.time() - _OLDEST_LEASE_SECONDS:
            return lease
        cause = "is too old: check the clocks" if lease else "was not made with this process's cluster secret"
        self._link.complain("bad_lease", f"ignoring a lease that {cause}")
        return None
