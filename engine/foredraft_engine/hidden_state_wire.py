"""What a verifier and a remote drafter agree on, so that hidden states can pass between them."""

import hashlib
from pathlib import Path

import torch

from foredraft.errors import SetupError
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.models.loader import open_checkpoint
from foredraft_engine.tying import EMBEDDING_WEIGHT
from foredraft_proto.internal.drafter_pb2 import HiddenStateFormat

HIDDEN_STATE_MISMATCH = "HIDDEN_STATE_MISMATCH"
MAX_CHUNK_BYTES = 16 << 20
# The most prefetched bytes on one stream that are not yet acknowledged. They fit in one gRPC message.
MAX_BYTES_IN_FLIGHT = 24 << 20
_EMBEDDING_ROWS = 1024


def _digest_fusion(spec: HiddenStateSpec, hidden: int) -> str:
    if not spec.folder:
        return hashlib.sha256().hexdigest()
    fusion, layer_count = Checkpoint(Path(spec.folder)), len(spec.layers)
    fusion.read("fc.weight", spec.width, layer_count * hidden)
    if spec.norm == "joint":
        fusion.read("input_norm.weight", layer_count * hidden)
    elif spec.norm == "each":
        for index in range(layer_count):
            fusion.read(f"fc_norm.{index}.weight", hidden)
    return fusion.digest


def read_hidden_state_format(spec: HiddenStateSpec, target_folder: Path) -> HiddenStateFormat:
    """Of the target it reads only the embedding, which a drafter has too."""
    config = ModelConfig.read(target_folder)
    hidden = config.hidden_size
    embedding = open_checkpoint(target_folder, config).read(
        EMBEDDING_WEIGHT, config.vocab_size, hidden, rows=range(_EMBEDDING_ROWS)
    )
    target = hashlib.sha256(f"{config.layers} {hidden} {config.vocab_size}".encode())
    target.update(to_bytes(embedding.to(torch.bfloat16)))
    return HiddenStateFormat(
        width=spec.width, layers=spec.layers, fusion=_digest_fusion(spec, hidden), target=target.hexdigest()
    )


def check_hidden_state_format(needed: HiddenStateFormat, offered: HiddenStateFormat) -> None:
    if not offered.width:
        cause = "keeps none: start it with --features-for and this drafter's model"
    elif offered.target != needed.target:
        cause = (
            "serves another target than this drafter's --target. Without that flag a model stands for its "
            "own MTP head, unless --no-mtp is given"
        )
    elif offered.layers != needed.layers:
        cause = (
            f"captures layers {offered.layers[:64]} where {needed.layers} are needed: see its --features-for"
        )
    elif (offered.fusion, offered.width) != (needed.fusion, needed.width):
        cause = "fuses them with another drafter's fc weights: see its --features-for"
    else:
        return
    raise SetupError(
        f"the drafter reads the target's hidden states, and the verifier {cause}",
        reason=HIDDEN_STATE_MISMATCH,
    )


def row_bytes(state_format: HiddenStateFormat) -> int:
    return state_format.width * torch.bfloat16.itemsize


def to_bytes(hidden_states: torch.Tensor) -> bytes:
    return hidden_states.cpu().view(torch.uint8).numpy().tobytes()


def from_bytes(data: bytes, width: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.bfloat16).view(-1, width)
