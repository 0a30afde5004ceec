"""The back end at real models' shapes, on fake tensors: what it launches must compile, and fit each chip."""

import contextlib
import functools
import math
import os
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from foredraft_cli.doctor.random_model import (
    GEMMA4_26B_A4B,
    GPT_OSS_120B,
    QWEN3_8_27B,
    QWEN3_8B,
    QWEN3_30B_A3B,
    RandomModel,
)
from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.hidden_states.loading import _model_config
from foredraft_engine.backends.cuda import executable, kernels
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.checks import attention, blocks, delta, experts, layers, lora, quantised
from foredraft_engine.backends.cuda.checks.catalogue import KERNEL_CHECKS
from foredraft_engine.backends.cuda.checks.compare import Inputs, Mismatch
from foredraft_engine.backends.cuda.device import Device, avoid_compiler_faults
from foredraft_engine.backends.cuda.expert_cache import count_slots
from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.kernels.experts import Resident, run_experts
from foredraft_engine.backends.cuda.kernels.matmul import matmul
from foredraft_engine.backends.cuda.kernels.offload import Books, admit, copy_experts
from foredraft_engine.backends.cuda.kernels.routing import route
from foredraft_engine.backends.cuda.kernels.tiles import ROW_CLASSES, expert_tiles
from foredraft_engine.backends.cuda.tuning import tiles_for
from foredraft_engine.backends.interface import Expert
from foredraft_engine.config import ModelConfig
from foredraft_engine.drafter_config import DFlash2Config, DFlashConfig, DrafterConfig, EagleConfig
from foredraft_engine.layer_specs import ExpertsSpec
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.models.dflash import DFlash
from foredraft_engine.models.drafter import Tables
from foredraft_engine.models.eagle3 import Eagle3
from foredraft_engine.models.loader import Loader
from foredraft_engine.quantised import Quantised
from foredraft_engine.sampling import SamplingMetadata, SequenceData
from foredraft_engine.shard import Shard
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
GEMMA4_SMALL = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "hidden_size_per_layer_input": 256,
}
# The shape and the ranks.
MODELS = {
    "Qwen3-8B": (QWEN3_8B, 1),
    "Llama-3.1-70B": (LLAMA_70B, 4),
    "Qwen2.5-0.5B": (QWEN2_SMALL, 1),
    "tiny and odd": ({**QWEN2_SMALL, "vocab_size": 259, "hidden_size": 252, "intermediate_size": 1101}, 1),
    "Qwen3-30B-A3B": (QWEN3_30B_A3B, 1),
    "gpt-oss-120b": (GPT_OSS_120B, 1),
    "Gemma 4 26B-A4B": (GEMMA4_26B_A4B, 1),
    "Gemma 4, per-layer inputs": (GEMMA4_SMALL, 1),
    "Qwen3.8-27B": ({**QWEN3_8_27B, "layer_types": ["linear_attention", "full_attention"]}, 1),
}
# The most that one thread block may have.
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
TENSOR_CORES = {80: "mma.sync", 89: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
HEAVY_KERNELS = ("_matmul", "_expert_matmul", "_attend")
RECURRENT_KERNELS = ("_convolve", "_recur", "_gated_norm", "_commit")
LORA = LoraLimits(8, 64)
_WAITS = "a request would wait for the compiler"


class FakeRanks:
    rank = 1

    def __init__(self, size):
        self.size = size

    def sum(self, partial):
        assert partial.dtype == torch.float32
        return partial.clone()

    def partials(self, partial):
        assert partial.dtype == torch.float32
        return torch.stack([partial] * self.size)

    def join(self, part):
        return torch.cat([part] * self.size, 1)


class QuickToLoad(CudaBackend):
    """Fake tensors are slow, so it reads only the first of a layer's experts."""

    def experts(self, spec, read, scales=None):
        loaded = super().experts(replace(spec, count=1), read, scales)
        return replace(loaded, spec=spec, records=loaded.records.new_empty(spec.count, loaded.form.size))


class MixedFormats(QuickToLoad):
    """Takes the tables as int8, the MLP's first half as int4, and the rest as FP8."""

    def matrix(self, weight, bias=None, *, quantise=True):
        if len(weight) > 30000 or not quantise:
            return super().matrix(weight, bias, quantise=quantise)
        scales = torch.empty(len(weight), weight.shape[1] // 128)
        return super().matrix(Quantised("fp8", weight.to(torch.float8_e4m3fn), scales, 128), bias)

    def gated_matrix(self, gate, up, activation):
        scales = torch.empty(len(gate), gate.shape[1] // 128)
        weight = Quantised("int4", gate.byte(), scales, 128, scales.byte())
        return super().gated_matrix(weight, weight, activation)


@functools.cache
def record(name, capability=90, exact=True, narrow=False, adapters=None, share=1):
    """Returns the launches of starting up, those of serving afterwards, and the copies to the host."""
    shape, ranks = MODELS[name]
    config = ModelConfig.parse({**shape, "num_hidden_layers": 2})
    # transformers computes them with torch, so they must be cached before tensors are fake.
    assert all(spec.rope.frequencies for spec in config.attention)
    with fake_gpu(capability) as gpu, mock.patch.object(Loader, "scalar", return_value=0.5):
        backend = (MixedFormats if narrow else QuickToLoad)(
            gpu.where, exact=exact, int8=narrow, kv_int8=narrow, expert_cache=share
        )
        model = RandomModel(
            config, backend, 900, torch.device("cpu"), FakeRanks(ranks) if ranks > 1 else None, adapters
        )
        starting, gpu.launches, gpu.downloads = gpu.launches, [], 0
        params = SamplingParams(top_p=0.9, repetition_penalty=1.1)
        for rows, outputs in ((1, 1), (7, 7), (601, 3), (1100, 150)):
            logits = model.executable.run([model.blocks.segment([5] * rows, 0, outputs)])
            assert logits.shape == (outputs, config.vocab_size)
            sampler_inputs = [
                SamplingMetadata(row, SequenceData([5], 1, params, b""), logprobs=row % 3)
                for row in range(outputs)
            ]
            backend.start_sampling(logits, sampler_inputs)
            if config.recurrent:
                model.executable.run([model.blocks.segment([5] * rows, 0, 1, [-1] * rows)])
                model.executable.commit_states([1, 0])
            for slot in range(outputs):
                model.executable.copy_slot(slot + 1, slot)
        model.executable.write_blocks([1, 2, 3], model.executable.read_blocks([4, 5, 6]).cpu())
        layer = len(config.attention) - 1
        keys = model.executable.read_keys(layer, [4, 5], 30)
        model.executable.gather_slots(layer, [4, 5], keys.sum(2).topk(9).indices, [4])
    return set(starting), set(gpu.launches), gpu.downloads


@functools.cache
def record_drafter(kind, capability=90):
    """Returns the launches of starting a drafter for Qwen3-8B, and those of its passes afterwards."""
    target = ModelConfig.parse({**QWEN3_8B, "num_hidden_layers": 2})
    spec = replace(target.attention[0], causal=kind == "eagle3")
    second = DFlash2Config(2, 16, 256, 16) if kind == "dflash2" else None
    method = EagleConfig(True, False) if spec.causal else DFlashConfig(16, 0, False, 1.0, 0.5, 20.0, second)
    config = DrafterConfig(
        method, (1,), "none", target.vocab_size, 32000, 4096, 12288, True, False, 1e-6, (spec,), None
    )
    model = _model_config(config, target)
    with fake_gpu(capability) as gpu, mock.patch.object(executable, "ROW_BUCKETS", (16, 1024)):
        backend = CudaBackend(gpu.where, int8=True)
        tables = Tables(*(backend.matrix(torch.empty(rows, 4096)) for rows in (target.vocab_size, 32000)))

        def read(name, *shape, rows=None, index=None, **_):
            return torch.empty(shape[1:] if index is not None else (len(rows), *shape[1:]) if rows else shape)

        build = Loader(model, Shard(), SimpleNamespace(read=read), backend)
        family = (Eagle3 if spec.causal else DFlash)(build, config, method, tables)
        forward = backend.compile(family.forward, model, 64)
        store = backend.compile(family.store_context, model, 64, cache_of=forward)
        starting, gpu.launches = gpu.launches, []
        states = torch.empty(16, 4096, dtype=torch.bfloat16, device=gpu.where)
        store.run([Segment([5] * 16, [0], 0, 0, 0)], states)
        logits = forward.run([Segment([5] * 16, [0, 1], 16, 16, 15)], states if spec.causal else None)
        assert logits.shape == (15, 32000)
    return set(starting), set(gpu.launches)


def compiled(launches, capability):
    return {binary.hash: binary for binary in (launch.compile(capability) for launch in launches)}


def test_one_variant_of_each_kernel_compiles_for_an_h100():
    starting, _, _ = record("gpt-oss-120b", share=0.25)
    ordered = sorted(starting, key=lambda launch: repr((launch.arguments, launch.options)))
    variants = {launch.kernel.__name__: launch for launch in ordered}
    assert variants.keys() > {*HEAVY_KERNELS, "_admit", "_copy_experts"}
    assert_ready("gpt-oss-120b", 90, variants.values())


@pytest.mark.full
@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize("name", MODELS)
def test_every_kernel_compiles_within_the_chips_shared_memory(name, capability):
    starting, serving, _ = record(name, capability)
    assert_ready(name, capability, starting | record(name, capability, exact=False)[0])
    assert compiled(serving, capability).keys() <= compiled(starting, capability).keys(), _WAITS


@pytest.mark.full
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_kernels_for_quantised_weights_and_keys_do_too(capability):
    starting, serving, _ = record("Qwen3-8B", capability, narrow=True)
    assert_ready("Qwen3-8B", capability, starting)
    assert len(operand_widths(compiled(starting, capability).values())) <= 1
    assert compiled(serving, capability).keys() <= compiled(starting, capability).keys(), _WAITS


@pytest.mark.full
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_kernels_for_lora_do_too(capability):
    starting, serving, _ = record("Qwen3-8B", capability, adapters=LORA)
    assert_ready("Qwen3-8B", capability, starting)
    binaries = compiled(starting, capability)
    assert compiled(serving, capability).keys() <= binaries.keys(), _WAITS
    ours = [one for one in binaries.values() if one.name in ("_shrink", "_expand")]
    # One for each kind of matrix, whatever the step.
    assert len(ours) == 6
    assert not any(map(stack_bytes, ours))


@pytest.mark.full
@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize("kind", [None, "int8", "fp8", "int4", "mxfp4"])
def test_every_tile_of_the_experts_fits_and_uses_the_same_instructions(kind, capability):
    spec = ExpertsSpec(8, 1, 2048, 768)

    def weight(outputs, inputs):
        group = {"int8": inputs, "mxfp4": 32}.get(kind, 128)
        values, scales = torch.empty(outputs, inputs), torch.empty(outputs, inputs // group)
        zeros = scales.byte() if kind == "int4" else None
        return Quantised(kind, values.byte(), scales, group, zeros) if kind else values

    with fake_gpu(capability) as gpu:
        expert = Expert(weight(768, 2048), weight(768, 2048), weight(2048, 768))
        layer = CudaBackend(gpu.where).experts(spec, lambda index: expert)
        rows, tally = (
            torch.empty(9, 2048, device=gpu.where),
            torch.empty(8, dtype=torch.int32, device=gpu.where),
        )
        routing = route(rows.new_empty(1, 9, 8), spec, tally, layout.ROWS, tally)
        for tile in expert_tiles(packed=bool(kind), hopper=capability == 90):
            run_experts(
                rows.bfloat16(), spec, routing, layer.form, Resident(layer.records, tally), rows, tile
            )
    assert_ready("experts", capability, gpu.launches)
    assert len(operand_widths(compiled(gpu.launches, capability).values())) <= 1


@pytest.mark.full
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_expert_cache_compiles_for_a_whole_gpt_oss_120b(capability):
    layers, count = GPT_OSS_120B["num_hidden_layers"], GPT_OSS_120B["num_local_experts"]
    with fake_gpu(capability) as gpu:
        for share in (0, 0.99):
            books = Books.empty(layers * count, count_slots([count] * layers, share), gpu.where)
            for guess in (False, True):
                admit(books, books.queue, count, count, guess=guess)
        copy_experts(books, gpu.allocate(count, 13 << 20), gpu.allocate(count, 13 << 20), count)
    assert not any(map(stack_bytes, compiled(gpu.launches, capability).values()))


@pytest.mark.parametrize(
    "capability", [one if one == 90 else pytest.param(one, marks=pytest.mark.full) for one in SHARED_KIB]
)
def test_the_recurrent_kernels_have_one_binary_for_every_step_and_spill_nothing(capability):
    starting, serving = (
        compiled([one for one in launches if one.kernel.__name__ in RECURRENT_KERNELS], capability)
        for launches in record("Qwen3.8-27B", capability)[:2]
    )
    assert sorted(binary.name for binary in starting.values()) == sorted(RECURRENT_KERNELS)
    assert serving.keys() <= starting.keys(), _WAITS
    for binary in starting.values():
        assert binary.metadata.shared <= SHARED_KIB[capability] * 1024, binary.name
        assert not stack_bytes(binary), f"{binary.name} spills registers"
        assert binary.name != "_recur" or "cp.async" in binary.asm["ptx"], (
            "the recurrence does not load ahead"
        )


def test_one_rows_experts_fill_an_h100_and_the_cache_runs_the_same_products():
    whole, cached = (
        {one for one in record("gpt-oss-120b", share=share)[0] if one.kernel.__name__ == "_expert_matmul"}
        for share in (1, 0.25)
    )
    assert whole == cached
    assert min(math.prod(launch.grid) for launch in whole) >= 132


@pytest.mark.full
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_every_tile_that_may_be_chosen_uses_the_same_instructions(capability, int8):
    with fake_gpu(capability) as gpu:
        matrix = CudaBackend(gpu.where, int8=int8).matrix(torch.empty(4096, 4096))
        for rows in ROW_CLASSES:
            for tile in tiles_for(matrix, rows):
                matmul(torch.empty(rows, 4096, dtype=torch.bfloat16, device=gpu.where), matrix, tile)
    binaries = compiled(
        {one for one in gpu.launches if one.kernel.__name__ == "_matmul"}, capability
    ).values()
    assert len(binaries) > 10
    assert all(tensor_cores(binary) == {TENSOR_CORES[capability]} for binary in binaries)
    assert len(operand_widths(binaries)) <= 1


@pytest.mark.full
def test_a_b300_gets_none_of_the_instructions_that_race_there(monkeypatch):
    monkeypatch.setenv("DISABLE_MMA_V5", "0")
    avoid_compiler_faults(10, 0)
    assert os.environ["DISABLE_MMA_V5"] == "0"
    avoid_compiler_faults(10, 3)
    launches = [one for one in record("Qwen3-8B", 103)[0] if one.kernel.__name__ in HEAVY_KERNELS]
    assert set().union(*map(tensor_cores, compiled(launches, 103).values())) == {"mma.sync"}


def test_the_tests_compile_with_the_triton_that_the_image_gets():
    # torch's builds for CUDA require one version exactly, and pip refuses constraints that name another.
    assert (
        f"triton=={triton.__version__}" in (Path(__file__).parents[2] / "constraints.txt").read_text().split()
    )


def tensor_cores(binary):
    return set(re.findall(r"\b(wgmma\.mma_async|mma\.sync|tcgen05\.mma)\b", binary.asm["ptx"]))


def operand_widths(binaries):
    """The width orders the inputs within a tensor-core instruction, so all tiles must share it."""
    return set(
        re.findall(r"kWidth = (\d+)", "".join(one.asm["ttgir"] for one in binaries if "matmul" in one.name))
    )


def stack_bytes(binary):
    """Spilled registers go to the stack."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])


def buffered_tiles(binary):
    """How many tiles of its widest operand a kernel keeps in shared memory while it loads ahead."""
    ir = binary.asm["ttgir"]
    buffers = re.findall(r"local_alloc : \(\) -> !ttg\.memdesc<(\d+)x\d+x\d+x(?:bf16|i8)", ir)
    return max(map(int, buffers), default=0) if "async_copy_global_to_local" in ir else 0


def assert_ready(name, capability, launches):
    for binary in compiled(launches, capability).values():
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_KIB[capability] * 1024, binary.name
        if binary.name in HEAVY_KERNELS:
            # Bits can only be expected to agree between tiles that use one family of instructions.
            (family,) = tensor_cores(binary)
            # Attention has one tile for each layer, and that of wide heads may be too small for the newest.
            assert family == TENSOR_CORES[capability] or ("Gemma" in name and binary.name == "_attend")
            assert "odd" in name or "cp.async" in binary.asm["ptx"], f"{binary.name} does not load ahead"
            if "odd" not in name:
                assert buffered_tiles(binary) >= 2, f"{binary.name} has no pipeline"
                assert not stack_bytes(binary), f"{binary.name} spills registers"


@pytest.mark.full
@pytest.mark.parametrize("name", KERNEL_CHECKS)
def test_the_doctors_own_launches_compile(name):
    host = SimpleNamespace(where=torch.device("cpu"), launches=[])
    # Nothing runs, so the results are arbitrary.
    lenient = {"require_close": lambda *_: 0, "require_same_bits": lambda *_: None}
    with (
        recording(host),
        mock.patch.multiple(attention, **lenient),
        mock.patch.multiple(experts, **lenient, open_device=Device),
        mock.patch.multiple(delta, **lenient),
        mock.patch.multiple(layers, **lenient),
        mock.patch.multiple(lora, **lenient),
        mock.patch.object(blocks, "require_close", lenient["require_close"]),
        mock.patch.object(quantised, "require_close", lenient["require_close"]),
        contextlib.suppress(Mismatch, ValueError, OverflowError, IndexError),
    ):
        KERNEL_CHECKS[name](Inputs(host.where))
    binaries = compiled(set(host.launches), 89).values()
    assert 0 <= max(binary.metadata.shared for binary in binaries) <= SHARED_KIB[89] * 1024


@pytest.mark.full
def test_no_kernel_goes_uncompiled():
    records = record("Llama-3.1-70B"), record("Llama-3.1-70B", exact=False), record("Qwen3-8B", narrow=True)
    records += record("Qwen3-8B", 90, adapters=LORA), record("gpt-oss-120b", share=0.25)
    records += (record("Gemma 4, per-layer inputs"), record("Qwen3.8-27B"))
    launched = {launch.kernel.__name__ for starting, _, _ in records for launch in starting}
    launched |= {launch.kernel.__name__ for launch in record_drafter("dflash2")[0]}
    sources = [path.read_text() for path in Path(kernels.__file__).parent.glob("*.py")]
    assert launched == {
        name for source in sources for name in re.findall(r"^ +(_\w+)\[[^\]]+\]\(", source, re.M)
    }


@pytest.mark.full
def test_sums_that_the_compiler_orders_have_one_binary_for_every_step():
    starting, serving, _ = record("Qwen3-8B")
    names = [binary.name for binary in compiled(starting | serving, 90).values()]
    for name in ("_attend", "_merge_parts", "_rotate_and_store", "_find_cutoff", "_rank_chunks", "_choose"):
        assert names.count(name) == 1
    # The first layer's has no residual.
    assert names.count("_add_norm") == 2


@pytest.mark.full
def test_no_product_outside_a_step_waits_for_the_compiler():
    with fake_gpu() as gpu:
        backend = CudaBackend(gpu.where)
        matrix = backend.matrix(torch.empty(4096, 4096))
        starting, gpu.launches = gpu.launches, []
        for rows in (1, 5, 17, 200, 700):
            backend.multiply(torch.empty(rows, 4096, device=gpu.where), matrix)
    assert compiled(gpu.launches, 90).keys() == compiled(starting, 90).keys()


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_a_drafters_passes_are_replayed_from_graphs(kind):
    starting, serving = record_drafter(kind)
    assert starting and not serving


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("kind", ["dflash2", "eagle3"])
def test_a_drafters_kernels_compile(kind, capability):
    starting, _ = record_drafter(kind, capability)
    assert_ready(kind, capability, {one for one in starting if one.kernel.__name__ != "_matmul"})


def test_a_step_makes_one_copy_to_the_host():
    assert record("Qwen3-8B")[2] == 4


@pytest.mark.parametrize(
    ("name", "launches"), [("Qwen3-8B", 9), ("Llama-3.1-70B", 11), ("Qwen3-30B-A3B", 11)]
)
def test_the_kernels_that_a_layer_launches(name, launches):
    """On ranks, two collectives come on top."""
    shape, ranks = MODELS[name]

    def count(layers):
        with fake_gpu() as gpu, mock.patch.object(executable, "ROW_BUCKETS", (1,)):
            config, group = ModelConfig.parse({**shape, "num_hidden_layers": layers}), FakeRanks(ranks)
            model = RandomModel(
                config, QuickToLoad(gpu.where), 2, torch.device("cpu"), group if ranks > 1 else None
            )
            gpu.launches = []
            with mock.patch.object(group, "sum", wraps=group.sum) as summed:
                model.executable._launch_static(1, 1)
            # Only the embedding is summed apart from a norm.
            assert summed.call_count == (ranks > 1)
        return len(gpu.launches)

    assert count(3) - count(2) == launches
