"""What a family says about itself."""

from collections.abc import Callable
from dataclasses import dataclass

from foredraft_engine.options import Options


@dataclass(frozen=True)
class Attention:
    """How a model's attention differs from the plainest.

    Attributes:
        head_norms: Whether each query and key head passes an RMS norm before RoPE.
        windows: For each layer, how many keys a row sees at most, its own included, or None for all.
            Empty if no layer has a window.
    """

    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False
    windows: tuple[int | None, ...] = ()


@dataclass(frozen=True)
class Family:
    """One architecture that the decoder runs.

    Attributes:
        read_attention: Takes the config as transformers has completed it.
        harmless_tensors: Patterns for the names of tensors that a checkpoint may hold, and nothing reads.
    """

    architecture: str
    model_type: str
    read_attention: Callable[[Options], Attention]
    # Older releases of transformers saved RoPE's tables, which follow from the config.
    harmless_tensors: tuple[str, ...] = (
        "*.rotary_emb.inv_freq",
        "*.rotary_emb.cos_cached",
        "*.rotary_emb.sin_cached",
    )
