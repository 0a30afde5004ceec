"""The verifier's proxy for a model whose weights and KV cache the ranks hold."""

import hashlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import safetensors.torch
import torch

from foredraft_common.model_files import tokenizer_hash
from foredraft_engine.backends.interface import Collect, ExpertCounts
from foredraft_engine.checkpoint import Progress
from foredraft_engine.config import ModelConfig
from foredraft_engine.kv_budget import longest_context
from foredraft_engine.lora import AdapterWeights, shard_weights
from foredraft_engine.runner import read_end_tokens
from foredraft_engine.sampling import SamplerOutputs, SamplingBatch, SamplingMetadata
from foredraft_engine.step import Commit, Segment, Step
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.limits import PIECE_BYTES
from foredraft_kv.storage import BlockStorage
from foredraft_proto.internal.ranks_pb2 import (
    BlockList,
    Compaction,
    Installation,
    RankCommand,
    RankStep,
    SlotList,
    StepCommit,
)
from foredraft_verifier.ranks.client import RankClient
from foredraft_verifier.ranks.launch import Launch
from foredraft_verifier.ranks.link import Link
from foredraft_verifier.ranks.plan import EXPERT_COUNTS, Plan
from foredraft_verifier.ranks.transfer import Agents, Buffers, RankLink

# Blocks from Redis share the steps' channel, so they go in pieces that hold no step up for long.
_WRITTEN_BYTES = 8 << 20
_SEND_SECONDS = 0.005


class ParallelModel:
    """Implements `Model`, `BlockStorage` and `RankStorage`. A block is the ranks' shards, side by side."""

    device = torch.device("cpu")

    def __init__(
        self, plan: Plan, launch: Launch, rank_client: RankClient, agents_client: RankClient
    ) -> None:
        folder = Path(plan.folder)
        self.hidden_states, self.budget, self.lora = plan.hidden_states, plan.budget, plan.lora
        self.config = ModelConfig.read(folder)
        if self.hidden_states:
            self.config = self.config.with_full_cache()
        if plan.backend.kv_int8:
            self.config = self.config.with_int8_cache()
        self.tokenizer_hash = tokenizer_hash(folder)
        self.eos_token_ids = read_end_tokens(folder, self.config)
        ready = launch.wait_until_ready()
        self.ranks = ready.ranks
        self.on_gpu = all(rank.on_gpu for rank in self.ranks)
        self.blocks = ready.blocks
        self.context_length = longest_context(self.config, self.blocks, self.budget)
        shards = " ".join(rank.fingerprint for rank in self.ranks)
        self.fingerprint = hashlib.sha256(shards.encode()).hexdigest()[:32]
        self._shard_bytes = [rank.block_bytes for rank in self.ranks]
        self.block_bytes = sum(self._shard_bytes)
        self._launch = launch
        self._rank_client = rank_client
        self._unsent: deque[StepCommit] = deque()
        # What a read must wait for on each rank. See `AgentCommand.after`.
        self._progress = 0
        self._expert_counts = ExpertCounts()
        self.gpus: Sequence[str] = [rank.gpu for rank in self.ranks]
        address = (ready.store_address, len(self.ranks), len(self.ranks), ready.verifier_host)
        self._link = rank_client.call(partial(Link, "steps", *address))
        channel = agents_client.call(partial(Link, "agents", *address))
        self._agents = Agents(
            agents_client, channel, self._shard_bytes, lambda: self._progress, self._install
        )

    @property
    def storage(self) -> BlockStorage:
        return self

    def expert_counts(self) -> ExpertCounts:
        return self._expert_counts

    def problem(self) -> str:
        return self._launch.problem()

    def execute(
        self, segments: Iterable[Segment], sampler_inputs: Iterable[SamplingMetadata]
    ) -> SamplerOutputs:
        return self.start(segments, sampler_inputs)()

    def start(self, segments: Iterable[Segment], sampler_inputs: Iterable[SamplingMetadata]) -> Collect:
        batch = SamplingBatch.of(sampler_inputs)
        command = RankCommand(step=RankStep(step=Step.of(segments).words.tobytes()))
        sampling = RankStep(sampling=batch.words.tobytes(), samples=len(batch))

        sent = threading.Event()

        def exchange() -> bytes:
            self._send(command, sampling)
            sent.set()
            answer = self._link.receive(0)
            self._progress += 1
            self._expert_counts = ExpertCounts(*EXPERT_COUNTS.unpack_from(answer))
            return answer[EXPERT_COUNTS.size :]

        answer = self._rank_client.start(exchange)
        # The sender needs the GIL, which the caller would keep for the work that should overlap the step.
        sent.wait(_SEND_SECONDS)
        guesses, width = batch.result_shape()
        return lambda: SamplerOutputs(np.frombuffer(answer(), np.float32).reshape(-1, width), guesses)

    def commit(self, commit: Commit) -> None:
        # It is sent with the next command, since nothing can read what it writes before that.
        if commit:
            self._unsent.append(
                StepCommit(
                    sources=commit.sources,
                    targets=commit.targets,
                    window_sources=commit.window_sources,
                    window_targets=commit.window_targets,
                    state_paths=commit.state_paths,
                )
            )

    def compact(self, blocks: Sequence[int], position: int) -> None:
        command = RankCommand(compact=Compaction(blocks=blocks, position=position))
        self._rank_client.call(partial(self._send, command))

    def pack_adapter(self, weights: AdapterWeights) -> dict[int, bytes]:
        """The ranks get their shards from here, so their nodes need no files and cannot read others."""

        def pack(rank: int) -> bytes:
            pairs = shard_weights(weights, self.config, self.config.shard(rank, len(self.ranks))).items()
            return safetensors.torch.save(
                {f"{module}.{name}": half for module, pair in pairs for name, half in pair._asdict().items()}
            )

        return {rank: pack(rank) for rank in range(len(self.ranks))}

    def load_adapter(self, slot: int, packed: object) -> None:
        def exchange() -> None:
            self._send(RankCommand(load_adapter=slot))
            self._link.send(cast("dict[int, bytes]", packed))

        self._rank_client.call(exchange)

    def read_hidden_states(self, slots: Sequence[int]) -> torch.Tensor:
        assert self.hidden_states, "this model keeps no hidden states"
        hidden_states = torch.empty(len(slots), self.hidden_states.width, dtype=torch.bfloat16)

        def exchange() -> None:
            self._send(RankCommand(read_hidden_states=SlotList(slots=slots)))
            self._link.receive_tensors({0: hidden_states.view(torch.uint8)})

        if slots:
            self._rank_client.call(exchange)
        return hidden_states

    def read_blocks(self, blocks: Sequence[int]) -> torch.Tensor:
        self._prepare_read(blocks)
        data = torch.empty(len(blocks), self.block_bytes, dtype=torch.uint8)
        for piece in self._pieces(blocks, PIECE_BYTES):
            self._agents.download(blocks[piece], data[piece])
        return data

    def stage_blocks(self, blocks: Sequence[int]) -> Buffers:
        self._prepare_read(blocks)
        return self._agents.read(blocks)

    def open_link(self, transport: str, role: int) -> RankLink:
        return RankLink(self._agents, transport, role)

    def write_blocks(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        if data.shape != (len(blocks), self.block_bytes) or data.dtype != torch.uint8:
            raise ValueError("the data must have one row of block_bytes for each block")
        self._check_blocks(blocks)
        for piece in self._pieces(blocks, _WRITTEN_BYTES):
            self._rank_client.call(partial(self._write, blocks[piece], data[piece]))

    def _install(self, installation: Installation) -> None:
        self._rank_client.call(partial(self._send, RankCommand(install=installation)))

    def _check_blocks(self, blocks: Sequence[int]) -> None:
        # Checked here, because an error in a rank ends them all.
        if not all(0 <= block < self.blocks for block in blocks):
            raise IndexError("no such KV block")

    def _prepare_read(self, blocks: Sequence[int]) -> None:
        self._check_blocks(blocks)
        unsent = self._unsent.copy()
        moved = {slot // BLOCK_SIZE for one in unsent for slot in (*one.targets, *one.window_targets)}
        # Only the ranks still know which blocks a path's state goes to.
        if not moved.isdisjoint(blocks) or any(one.state_paths for one in unsent):
            self._rank_client.call(partial(self._send, RankCommand()))

    def _pieces(self, blocks: Sequence[int], size: int) -> list[slice]:
        count = max(1, size // self.block_bytes)
        return [slice(first, first + count) for first in range(0, len(blocks), count)]

    def _write(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        self._send(RankCommand(write_blocks=BlockList(blocks=blocks)))
        self._link.send_tensors(dict(enumerate(torch.split(data, self._shard_bytes, dim=1))))

    def _send(self, command: RankCommand, for_rank_0: RankStep | None = None) -> None:
        # Counted first, so that a reader who finds nothing unsent has the agents wait for this command.
        self._progress += 1
        while self._unsent:
            command.commits.append(self._unsent.popleft())
        messages = dict.fromkeys(range(len(self.ranks)), command.SerializeToString())
        if for_rank_0 is not None:
            command.step.MergeFrom(for_rank_0)
            messages[0] = command.SerializeToString()
        self._link.send(messages)


@contextmanager
def start_ranks(plan: Plan, progress: Progress | None = None) -> Iterator[ParallelModel]:
    """Runs a model on ranks for as long as the context lasts."""
    config = ModelConfig.read(Path(plan.folder))
    config.check_ranks(plan.size)
    if plan.budget:
        plan.budget.check(config, hidden_states=plan.hidden_states is not None)
    with ExitStack() as stack:
        launch = stack.enter_context(closing(Launch(plan, progress)))
        rank_clients = [stack.enter_context(closing(RankClient(launch))) for _ in ("steps", "agents")]
        # First of all, so that no client is left waiting for a rank.
        stack.callback(launch.fail, "the ranks were shut down")
        yield ParallelModel(plan, launch, *rank_clients)
