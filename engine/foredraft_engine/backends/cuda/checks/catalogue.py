"""Every kernel check, by name."""

from collections.abc import Callable
from functools import partial

from foredraft_engine.backends.cuda.checks import (
    attention,
    blocks,
    delta,
    experts,
    layers,
    lora,
    quantised,
    sampling,
)
from foredraft_engine.backends.cuda.checks.compare import Inputs

KERNEL_CHECKS: dict[str, Callable[[Inputs], str]] = {
    "matmul": layers.check_products,
    "norm": layers.check_norm,
    "activations": layers.check_activations,
    "rope": attention.check_rope,
    "attention": attention.check_attention,
    "blocks": blocks.check_blocks,
    "copies": attention.check_copies,
    "noise": sampling.check_noise,
    "sampling": sampling.check_sampling,
    "matmul-invariance": layers.check_product_invariance,
    "attention-invariance": attention.check_attention_invariance,
    "sampling-invariance": sampling.check_sampling_invariance,
    "quantised-matmul": quantised.check_products,
    "quantised-embedding": quantised.check_embedding,
    "quantised-invariance": quantised.check_product_invariance,
    "lora": lora.check_products,
    "lora-invariance": lora.check_invariance,
    "experts": experts.check_experts,
    "experts-invariance": experts.check_invariance,
    "expert-cache-invariance": experts.check_cache,
    "gated-delta": delta.check_recurrence,
    "gated-delta-invariance": delta.check_invariance,
    "kv-int8-rope": partial(attention.check_rope, int8=True),
    "kv-int8-attention": partial(attention.check_attention, int8=True),
    "kv-int8-invariance": partial(attention.check_attention_invariance, int8=True),
}
