"""Which of a target's hidden states a drafter reads. It needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foredraft.errors import SetupError
from foredraft.model_files import read_json
from foredraft_engine.config import ModelConfig
from foredraft_engine.options import Options

_BFLOAT16_BYTES = 2
_EAGLE_NAMES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Speculator", "Eagle3DraftModel")

Kind = Literal["dflash", "eagle3"]


@dataclass(frozen=True)
class FeatureSpec:
    """How a token's taps become one vector, its feature.

    Attributes:
        layers: The taps are the residual streams that enter these layers. The last number allowed, the count
            of layers, is the stream that leaves the last one.
        folder: The checkpoint whose `fc` fuses the taps. Without one they lie side by side.
        norm: Whether an RMS norm comes first, over all taps together or over each.
    """

    layers: tuple[int, ...]
    width: int
    folder: str | None = None
    norm: Literal["none", "joint", "each"] = "none"
    epsilon: float = 1e-6

    @property
    def bytes_per_token(self) -> int:
        return self.width * _BFLOAT16_BYTES


def drafter_kind(folder: Path) -> Kind | None:
    """None stands for an ordinary model."""
    raw = read_json(folder / "config.json")
    names, speculator = str(raw.get("architectures")), raw.get("speculators_model_type")
    if speculator in ("dflash", "dflash2") or "DFlash" in names or "dflash_config" in raw:
        return "dflash"
    if speculator == "eagle3" or any(name in names for name in _EAGLE_NAMES) or "draft_vocab_size" in raw:
        return "eagle3"
    if speculator:
        raise SetupError(
            f"unsupported speculators_model_type {speculator!r} in {folder}; supported: dflash, eagle3",
            reason="UNSUPPORTED_ARCHITECTURE",
        )
    return None


def read_feature_spec(folder: Path, target: ModelConfig) -> FeatureSpec | None:
    """What the drafter in `folder` needs of its target. An ordinary model needs nothing."""
    kind = drafter_kind(folder)
    if kind is None:
        return None
    path = folder / "config.json"
    raw = read_json(path)
    options = Options(raw | raw.get("transformer_layer_config", {}) | raw.get("dflash_config", {}), str(path))
    layers = _dflash_taps(options, target) if kind == "dflash" else _eagle_taps(options, target)
    joint, each = options.flag("norm_before_fc"), options.flag("fc_norm")
    return FeatureSpec(
        tuple(layers),
        options.integer("hidden_size"),
        str(folder.resolve()),
        "joint" if joint else "each" if each else "none",
        options.number("rms_norm_eps", 1e-6),
    )


def _dflash_taps(options: Options, target: ModelConfig) -> list[int]:
    if entering := options.values.get("aux_hidden_state_layer_ids"):
        return list(entering)
    if leaving := options.values.get("target_layer_ids"):
        return [layer + 1 for layer in leaving]
    count = options.integer("num_hidden_layers")
    if count == 1:
        return [target.layers // 2 + 1]
    return [round(1 + index * (target.layers - 4) / (count - 1)) + 1 for index in range(count)]


def _eagle_taps(options: Options, target: ModelConfig) -> list[int]:
    if entering := options.values.get("eagle_aux_hidden_state_layer_ids"):
        return list(entering)
    if leaving := options.values.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids"):
        return [layer + 1 for layer in leaving]
    return [2, target.layers // 2, target.layers - 3]
