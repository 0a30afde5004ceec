"""Checks the device that this machine would serve on: a GPU if there is one, and otherwise the CPU."""

import importlib.util
import os
import shutil
from functools import partial
from typing import Any

import torch

from foredraft_cli.doctor.findings import Check, CheckResult, Status
from foredraft_cli.doctor.random_model import QWEN3_8B, RandomModel, median_seconds, memory_speed
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.interface import Backend
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.machine import count_cores, memory_bytes

_CPU = torch.device("cpu")
_TINY = {
    **QWEN3_8B,
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 1100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# Rounding activations to bfloat16 costs about a hundredth. Rounding them to bytes, as a CPU does for int8
# weights, costs more.
_ALLOWED_ERROR = 0.03
_SLOW_SHARE = 0.6


class Machine:
    def __init__(self, gpu: int | None) -> None:
        has_gpu = gpu is not None or torch.cuda.is_available()
        self.device = torch.device("cuda", gpu or 0) if has_gpu else _CPU
        self._simulated = not has_gpu and os.environ.get("TRITON_INTERPRET") == "1"
        self._uses_triton = has_gpu or self._simulated

    def check_device(self) -> CheckResult:
        identity = self._backend().identity
        if self.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self.device)
            name, count = torch.cuda.get_device_name(self.device), torch.cuda.device_count()
            return Status.ok, (
                f"{name} ({self.device} of {count}), "
                f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free, CUDA {torch.version.cuda}; {identity}"
            )
        found = f"no GPU; {count_cores()} cores, {memory_bytes() / 1e9:.1f} GB; {identity}"
        if shutil.which("nvidia-smi"):
            cause = "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "it lacks CUDA"
            return (
                Status.warning,
                f"{found}. nvidia-smi is here, but torch {torch.__version__} sees no GPU: {cause}",
            )
        return Status.ok, found

    def kernel_checks(self) -> dict[str, Check]:
        if not self._uses_triton:
            return {"kernels": lambda: (Status.skipped, "no GPU; TRITON_INTERPRET=1 simulates one")}
        if not importlib.util.find_spec("triton"):
            return {"kernels": lambda: (Status.failed, "Triton is not installed")}
        from foredraft_cli.doctor.hybrids import SMALL_HYBRID, check_hybrid
        from foredraft_cli.doctor.mixtures import SMALL_MIXTURES, check_mixture
        from foredraft_engine.backends.cuda.checks.catalogue import KERNEL_CHECKS
        from foredraft_engine.backends.cuda.checks.compare import Inputs
        from foredraft_engine.backends.cuda.device import open_device

        def run(name: str) -> CheckResult:
            with open_device(self.device).queue():
                return Status.ok, KERNEL_CHECKS[name](Inputs(self.device))

        def run_mixture(name: str) -> CheckResult:
            return Status.ok, check_mixture(SMALL_MIXTURES[name], self.device)

        kernels: dict[str, Check] = {name: partial(run, name) for name in KERNEL_CHECKS}
        kernels["model-qwen3.5"] = lambda: (Status.ok, check_hybrid(SMALL_HYBRID, self.device))
        return kernels | {f"model-{name}": partial(run_mixture, name) for name in SMALL_MIXTURES}

    def check_model(self, *, int8: bool = False) -> CheckResult:
        """Whole steps, through graphs on a GPU: against the reference, and a tree against plain decoding.

        With `int8`, both the weights and the KV cache are quantised.
        """
        config, context = ModelConfig.parse(_TINY), 13 if self._simulated else 253
        ours, exact = (
            RandomModel(config, one, context, _CPU)
            for one in (self._backend(int8=int8), ReferenceBackend(int8=int8, kv_int8=int8))
        )
        tree = ours.blocks.segment([5, 6, 7, 8, 9, 10], context, 6, [-1, 0, 0, 1, 2, 4])
        logits, expected = ours.executable.run([tree]).to(_CPU, copy=True), exact.executable.run([tree])
        error = float((logits - expected).norm() / expected.norm())
        if not error < _ALLOWED_ERROR * (2 if int8 else 1):
            return Status.failed, f"the logits are off the reference's by {error:.2g} of their size"
        for at, row in enumerate((0, 2, 4, 5), start=context):
            alone = ours.executable.run([ours.blocks.segment([tree.tokens[row]], at, 1)])
            if not torch.equal(alone[0].cpu(), logits[row]):
                return Status.failed, f"row {row} of a tree has other bits than in plain decoding"
        return Status.ok, f"off the reference by {error:.1e}; a tree's rows have the bits of plain decoding"

    def check_speed(self) -> CheckResult:
        if self._simulated:
            return Status.skipped, "the interpreter's speed means nothing"
        if self.device.type == "cuda":
            backend, context = self._backend(), 1024
            torch.cuda.empty_cache()
            whole, free = ModelConfig.parse(QWEN3_8B), torch.cuda.mem_get_info(self.device)[0]
            layers = max(1, min(whole.layers, whole.layers * free // (3 * whole.weight_bytes())))
            config = ModelConfig.parse({**QWEN3_8B, "num_hidden_layers": layers})
            speed = memory_speed(self.device)
        else:
            config = ModelConfig.parse({**QWEN3_8B, "num_hidden_layers": 1, "vocab_size": 4096})
            torch.set_num_threads(count_cores())
            speed, context = memory_speed(_CPU), 16
            backend = self._backend()
        model = RandomModel(config, backend, context, self.device)
        one, many = (median_seconds(partial(model.step, rows), 15) for rows in (1, 16))
        share = model.step_bytes / one / speed
        return Status.ok if share >= _SLOW_SHARE else Status.warning, (
            f"a step over {model.step_bytes / 1e9:.1f} GB takes {one * 1e3:.2f} ms, {share:.0%} of the "
            f"memory's {speed / 1e9:.0f} GB/s; 16 rows cost {many / one:.2f}x"
        )

    def _backend(self, *, int8: bool = False) -> Backend[Any]:
        # Idle torch threads would spin against the kernels' own.
        torch.set_num_threads(1)
        if not self._uses_triton:
            return CpuBackend(threads=count_cores(), int8=int8, kv_int8=int8)
        from foredraft_engine.backends.cuda.backend import CudaBackend

        return CudaBackend(self.device, int8=int8, kv_int8=int8)
