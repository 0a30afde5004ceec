"""What training reads from the target's files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch.nn import functional

from foredraft_engine.config import ModelConfig
from foredraft_engine.models.builder import Builder
from foredraft_engine.models.loader import open_checkpoint
from foredraft_engine.shard import Shard

_CAPTURED_LAYERS = 5


def choose_captured_layers(config: ModelConfig) -> tuple[int, ...]:
    """The layers whose outputs the drafter reads: spread from the first to the last but one.

    Not the last, because transformers hands other runtimes its output with the final norm applied.
    """
    last = max(config.layers - 2, 0)
    return tuple(sorted({round(index * last / (_CAPTURED_LAYERS - 1)) for index in range(_CAPTURED_LAYERS)}))


def engine_captured_layers(config: ModelConfig) -> tuple[int, ...]:
    """Those layers as a `HiddenStateSpec` numbers them, then the final stream, for the target's logits."""
    return (*(layer + 1 for layer in choose_captured_layers(config)), config.layers)


def digest_files(folder: Path) -> str:
    """Unlike a fingerprint, it is the same on every back end."""
    total = hashlib.sha256()
    for path in [folder / "config.json", *sorted(folder.glob("model*.safetensors"))]:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:16]


@dataclass(frozen=True)
class TargetTables:
    """The target's weights that a drafter shares, as the engine holds them: the tables in bfloat16.

    A drafter takes the embedding and the head unscaled. `final_norm` includes the logits' scale.
    """

    embedding: torch.Tensor
    head: torch.Tensor
    final_norm: torch.Tensor
    epsilon: float
    logit_cap: float | None = None

    @classmethod
    def read(cls, folder: Path, config: ModelConfig, device: torch.device) -> Self:
        checkpoint = open_checkpoint(folder, config)
        family = config.family(Builder(config.options, Shard(), tied=config.tied_embeddings))

        def table(name: str) -> torch.Tensor:
            stored = checkpoint.read(f"{name}.weight", config.vocab_size, config.hidden_size)
            return stored.to(device, torch.bfloat16)

        embedding = table("model.embed_tokens")
        norm = checkpoint.read("model.norm.weight", config.hidden_size).to(device, torch.float32)
        gain = (norm + family.gain_offset) * family.logit_scale
        head = embedding if config.tied_embeddings else table("lm_head")
        return cls(embedding, head, gain, config.norm_epsilon, family.logit_cap)

    def logits(self, stream: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
        """The target's own, from its final residual stream, for some rows of its head in float32."""
        normed = functional.rms_norm(stream.float(), stream.shape[-1:], self.final_norm, self.epsilon)
        logits, cap = functional.linear(normed, head), self.logit_cap
        return cap * torch.tanh(logits / cap) if cap else logits

    def embedding_sha256(self) -> str:
        return hashlib.sha256(self.embedding.cpu().contiguous().view(torch.uint8).numpy().data).hexdigest()
