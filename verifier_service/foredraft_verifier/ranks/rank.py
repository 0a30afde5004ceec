"""One rank: it loads its shard, then does as the verifier says. It decides nothing, so it cannot diverge."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import safetensors.torch
import torch

from foredraft_common.hosts import is_loopback
from foredraft_engine.backends import factory
from foredraft_engine.backends.expert_share import with_expert_share
from foredraft_engine.config import ModelConfig
from foredraft_engine.lora import Pair
from foredraft_engine.machine import count_cores
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SamplingBatch
from foredraft_engine.step import Commit, Step
from foredraft_proto.internal.ranks_pb2 import RankCommand, RankStep
from foredraft_verifier.ranks import groups
from foredraft_verifier.ranks.agent import TransferAgent
from foredraft_verifier.ranks.collectives import Collectives
from foredraft_verifier.ranks.link import Link
from foredraft_verifier.ranks.plan import EXPERT_COUNTS, Plan, RankInfo


class Rank:
    """The methods are called in the order in which they stand. At most one rank opens a store."""

    def __init__(self, plan: Plan, index: int, host: str) -> None:
        self.progress = (0, 1)
        self._plan = plan
        self._index = index
        self._host = host
        # A Ray on loopback is on the verifier's machine, which other pods reach by another address.
        self._link_host = plan.link_host if is_loopback(host) else host
        self._verifier = plan.size
        self._agent_thread: Future[NoReturn] | None = None

    def open_store(self) -> str:
        self._store_server, address = groups.open_store(self._host)
        return address

    def join(self, store_address: str, ranks_here: int) -> int:
        """Meets the other ranks. Returns the number of KV blocks that this one can hold."""
        plan = self._plan
        threads = plan.threads // plan.size if plan.threads else count_cores() // ranks_here
        self._choice = replace(plan.backend, threads=max(1, threads))
        factory.check_backend(self._choice)
        device = torch.device(self._choice.device)
        self._store_address = store_address
        store = groups.reach_store(store_address)
        # The first NCCL group sets the interface for the links too.
        host = self._link_host if device.type == "cuda" else self._host
        group = groups.join_group(store, "collectives", self._index, plan.size, host, device)
        self._collectives = Collectives(group)
        # NCCL connects on first use. Its buffers must exist before the free memory is measured.
        for count in (1, 1 << 18):
            self._collectives.sum(torch.zeros(1, count, device=device)).cpu()
        config = ModelConfig.read(Path(plan.folder))
        sizes: dict[str, Any] = {"ranks": plan.size, "ranks_here": ranks_here}
        sizes |= {"hidden_states": plan.hidden_states, "lora": plan.lora}
        self._choice = with_expert_share(config, self._choice, plan.kv_cache_tokens, **sizes)
        self._backend = factory.create_backend(self._choice)
        return factory.count_blocks(config, self._choice, plan.kv_cache_tokens, **sizes)

    def load(self, blocks: int) -> RankInfo:
        def report(done: int, total: int) -> None:
            self.progress = (done, total)

        plan = self._plan
        self._runner = Runner(
            Path(plan.folder),
            self._backend,
            blocks,
            report,
            self._collectives,
            hidden_states=plan.hidden_states,
            budget=plan.budget,
            lora=plan.lora,
        )
        return RankInfo(
            self._host,
            os.getpid(),
            self._backend.identity,
            self._choice.threads,
            self._runner.fingerprint,
            self._runner.storage.block_bytes,
            self._runner.on_gpu,
            self._runner.gpus[0],
            self._choice.expert_cache or 0,
        )

    def serve(self) -> NoReturn:
        address = (self._store_address, self._index, self._plan.size, self._host)
        link, agent = Link("steps", *address), TransferAgent(self._runner.storage, self._link_host)
        self._agent_thread = ThreadPoolExecutor(1, "transfer agent").submit(
            agent.serve, Link("agents", *address), self._verifier
        )
        while True:
            command = RankCommand.FromString(link.receive(self._verifier, idle=True))
            self._change_cache(link, agent, command)
            agent.advance()
            match command.WhichOneof("action"):
                case "step":
                    self._step(link, command.step)
                    agent.advance()
                case "load_adapter":
                    self._load_adapter(command.load_adapter, link.receive(self._verifier))
                case "read_hidden_states" if self._index == 0:
                    hidden_states = self._runner.read_hidden_states(list(command.read_hidden_states.slots))
                    link.send_tensors({self._verifier: hidden_states.view(torch.uint8)})

    def check(self) -> None:
        """Raises what ended the transfer agent, if anything has. Any thread may call it."""
        if self._agent_thread and self._agent_thread.done():
            self._agent_thread.result()

    def _change_cache(self, link: Link, agent: TransferAgent, command: RankCommand) -> None:
        for one in command.commits:
            lists = (one.sources, one.targets, one.window_sources, one.window_targets, one.state_paths)
            self._runner.commit(Commit(*map(list, lists)))
        match command.WhichOneof("action"):
            case "install":
                agent.install(command.install)
            case "write_blocks":
                blocks, storage = list(command.write_blocks.blocks), self._runner.storage
                data = torch.empty(len(blocks), storage.block_bytes, dtype=torch.uint8)
                link.receive_tensors({self._verifier: data})
                storage.write_blocks(blocks, data)
            case "compact":
                self._runner.compact(list(command.compact.blocks), command.compact.position)

    def _load_adapter(self, slot: int, shard: bytes) -> None:
        halves = safetensors.torch.load(shard)
        modules = {name.rpartition(".")[0] for name in halves}
        weights = {module: Pair(*(halves[f"{module}.{half}"] for half in Pair._fields)) for module in modules}
        self._runner.load_adapter(slot, self._runner.pack_adapter(weights))

    def _step(self, link: Link, message: RankStep) -> None:
        step = Step(np.frombuffer(message.step, np.int32))
        if self._index != 0:
            self._runner.forward(step)
        else:
            # A copy, because torch wants memory that it could write to.
            sampling = SamplingBatch(np.frombuffer(message.sampling, np.int32).copy(), message.samples)
            table = self._runner.execute(step, sampling).table
            link.send({self._verifier: EXPERT_COUNTS.pack(*self._runner.expert_counts()) + table.tobytes()})
