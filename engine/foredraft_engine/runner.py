"""A loaded model: steps in, tokens out."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Protocol

import torch

from foredraft_common.model_files import read_eos_token_ids, tokenizer_hash
from foredraft_engine.backends.interface import Backend, Collect, ExpertCounts, QueueingBackend, Ranks
from foredraft_engine.checkpoint import Progress, Tensors
from foredraft_engine.config import ModelConfig
from foredraft_engine.eviction.compactor import Compactor
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.hidden_state_store import Fusion, HiddenStateStore, LastHiddenStates
from foredraft_engine.kv_budget import KvBudget, longest_context
from foredraft_engine.lora import AdapterWeights, Lora
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.machine import return_freed_memory
from foredraft_engine.models.loader import Loader, open_checkpoint
from foredraft_engine.sampling import (
    NOISE_VERSION,
    SamplerOutputs,
    SamplingMetadata,
)
from foredraft_engine.step import Commit, Segment, Step
from foredraft_kv.groups import gpu_name
from foredraft_kv.storage import BlockStorage


class Model(Protocol):
    """What a service needs of a loaded model, be it in this process or spread over ranks."""

    config: ModelConfig
    blocks: int
    context_length: int
    tokenizer_hash: str
    eos_token_ids: frozenset[int]
    fingerprint: str
    on_gpu: bool
    # The `gpu_name` of each rank.
    gpus: Sequence[str]
    hidden_states: HiddenStateSpec | None
    budget: KvBudget | None
    lora: LoraLimits | None

    @property
    def storage(self) -> BlockStorage: ...

    def execute(
        self, segments: Iterable[Segment], sampler_inputs: Iterable[SamplingMetadata]
    ) -> SamplerOutputs: ...

    def start(self, segments: Iterable[Segment], sampler_inputs: Iterable[SamplingMetadata]) -> Collect:
        """Like `execute`, but returns at once. A GPU runs the step meanwhile, a CPU when it is collected."""

    def commit(self, commit: Commit) -> None:
        """Ends a step: closes up the kept nodes of its trees, and advances recurrent states along them."""

    def read_hidden_states(self, slots: Sequence[int]) -> torch.Tensor:
        """With `hidden_states`, returns those of some slots: a new bfloat16 `[slot, width]`."""

    def compact(self, blocks: Sequence[int], position: int) -> None:
        """With a `budget`, moves the best of a sequence's `limit` slots into its first `tokens` slots.

        `position` counts the tokens computed so far, evicted ones included.
        """

    def pack_adapter(self, weights: AdapterWeights) -> object:
        """With `lora`, does the slow part of loading an adapter, in host memory. Any thread may call it."""

    def load_adapter(self, slot: int, packed: object) -> None:
        """Puts it in a slot. No step that has been started and not collected may use that slot."""

    def expert_counts(self) -> ExpertCounts:
        """Those of the first rank's expert cache. Any thread may call it."""

    def problem(self) -> str:
        """Why it will never run a step again, or empty. Any thread may call it, and it does not block."""


def read_end_tokens(folder: Path, config: ModelConfig) -> frozenset[int]:
    return frozenset(token for token in read_eos_token_ids(folder) if 0 <= token < config.vocab_size)


class Runner:
    """Holds the weights and a KV cache of `blocks` blocks. One thread uses it at a time.

    With `ranks` it holds one shard of each, takes adapters as shards, and its fingerprint is that shard's.
    `tensors` stand in for the folder's weights.
    """

    def __init__(
        self,
        folder: Path,
        backend: Backend[Any],
        blocks: int,
        progress: Progress | None = None,
        ranks: Ranks | None = None,
        *,
        hidden_states: HiddenStateSpec | None = None,
        budget: KvBudget | None = None,
        tensors: Tensors | None = None,
        lora: LoraLimits | None = None,
    ) -> None:
        self.config = ModelConfig.read(folder)
        if hidden_states:
            self.config = self.config.with_full_cache()
        if self.config.recurrent and backend.kv_int8:
            self.config = self.config.with_int8_cache()
        self.blocks = blocks
        self.context_length = longest_context(self.config, blocks, budget)
        self.tokenizer_hash = tokenizer_hash(folder)
        self.eos_token_ids = read_end_tokens(folder, self.config)
        checkpoint = tensors or open_checkpoint(folder, self.config, progress)
        shard = self.config.shard(ranks.rank, ranks.size) if ranks else self.config.shard()
        self._compactor = None
        if budget:
            budget.check(self.config, hidden_states=hidden_states is not None)
            self._compactor = Compactor(budget, folder, self.config, shard)
        captured_layers = hidden_states.layers if hidden_states else ()
        if shard.rank:
            # Only rank 0 keeps hidden states. The other ranks still capture the last layer's output, because
            # that changes the rows that ranks exchange.
            hidden_states, captured_layers = (
                None,
                tuple(layer for layer in captured_layers if layer >= self.config.layers),
            )
        loader = Loader(self.config, shard, checkpoint, backend)
        model = loader.load()
        self.hidden_states = hidden_states
        self.budget = budget
        self.backend = backend
        self.embedding = model.embedding
        self.lora = lora
        self._targets = loader.lora_targets() if lora else []
        self.executable = backend.compile(
            partial(model.forward, captured=captured_layers),
            self.config.narrowed(shard),
            blocks,
            ranks,
            Lora(lora, self._targets) if lora else None,
        )
        self.on_gpu = self.executable.device.type == "cuda"
        self.gpus: Sequence[str] = [gpu_name(self.executable.device)]
        identity = {
            "weights": checkpoint.digest,
            "config": asdict(self.config),
            # Torch computes it, and may round otherwise on another host.
            "rope": [
                (rope.frequencies, rope.scale)
                for rope in dict.fromkeys(one.rope for one in self.config.attention)
            ],
            "tokenizer": self.tokenizer_hash,
            "eos": sorted(self.eos_token_ids),
            "backend": backend.identity,
            "shard": [shard.rank, shard.size],
            "noise": NOISE_VERSION,
            "grammars": next((one.version for one in distributions(name="llguidance")), None),
        }
        self._store: HiddenStateStore | LastHiddenStates | None = None
        if hidden_states and hidden_states.assistant_weights:
            self._store = LastHiddenStates(self.executable, hidden_states.width, blocks)
        elif hidden_states:
            fusion = Fusion(hidden_states, self.config.hidden_size, backend)
            self._store = HiddenStateStore(self.executable, fusion, hidden_states.width, blocks)
            # They change no text, but they are part of every block.
            identity["features"] = fusion.identity
        if self._compactor:
            identity["budget"] = self._compactor.identity
        return_freed_memory()
        self.fingerprint = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]

    @property
    def storage(self) -> BlockStorage:
        return self._store if isinstance(self._store, HiddenStateStore) else self.executable

    def expert_counts(self) -> ExpertCounts:
        return self.executable.expert_counts()

    def problem(self) -> str:
        return ""

    def pack_adapter(self, weights: AdapterWeights) -> object:
        return self.executable.pack_adapter([target.update(weights) for target in self._targets])

    def load_adapter(self, slot: int, packed: object) -> None:
        self.executable.load_adapter(slot, packed)

    def forward(self, segments: Iterable[Segment]) -> torch.Tensor:
        """Returns logits for the segments' outputs, in order, valid until the next call."""
        step = Step.of(segments)
        logits = self.executable.run(step)
        if self._store:
            self._store.record(step)
        return logits

    def read_hidden_states(self, slots: Sequence[int]) -> torch.Tensor:
        assert self._store, "this model keeps no hidden states"
        return self._store.read(slots)

    def commit(self, commit: Commit) -> None:
        if not commit:
            return
        if paths := commit.state_paths:
            self.executable.commit_states(paths)
        sources, targets = commit.sources, commit.targets
        for source, target in zip(sources, targets, strict=True):
            self.executable.copy_slot(source, target)
        for source, target in zip(commit.window_sources, commit.window_targets, strict=True):
            self.executable.copy_slot(source, target, True)
        if self._store and sources:
            self._store.move(sources, targets)

    def compact(self, blocks: Sequence[int], position: int) -> None:
        assert self._compactor, "this model has no budget"
        self._compactor.compact(self.executable, blocks, position)

    def execute(
        self, segments: Iterable[Segment], sampler_inputs: Iterable[SamplingMetadata]
    ) -> SamplerOutputs:
        return self.backend.sample(self.forward(segments), sampler_inputs)

    def start(self, segments: Iterable[Segment], sampler_inputs: Iterable[SamplingMetadata]) -> Collect:
        if isinstance(self.backend, QueueingBackend):
            return self.backend.start_sampling(self.forward(segments), sampler_inputs)
        return partial(self.execute, segments, sampler_inputs)
