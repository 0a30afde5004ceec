"""What a family says about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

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
    """The `defaults` are what transformers assumes for options that a config.json leaves out."""

    architecture: str
    model_type: str
    defaults: Mapping[str, Any]
    read_attention: Callable[[Options], Attention]
