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
from foredraft_engine.backends.cuda.checks import attention, layers, quantised
from foredraft_engine.backends.cuda.checks.catalogue import KERNEL_CHECKS
from foredraft_engine.backends.cuda.checks.compare import Inputs, Mismatch
from foredraft_engine.config import ModelConfig
from foredraft_engine.quantised import Quantised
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
# Each large model once, on the chip with the least shared memory or with instructions of its own.
QUICK = {("Qwen3-8B", 89), ("Llama-3.1-70B", 90)}
_WAITS = "a request would wait for the compiler"


class FakeRanks:
    rank = 1

    def __init__(self, size):
        self.size = size

    def sum(self, partial):
        assert partial.dtype == torch.float32
        return partial.clone()

    def join(self, part):
        return torch.cat([part] * self.size, 1)


class MixedFormats(CudaBackend):
    """Takes the tables as int8, the MLP's first half as int4, and the rest as FP8."""

    def matrix(self, weight, bias=None):
        if len(weight) > 30000:
            return super().matrix(weight, bias)
        scales = torch.empty(len(weight), weight.shape[1] // 128)
        return super().matrix(Quantised("fp8", weight.to(torch.float8_e4m3fn), scales, 128), bias)

    def gated_matrix(self, gate, up):
        scales = torch.empty(len(gate), gate.shape[1] // 128)
        weight = Quantised("int4", gate.byte(), scales, 128, scales.byte())
        return super().gated_matrix(weight, weight)


@functools.cache
def record(name, exact=True, narrow=False):
    """Returns the launches of starting up, those of serving afterwards, and the copies to the host."""
    shape, ranks = MODELS[name]
    config = ModelConfig.parse({**shape, "num_hidden_layers": 2})
    with fake_gpu() as gpu:
        backend = (MixedFormats if narrow else CudaBackend)(
            gpu.where, exact=exact, int8=narrow, kv_int8=narrow
        )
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
        keys = model.executable.read_keys(1, [4, 5], 30)
        model.executable.gather_slots(1, [4, 5], keys.sum(2).topk(9).indices, [4])
    return set(starting), set(gpu.launches), gpu.downloads


def compiled(launches, capability):
    return {binary.hash: binary for binary in (launch.compile(capability) for launch in launches)}


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        pytest.param(name, capability, marks=() if (name, capability) in QUICK else pytest.mark.full)
        for name in MODELS
        for capability in SHARED_KIB
    ],
)
def test_every_kernel_compiles_within_the_chips_shared_memory(name, capability):
    starting, serving, _ = record(name)
    assert_ready(name, capability, starting | record(name, exact=False)[0])
    assert compiled(serving, capability).keys() <= compiled(starting, capability).keys(), _WAITS


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_for_quantised_weights_and_keys_do_too(capability):
    starting, serving, _ = record("Qwen3-8B", narrow=True)
    assert_ready("Qwen3-8B", capability, starting)
    binaries = compiled(starting, capability).values()
    if capability == 80:
        # Later chips with the same instructions have less.
        assert max(binary.metadata.shared for binary in binaries) <= SHARED_KIB[89] * 1024
    # This width orders the inputs within a tensor-core instruction, so all tiles must share it.
    products = "".join(binary.asm["ttgir"] for binary in binaries if binary.name == "_matmul")
    assert len(set(re.findall(r"kWidth = (\d+)", products))) == 1
    assert compiled(serving, capability).keys() <= compiled(starting, capability).keys(), _WAITS


def assert_ready(name, capability, launches):
    for binary in compiled(launches, capability).values():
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
        mock.patch.object(quantised, "require_close", lenient["require_close"]),
        contextlib.suppress(Mismatch, ValueError, OverflowError, IndexError),
    ):
        KERNEL_CHECKS[name](Inputs(host.where))
    binaries = compiled(set(host.launches), 89).values()
    assert 0 <= max(binary.metadata.shared for binary in binaries) <= SHARED_KIB[89] * 1024


def test_no_kernel_goes_uncompiled():
    records = record("Llama-3.1-70B"), record("Llama-3.1-70B", exact=False), record("Qwen3-8B", narrow=True)
    launched = {launch.kernel.__name__ for starting, _, _ in records for launch in starting}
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


def test_no_product_outside_a_step_waits_for_the_compiler():
    with fake_gpu() as gpu:
        backend = CudaBackend(gpu.where)
        matrix = backend.matrix(torch.empty(4096, 4096))
        starting, gpu.launches = gpu.launches, []
        for rows in (1, 5, 17, 200, 700):
            backend.multiply(torch.empty(rows, 4096, device=gpu.where), matrix)
    assert compiled(gpu.launches, 90).keys() == compiled(starting, 90).keys()


def test_a_step_makes_one_copy_to_the_host():
    assert record("Qwen3-8B")[2] == 4
