"""The `cpu` back end: bfloat16 or int8 weights, float32 sums, a bfloat16 KV cache."""

import platform
from collections.abc import Sequence

import numpy as np
import torch

from foredraft.errors import SetupError
from foredraft_engine.backends.cpu import _native
from foredraft_engine.backends.cpu.recorder import Recorder
from foredraft_engine.backends.interface import Forward, Ranks
from foredraft_engine.config import ModelConfig
from foredraft_engine.quantised import Quantised, Weight
from foredraft_engine.sampling import Choice, Draw
from foredraft_engine.step import Segment

# Part of the fingerprint: raise it when a change to the kernels can change a bit of any result.
_KERNEL_VERSION = 1


def kernel_paths() -> list[str]:
    """The paths that this CPU can run, fastest first."""
    return _native.kernel_paths()


class CpuBackend:
    device = torch.device("cpu")

    def __init__(
        self,
        path: str | None = None,
        threads: int = 1,
        *,
        int8: bool = False,
        kv_int8: bool = False,
        many_streams: bool | None = None,
    ) -> None:
        paths = kernel_paths()
        path = path or paths[0]
        if path not in paths:
            raise SetupError(f"this CPU cannot run the kernels {path!r}; it can run {', '.join(paths)}")
        if kv_int8:
            raise SetupError("the cpu back end has no 8-bit KV cache")
        if many_streams is None:
            many_streams = _native.prefers_many_streams()
        self._device = _native.Device(path, threads, many_streams)
        self._multiplier = _native.Multiplier(self._device)
        self._format = _native.Format.int8 if int8 else _native.Format.bfloat16
        self.identity = f"cpu {platform.machine()} {path} v{_KERNEL_VERSION} {self._format.name}"

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None) -> _native.Matrix:
        bits = _floats(weight).to(torch.bfloat16).contiguous().view(torch.uint16).numpy()
        return _native.Matrix(self._device, bits, self._format, [] if bias is None else bias.tolist())

    def gated_matrix(self, gate: Weight, up: Weight) -> _native.Matrix:
        # Each panel gets some gate columns and the matching up columns.
        padding = (0, 0, 0, -gate.shape[0] % _native.PANEL)
        halves = [
            torch.nn.functional.pad(half, padding).view(-1, _native.PANEL // 2, half.shape[1])
            for half in (_floats(gate), _floats(up))
        ]
        return self.matrix(torch.cat(halves, dim=1).flatten(0, 1))

    def multiply(self, rows: torch.Tensor, matrix: _native.Matrix) -> torch.Tensor:
        outputs = matrix.outputs
        padded = np.empty((rows.shape[0], outputs + -outputs % _native.PANEL), dtype=np.float32)
        self._multiplier.multiply(rows.contiguous().numpy(), matrix, padded)
        return torch.from_numpy(np.ascontiguousarray(padded[:, :outputs]))

    def compile(
        self, forward: Forward[_native.Matrix], config: ModelConfig, blocks: int, ranks: Ranks | None = None
    ) -> "CpuExecutable":
        return CpuExecutable(self._device, forward, config, blocks, ranks)

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[Choice]:
        choices = self._device.sample(logits.numpy(), [_to_native(draw) for draw in draws])
        return [Choice(one.token, one.logprob, one.top_logprobs, one.guesses) for one in choices]


class CpuExecutable:
    def __init__(
        self,
        device: _native.Device,
        forward: Forward[_native.Matrix],
        config: ModelConfig,
        blocks: int,
        ranks: Ranks | None,
    ) -> None:
        self._ranks = ranks
        self._vocab_size = config.vocab_size
        self._slot_shape = (config.layers, config.kv_heads, 2, config.head_dim)
        self._cache = _native.KvCache(config.layers, blocks, config.kv_heads, config.head_dim)
        self.block_bytes = self._cache.page_bytes
        self.device = torch.device("cpu")
        self._program = _native.Program(device, self._cache, config.rope.frequencies, config.rope.scale)
        recorder = Recorder(self._program, config, ranks)
        self._logits = forward(recorder).index
        self._pauses = recorder.pauses
        self._taps = recorder.taps

    def run(self, segments: Sequence[Segment]) -> torch.Tensor:
        native = [
            _native.Segment(one.tokens, one.parents, one.blocks, one.start, one.position, one.outputs)
            for one in segments
        ]
        logits = self._program.run(native, self._logits)
        if not self._ranks:
            return torch.from_numpy(logits)
        for pause in self._pauses:
            partial = self._view(pause.partial)
            total = self._ranks.sum(partial)
            if pause.residual is None:
                partial.copy_(total)
            else:
                self._view(pause.residual).add_(total)
            logits = self._program.resume(self._logits)
        return self._ranks.join(torch.from_numpy(logits))[:, : self._vocab_size]

    def taps(self) -> list[torch.Tensor]:
        return [self._view(register) for register in self._taps]

    def _view(self, register: int) -> torch.Tensor:
        return torch.from_numpy(self._program.view(register))

    def read_blocks(self, blocks: Sequence[int]) -> torch.Tensor:
        data = torch.empty(len(blocks), self.block_bytes, dtype=torch.uint8)
        self._cache.read_pages(blocks, data.numpy())
        return data

    def write_blocks(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        self._cache.write_pages(blocks, data.numpy())

    def copy_slot(self, source: int, target: int) -> None:
        self._cache.copy_slot(source, target)

    def read_keys(self, layer: int, blocks: Sequence[int], count: int) -> torch.Tensor:
        _, heads, _, head_dim = self._slot_shape
        keys = torch.empty(heads, count, head_dim, dtype=torch.float32)
        self._cache.read_keys(layer, blocks, keys.numpy())
        return keys

    def gather_slots(
        self, layer: int, source: Sequence[int], kept: torch.Tensor, target: Sequence[int]
    ) -> None:
        self._cache.gather_slots(layer, source, kept.contiguous().numpy(), target)

    def read_slot(self, slot: int) -> torch.Tensor:
        stored = bytearray(self._cache.read_slot(slot))
        return torch.frombuffer(stored, dtype=torch.bfloat16).view(self._slot_shape)


def _floats(weight: Weight) -> torch.Tensor:
    return weight.dequantise() if isinstance(weight, Quantised) else weight


def _to_native(draw: Draw) -> _native.Draw:
    rules = draw.transcript.rules
    return _native.Draw(
        draw.row,
        rules.temperature,
        rules.top_k,
        rules.top_p,
        rules.min_p,
        rules.seed,
        draw.index,
        rules.repetition_penalty,
        rules.presence_penalty,
        rules.frequency_penalty,
        draw.history,
        draw.transcript.prompt_length,
        draw.bias,
        -1 if draw.logprobs is None else draw.logprobs,
        draw.guesses,
        draw.allowed,
    )
