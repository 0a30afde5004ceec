"""The back end at real models' shapes, on fake tensors: what it launches must compile, and fit each chip."""

import contextlib
import functools
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from foredraft.rules import SamplingRules
from foredraft_cli.doctor.random_model import QWEN3_8B, RandomModel
from foredraft_engine.backends.cuda import kernels
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.checks import attention, layers
from foredraft_engine.backends.cuda.checks.catalogue import KERNEL_CHECKS
from foredraft_engine.backends.cuda.checks.compare import Inputs, Mismatch
from foredraft_engine.config import ModelConfig
from foredraft_engine.sampling import Draw, Transcript
from foredraft_engine.step import Segment
from support.fake_gpu import fake_gpu, recording

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
QWEN2_SMALL = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
# The shape and the ranks.
MODELS = {
    "Qwen3-8B": (QWEN3_8B, 1),
    "Llama-3.1-70B": (LLAMA_70B, 4),
    "Qwen2.5-0.5B": (QWEN2_SMALL, 1),
    "tiny and odd": ({**QWEN2_SMALL, "vocab_size": 259, "hidden_size": 252, "intermediate_size": 1101}, 1),
    "wide heads": ({**QWEN2_SMALL, "head_dim": 256}, 1),
}
# The most that one thread block may have.
SHARED_KIB = {80: 163, 89: 99, 90: 227}


class FakeRanks:
    rank = 1

    def __init__(self, size):
        self.size = size

    def sum(self, partial):
        assert partial.dtype == torch.float32
        return partial.clone()

    def join(self, part):
        return torch.cat([part] * self.size, 1)


@functools.cache
def record(name, exact=True):
    """Returns the launches of starting up, those of serving afterwards, and the copies to the host."""
    shape, ranks = MODELS[name]
    config = ModelConfig.parse({**shape, "num_hidden_layers": 2})
    with fake_gpu() as gpu:
        backend = CudaBackend(gpu.where, exact=exact)
        model = RandomModel(
            config, backend, 500, torch.device("cpu"), FakeRanks(ranks) if ranks > 1 else None
        )
        starting, gpu.launches, gpu.downloads = gpu.launches, [], 0
        rules = SamplingRules(top_p=0.9, repetition_penalty=1.1)
        for rows, outputs in ((1, 1), (7, 7), (601, 3), (700, 150)):
            logits = model.executable.run([Segment([5] * rows, range(44), 0, 0, outputs)])
            assert logits.shape == (outputs, config.vocab_size)
            draws = [Draw(row, Transcript([5], 1, rules, b""), logprobs=row % 3) for row in range(outputs)]
            backend.start_sampling(logits, draws)
            for slot in range(outputs):
                model.executable.copy_slot(slot + 1, slot)
        model.executable.write_blocks([1, 2, 3], model.executable.read_blocks([4, 5, 6]).cpu())
    return set(starting), set(gpu.launches), gpu.downloads


def compiled(launches, capability):
    return {binary.hash: binary for binary in (launch.compile(capability) for launch in launches)}


@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize(
    "name",
    [
        name if "70B" in name or "8B" in name else pytest.param(name, marks=pytest.mark.full)
        for name in MODELS
    ],
)
def test_every_kernel_compiles_within_the_chips_shared_memory(name, capability):
    starting, serving, _ = record(name)
    binaries = compiled(starting, capability)
    assert compiled(serving, capability).keys() <= binaries.keys(), "a request would wait for the compiler"
    for binary in (binaries | compiled(record(name, exact=False)[0], capability)).values():
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_KIB[capability] * 1024, binary.name
        if binary.name in ("_matmul", "_attend"):
            # Bits can only be expected to agree between tiles that use one family of instructions.
            families = set(re.findall(r"\b(wgmma\.mma_async|mma\.sync)\S*\.bf16", binary.asm["ptx"]))
            assert families == {"wgmma.mma_async" if capability == 90 else "mma.sync"}
            assert "odd" in name or "cp.async" in binary.asm["ptx"], f"{binary.name} does not load ahead"


@pytest.mark.full
@pytest.mark.parametrize("name", KERNEL_CHECKS)
def test_the_doctors_own_launches_compile(name):
    host = SimpleNamespace(where=torch.device("cpu"), launches=[])
    # Nothing runs, so the results are arbitrary.
    lenient = {"require_close": lambda *_: 0, "require_same_bits": lambda *_: None}
    with (
        recording(host),
        mock.patch.multiple(attention, **lenient),
        mock.patch.multiple(layers, **lenient),
        contextlib.suppress(Mismatch, ValueError, OverflowError, IndexError),
    ):
        KERNEL_CHECKS[name](Inputs(host.where))
    binaries = compiled(set(host.launches), 89).values()
    assert 0 <= max(binary.metadata.shared for binary in binaries) <= SHARED_KIB[89] * 1024


def test_no_kernel_goes_uncompiled():
    launched = {
        launch.kernel.__name__ for exact in (True, False) for launch in record("Llama-3.1-70B", exact)[0]
    }
    sources = [path.read_text() for path in Path(kernels.__file__).parent.glob("*.py")]
    assert launched == {
        name for source in sources for name in re.findall(r"^ +(_\w+)\[[^\]]+\]\(", source, re.M)
    }


def test_sums_that_the_compiler_orders_have_one_binary_for_every_step():
    starting, serving, _ = record("Qwen3-8B")
    names = [binary.name for binary in compiled(starting | serving, 90).values()]
    for name in ("_attend", "_merge_parts", "_rotate_and_store", "_find_cutoff", "_rank_chunks", "_choose"):
        assert names.count(name) == 1
    # The first layer's has no residual.
    assert names.count("_add_norm") == 2


def test_a_step_makes_one_copy_to_the_host():
    assert record("Qwen3-8B")[2] == 4
