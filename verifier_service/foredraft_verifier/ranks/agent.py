"""A rank's part in KV transfer: it holds the rank's ends of links, and the pieces that travel on them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NoReturn

from foredraft_kv.limits import SENDING_PIECES, STAGED_PIECES
from foredraft_kv.storage import BlockStorage, write_rows
from foredraft_kv.streams import to_host
from foredraft_kv.transfer.link import LocalLink
from foredraft_proto.internal.ranks_pb2 import AgentCommand, AgentReply, Installation
from foredraft_verifier.ranks.groups import STEP_TIMEOUT
from foredraft_verifier.ranks.link import Link

# How long an answer may wait for a job to end. Other commands queue behind it.
_POLL_SECONDS = 0.002


class TransferAgent:
    """Serves on a thread and a channel of its own, so that no transfer waits for a step or holds one up."""

    def __init__(self, storage: BlockStorage, host: str) -> None:
        self._storage = storage
        self._host = host
        self._links: dict[int, LocalLink] = {}
        self._jobs: dict[int, Future[Any]] = {}
        # Enough that a frozen peer delays no other, nor the reads for Redis and for the scheduler.
        self._threads = ThreadPoolExecutor(SENDING_PIECES + STAGED_PIECES + 2, "kv job")
        self._advanced = threading.Condition()
        self._progress = 0

    def advance(self) -> None:
        """The steps' thread calls it for each of the events that `AgentCommand.after` counts."""
        with self._advanced:
            self._progress += 1
            self._advanced.notify_all()

    def install(self, installation: Installation) -> None:
        """For the steps' thread."""
        data = self._jobs[installation.job].result(0)
        write_rows(self._storage, list(installation.blocks), data, installation.rows)

    def serve(self, channel: Link, verifier: int) -> NoReturn:
        while True:
            self._answer(channel, verifier, AgentCommand.FromString(channel.receive(verifier, idle=True)))

    def _answer(self, channel: Link, verifier: int, command: AgentCommand) -> None:
        with self._advanced:
            if not self._advanced.wait_for(
                lambda: self._progress >= command.after, STEP_TIMEOUT.total_seconds()
            ):
                raise TimeoutError("the steps' thread is stuck")
        for job in command.discarded:
            self._jobs.pop(job, None)
        try:
            reply = self._carry_out(command)
        except Exception as error:  # It fails one transfer. Raised, it would end all the ranks.
            reply = AgentReply(error=str(error) or type(error).__name__)
        channel.send({verifier: reply.SerializeToString()})
        if command.download:
            channel.send_tensors({verifier: to_host(self._jobs[command.job].result(0))})

    def _carry_out(self, command: AgentCommand) -> AgentReply:
        storage = self._storage
        match command.WhichOneof("action"):
            case "open":
                wanted = command.open
                self._links[command.link] = LocalLink(
                    wanted.transport, wanted.role, self._host, storage.device
                )
            case "meet":
                entries, is_up = self._links[command.link].meet(command.meet.entries)
                return AgentReply(done=is_up, entries=entries)
            case "close":
                if link := self._links.pop(command.link, None):
                    link.close()
            case "read":
                return self._start(command.job, storage.read_blocks, list(command.read.blocks))
            case "send":
                piece = self._jobs[command.send.source].result(0)[: command.send.rows]
                return self._start(
                    command.job, self._links[command.link].send, piece, command.send.transfer_id
                )
            case "receive":
                link, wanted_piece = self._links[command.link], command.receive
                arrival = link.receive(wanted_piece.rows, storage.block_bytes, wanted_piece.transfer_id)
                return self._start(command.job, arrival)
            case "poll":
                return self._poll(command.job)
        return AgentReply()

    def _start(self, job: int, work: Callable[..., object], *arguments: object) -> AgentReply:
        self._jobs[job] = self._threads.submit(work, *arguments)
        return self._poll(job)

    def _poll(self, job: int) -> AgentReply:
        done, _ = wait([self._jobs[job]], _POLL_SECONDS)
        for future in done:
            future.result()
        return AgentReply(done=bool(done))
