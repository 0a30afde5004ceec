"""Every kernel check, by name."""

from collections.abc import Callable

from foredraft_engine.backends.cuda.checks import attention, layers, sampling
from foredraft_engine.backends.cuda.checks.compare import Inputs

KERNEL_CHECKS: dict[str, Callable[[Inputs], str]] = {
    "matmul": layers.check_products,
    "norm": layers.check_norm,
    "rope": attention.check_rope,
    "attention": attention.check_attention,
    "copies": attention.check_copies,
    "noise": sampling.check_noise,
    "sampling": sampling.check_sampling,
    "matmul-invariance": layers.check_product_invariance,
    "attention-invariance": attention.check_attention_invariance,
    "sampling-invariance": sampling.check_sampling_invariance,
}
