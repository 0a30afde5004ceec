"""How a process that runs a model describes itself."""

import os
import socket
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from foredraft_common import rpc
from foredraft_common.adapter_changes import AdapterChanges
from foredraft_common.switches import Switches
from foredraft_engine.config import ModelConfig
from foredraft_kv.cache_groups_wire import pack_groups
from foredraft_kv.pool import BlockPool
from foredraft_kv.storage import BlockStorage
from foredraft_proto.internal import member_pb2, member_pb2_grpc
from foredraft_proto.v1 import generation_pb2


def usable_cores() -> frozenset[str]:
    """The cores that this process may run on, named so that no other machine's core is alike."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    machine = boot_id.read_text().strip() if boot_id.exists() else socket.gethostname()
    numbers = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return frozenset(f"{machine}/{number}" for number in numbers)


class Identity(Protocol):
    """The part of `Model` that concerns a process's peers."""

    config: ModelConfig
    context_length: int
    tokenizer_hash: str
    eos_token_ids: frozenset[int]
    fingerprint: str

    @property
    def storage(self) -> BlockStorage: ...

    def problem(self) -> str: ...


class MemberService(member_pb2_grpc.MemberServiceServicer):
    NAME = member_pb2.DESCRIPTOR.services_by_name["MemberService"].full_name

    def __init__(
        self,
        role: generation_pb2.Role.ValueType,
        model: str,
        runner: Identity,
        pool: BlockPool,
        switches: Switches,
        add_state: Callable[[member_pb2.DescribeResponse], None],
    ) -> None:
        self._pool = pool
        self._switches = switches
        self._adapter_changes = AdapterChanges()
        self._add_state = add_state
        self._identity = member_pb2.DescribeResponse(
            versions=rpc.VERSIONS,
            member=generation_pb2.Member(
                role=role,
                pid=os.getpid(),
                model=model,
                fingerprint=runner.fingerprint if role == generation_pb2.ROLE_VERIFIER else "",
                kv_blocks_total=pool.size,
            ),
            instance_id=uuid.uuid4().hex,
            tokenizer_hash=runner.tokenizer_hash,
            vocab_size=runner.config.vocab_size,
            context_length=runner.context_length,
            eos_token_ids=sorted(runner.eos_token_ids),
            cache_fingerprint=runner.fingerprint,
            cache_groups=pack_groups(pool.groups),
        )

    def add_to(self, server: rpc.Server) -> None:
        member_pb2_grpc.add_MemberServiceServicer_to_server(self, server.grpc)

    def describe(self) -> member_pb2.DescribeResponse:
        description = member_pb2.DescribeResponse(switches=self._switches.known)
        description.MergeFrom(self._identity)
        description.member.kv_blocks_used = self._pool.used
        self._add_state(description)
        description.member.ready = not description.member.problem
        return description

    async def Describe(
        self, request: member_pb2.DescribeRequest, context: Any
    ) -> member_pb2.DescribeResponse:
        self._switches.merge(request.switches)
        changes = self._adapter_changes
        changes.merge(request.adapter_changes)
        description = self.describe()
        description.adapter_changes_summary = changes.summary
        for name, change in changes.news_for(request.adapter_changes_summary).items():
            description.adapter_changes[name].CopyFrom(change)
        if request.instance_id:
            same_process = request.instance_id == description.instance_id
            news = self._pool.journal.news(request.prefix_cursor if same_process else 0)
            description.prefixes.CopyFrom(member_pb2.PrefixCacheDelta(**news._asdict()))
        return description
