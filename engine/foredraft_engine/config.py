"""Reads a checkpoint's config.json, and refuses what the engine does not implement."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from foredraft.errors import SetupError
from foredraft.model_files import read_json

# Options that would change the mathematics, with the one value that is implemented.
_ONLY_VALUES: dict[str, Any] = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "sliding_window": None,
    "rope_type": "default",
    "partial_rotary_factor": 1.0,
}
_MAX_HEAD_DIM = 256
_BFLOAT16_BYTES = 2
# `models.FAMILIES` implements them. They are named here so that checking a config needs no torch.
ARCHITECTURES = ("LlamaForCausalLM",)


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    norm_epsilon: float
    rope_theta: float
    tied_embeddings: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        raw = read_json(path)
        architecture = (raw.get("architectures") or [raw.get("model_type")])[0]
        if architecture not in ARCHITECTURES:
            raise SetupError(
                f"unsupported architecture {architecture} in {path}; supported: {', '.join(ARCHITECTURES)}",
                reason="UNSUPPORTED_ARCHITECTURE",
            )
        # Older configs keep RoPE's settings in `rope_scaling`, and name its kind `type`.
        rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        raw = {key: value for key, value in (raw | rope).items() if value is not None}
        raw.setdefault("rope_type", rope.get("type", "default"))
        for option, value in _ONLY_VALUES.items():
            if raw.get(option, value) != value:
                raise SetupError(
                    f"unsupported option in {path}: {option} is {raw[option]!r}, "
                    f"and only {value!r} is implemented",
                    reason="UNSUPPORTED_OPTION",
                )

        def positive(key: str, default: float | None = None) -> Any:
            value = raw.get(key, default)
            if not isinstance(value, (int, float) if isinstance(default, float) else int) or not value > 0:
                raise SetupError(f"{key} in {path} must be a positive number, got {value!r}")
            return value

        heads = positive("num_attention_heads")
        config = cls(
            architecture=architecture,
            vocab_size=positive("vocab_size"),
            hidden_size=positive("hidden_size"),
            intermediate_size=positive("intermediate_size"),
            layers=positive("num_hidden_layers"),
            heads=heads,
            kv_heads=positive("num_key_value_heads", heads),
            head_dim=positive("head_dim", positive("hidden_size") // heads),
            context_length=positive("max_position_embeddings", 2048),
            norm_epsilon=float(positive("rms_norm_eps", 1e-6)),
            rope_theta=float(positive("rope_theta", 10000.0)),
            tied_embeddings=bool(raw.get("tie_word_embeddings")),
        )
        if config.heads % config.kv_heads:
            raise SetupError(f"num_key_value_heads in {path} must divide num_attention_heads")
        if config.head_dim % 2 or config.head_dim > _MAX_HEAD_DIM:
            raise SetupError(f"head_dim in {path} must be even and at most {_MAX_HEAD_DIM}")
        return config

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * self.kv_heads * self.head_dim * 2 * _BFLOAT16_BYTES

    def rope_frequencies(self) -> list[float]:
        return [self.rope_theta ** (-at / self.head_dim) for at in range(0, self.head_dim, 2)]
