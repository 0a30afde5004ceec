"""The verifier's side of its ranks' transfer agents. Only commands pass through it, and no peer's blocks."""

import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch

from foredraft_kv.storage import Piece
from foredraft_kv.transfer import link as kv_link
from foredraft_proto.internal.ranks_pb2 import AgentCommand, AgentReply, BlockList, Installation
from foredraft_verifier.ranks.client import RankClient
from foredraft_verifier.ranks.groups import STEP_TIMEOUT
from foredraft_verifier.ranks.link import Link


@dataclass(frozen=True)
class _PendingCommand:
    """Work on every rank. Its buffers are freed once nothing refers to it."""

    id: int


class Agents:
    """Any thread may use it. A transfer's failure is a RuntimeError, and the ranks' an UnavailableError."""

    def __init__(
        self,
        rank_client: RankClient,
        channel: Link,
        shard_bytes: Sequence[int],
        progress: Callable[[], int],
        install: Callable[[Installation], None],
    ) -> None:
        """`install` and `progress` concern the channel that carries the steps."""
        self.shard_bytes = shard_bytes
        self.install = install
        self.ids = itertools.count(1)
        self._rank_client = rank_client
        self._channel = channel
        self._progress = progress
        self._discarded: deque[int] = deque()

    def post(self, commands: AgentCommand | Sequence[AgentCommand]) -> Callable[[], list[AgentReply]]:
        """Takes one command for all the ranks or one for each. Returns a call that waits for the replies."""
        each = [commands] * len(self.shard_bytes) if isinstance(commands, AgentCommand) else commands
        return self._rank_client.start(partial(self._exchange, each))

    def call(self, commands: AgentCommand | Sequence[AgentCommand]) -> list[AgentReply]:
        replies = self.post(commands)()
        for rank, reply in enumerate(replies):
            if reply.error:
                raise RuntimeError(f"rank {rank}: {reply.error}")
        return replies

    def start(self, command: AgentCommand) -> Callable[[], _PendingCommand]:
        """Starts a job, and returns a call that waits for its end on every rank."""
        job = _PendingCommand(next(self.ids))
        weakref.finalize(job, self._discarded.append, job.id)
        command.job = job.id
        first_replies = self.call(command)

        def wait() -> _PendingCommand:
            replies, deadline = first_replies, time.monotonic() + STEP_TIMEOUT.total_seconds()
            while not all(reply.done for reply in replies):
                if time.monotonic() > deadline:
                    raise RuntimeError("a rank has not finished copying blocks")
                replies = self.call(AgentCommand(job=job.id, poll=True))
            return job

        return wait

    def read(self, blocks: Sequence[int]) -> "Buffers":
        job = self.start(AgentCommand(read=BlockList(blocks=blocks)))()
        return Buffers(self, job, range(len(blocks)))

    def download(self, blocks: Sequence[int], into: torch.Tensor) -> None:
        """Reads whole blocks into the verifier's memory, with the ranks' shards side by side."""
        buffers = self.read(blocks)
        shards = [torch.empty(len(blocks), size, dtype=torch.uint8) for size in self.shard_bytes]

        def exchange() -> None:
            self._exchange([AgentCommand(job=buffers.job.id, download=True)] * len(shards))
            self._channel.receive_tensors(dict(enumerate(shards)))

        self._rank_client.call(exchange)
        torch.cat(shards, dim=1, out=into)

    def _exchange(self, commands: Sequence[AgentCommand]) -> list[AgentReply]:
        # In this order, so that a buffer's installation counts among the commands before its end.
        discarded = [self._discarded.popleft() for _ in range(len(self._discarded))]
        # Messages that are joined merge.
        common = AgentCommand(discarded=discarded, after=self._progress()).SerializeToString()
        self._channel.send({rank: common + one.SerializeToString() for rank, one in enumerate(commands)})
        return [AgentReply.FromString(self._channel.receive(rank)) for rank in range(len(commands))]


@dataclass(frozen=True)
class Buffers:
    """Implements `RankBuffers`."""

    agents: Agents
    job: _PendingCommand
    rows: Sequence[int]

    @property
    def nbytes(self) -> int:
        return len(self.rows) * sum(self.agents.shard_bytes)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | list[int]) -> Self:
        return replace(
            self, rows=self.rows[rows] if isinstance(rows, slice) else [self.rows[at] for at in rows]
        )

    def write_to(self, blocks: Sequence[int]) -> None:
        self.agents.install(Installation(job=self.job.id, rows=self.rows, blocks=blocks))


class RankLink(kv_link.Link):
    """A link with an end on each rank. Rendezvous entries carry their rank in front of their key."""

    def __init__(self, agents: Agents, transport: str, role: int) -> None:
        super().__init__(transport)
        self._agents = agents
        self._id = next(agents.ids)
        agents.post(AgentCommand(link=self._id, open=AgentCommand.Open(transport=transport, role=role)))

    def meet(self, theirs: Mapping[str, bytes]) -> tuple[dict[str, bytes], bool]:
        commands = []
        for rank in range(len(self._agents.shard_bytes)):
            prefix = f"{rank}/"
            own = {key.removeprefix(prefix): value for key, value in theirs.items() if key.startswith(prefix)}
            commands.append(AgentCommand(link=self._id, meet=AgentCommand.Meet(entries=own)))
        replies = self._agents.call(commands)
        ours = {
            f"{rank}/{key}": value for rank, one in enumerate(replies) for key, value in one.entries.items()
        }
        return ours, all(reply.done for reply in replies)

    def send(self, piece: Piece, transfer_id: int) -> None:
        assert isinstance(piece, Buffers) and piece.rows == range(len(piece))
        transfer = AgentCommand.Transfer(transfer_id=transfer_id, rows=len(piece), source=piece.job.id)
        self._agents.start(AgentCommand(link=self._id, send=transfer))()

    def receive(self, rows: int, row_bytes: int, transfer_id: int) -> Callable[[], Buffers]:
        transfer = AgentCommand.Transfer(transfer_id=transfer_id, rows=rows)
        wait = self._agents.start(AgentCommand(link=self._id, receive=transfer))
        return lambda: Buffers(self._agents, wait(), range(rows))

    def close(self) -> None:
        self.closed = True
        self._agents.post(AgentCommand(link=self._id, close=True))
