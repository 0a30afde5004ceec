"""Which back end to use, as plain data that another process can be handed. It needs no torch."""

from dataclasses import dataclass

# A verifier on a GPU: the most sequences at once, and the default for the most rows in a step.
GPU_MAX_RUNNING = 256
GPU_STEP_TOKENS = 2048
# The KV cache leaves a GPU working space for no more: a row of logits can take 0.6 MB, thrice over on ranks.
GPU_MAX_OUTPUTS = 1024


@dataclass(frozen=True)
class BackendChoice:
    """`name` is `cpu`, `cuda` or `reference`, and `device` is torch's name for one.

    With `int8`, weights that arrive as floats are quantised. With `kv_int8`, keys and values are.
    `expert_cache` is the share of a model's experts that is resident, or None for as many as fit.
    """

    name: str
    device: str = "cpu"
    threads: int = 1
    kernels: str | None = None
    int8: bool = False
    exact: bool = True
    kv_int8: bool = False
    expert_cache: float | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")
