import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PANEL: int
PAGE_TOKENS: int

def uniform_noise(seed: int, index: int, token: int, /) -> float: ...
def prefers_many_streams() -> bool: ...
def kernel_paths() -> list[str]: ...

class Format(enum.Enum):
    bfloat16 = ...
    int8 = ...

class Epilogue(enum.Enum):
    store = ...
    add = ...
    swiglu = ...

class Segment:
    def __init__(
        self,
        tokens: Sequence[int],
        parents: Sequence[int],
        pages: Sequence[int],
        start: int,
        position: int,
        outputs: int,
        /,
    ) -> None: ...

class Draw:
    def __init__(
        self,
        row: int,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        seed: int,
        index: int,
        repetition_penalty: float,
        presence_penalty: float,
        frequency_penalty: float,
        history: Sequence[int],
        prompt_length: int,
        bias: Sequence[tuple[int, float]],
        logprobs: int,
        guesses: int,
        /,
    ) -> None: ...

class Choice:
    token: int
    logprob: float
    top_logprobs: list[tuple[int, float]]
    guesses: list[tuple[int, float]]

class Device:
    def __init__(self, path: str, threads: int, many_streams: bool, /) -> None: ...
    def sample(self, logits: NDArray[np.float32], draws: Sequence[Draw], /) -> list[Choice]: ...

class Matrix:
    outputs: int
    inputs: int
    def __init__(self, device: Device, weights: NDArray[np.uint16], format: Format, /) -> None: ...

class KvCache:
    page_bytes: int
    def __init__(self, layers: int, pages: int, heads: int, head_dim: int, /) -> None: ...
    def read_pages(self, pages: Sequence[int], out: NDArray[np.uint8], /) -> None: ...
    def write_pages(self, pages: Sequence[int], data: NDArray[np.uint8], /) -> None: ...
    def copy_slot(self, source: int, target: int, /) -> None: ...
    def read_slot(self, slot: int, /) -> bytes: ...

class Program:
    def __init__(self, device: Device, cache: KvCache, rope_frequencies: Sequence[float], /) -> None: ...
    def add_register(self, width: int, /) -> int: ...
    def embed(self, table: Matrix, out: int, /) -> None: ...
    def rms_norm(self, source: int, weight: Sequence[float], epsilon: float, out: int, /) -> None: ...
    def matmul(self, source: int, matrix: Matrix, epilogue: Epilogue, out: int, /) -> None: ...
    def attention(self, qkv: int, layer: int, heads: int, out: int, /) -> None: ...
    def select_outputs(self, source: int, out: int, /) -> None: ...
    def run(self, segments: Sequence[Segment], result: int, /) -> NDArray[np.float32]: ...
