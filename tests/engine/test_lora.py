"""LoRA in the engine, against PEFT."""

from dataclasses import replace

import pytest
import torch

from foredraft.errors import SetupError
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from foredraft_engine.backends.factory import count_blocks
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.runner import Runner
from foredraft_engine.step import LinearBlocks
from support.adapters import PROJECTIONS, peft_logits, save_adapter
from support.logits import BACKENDS, error, rounding_error, their_logits
from support.lora_steps import TOKENS, install, last_alone, mixed_logits, save_family
from support.quantised_models import save_quantised
from support.shards import join_ranks, on_each
from support.tiny_models import FAMILY_SETTINGS, save_model

LIMITS = LoraLimits(2, 19)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("lora"))


@pytest.fixture(scope="module")
def exact(family):
    base, adapters = family
    logits = [
        their_logits(base, TOKENS, torch.float32),
        *(peft_logits(base, one, TOKENS) for one in adapters),
    ]
    assert all(error(one, logits[0]) > 0.2 for one in logits[1:])
    return [one[-3:] for one in logits]


def load(base, adapters, path, limits=LIMITS, slots=(1, 2), ranks=None, **options):
    backend = ReferenceBackend() if path == "reference" else CpuBackend(path, 1 if ranks else 2, **options)
    runner = Runner(base, backend, 8, ranks=ranks, lora=limits)
    for slot, adapter in zip(slots, adapters, strict=False):
        install(runner, slot, adapter, ranks)
    return runner


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("path", BACKENDS)
def test_a_mixed_step_has_pefts_logits(family, exact, path, size):
    def run(ranks):
        return mixed_logits(load(*family, path, ranks=ranks), (1, 0, 2, 1))

    for logits in on_each(run, join_ranks(size) if size > 1 else [None]):
        assert max(error(ours, exact[slot]) for ours, slot in zip(logits, (1, 0, 2, 1), strict=True)) < 0.02


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("path", kernel_paths())
def test_bits_depend_on_neither_the_step_the_slot_nor_the_limits(family, path, int8):
    runner, plain = load(*family, path, int8=int8), load(family[0], [], path, None, int8=int8)
    other = load(*family, path, LoraLimits(5, 64), (5, 1), int8=int8)
    first, base, second, again = mixed_logits(runner, (1, 0, 2, 1))[:, -1]
    assert runner.fingerprint == plain.fingerprint
    assert torch.equal(base, last_alone(plain, 0))
    assert torch.equal(first, again)
    assert torch.equal(first, last_alone(other, 5))
    assert torch.equal(second, last_alone(other, 1))
    # Nothing is left of the adapter that a slot held before.
    install(runner, 1, family[1][1])
    assert torch.equal(second, last_alone(runner, 1))


@pytest.mark.parametrize("name", ["awq", "fp8 block"])
def test_an_adapter_applies_to_a_quantised_base(tmp_path, name):
    folder, twin = save_quantised(tmp_path, name)
    adapter = save_adapter(tmp_path / "adapter", twin)
    base, adapted = mixed_logits(load(folder, [adapter], None), (0, 1))
    theirs = peft_logits(twin, adapter, TOKENS)[-3:]
    assert error(adapted, theirs) < 0.03 < 0.2 < error(base, theirs)


@pytest.mark.parametrize("path", [None, "reference"])
@pytest.mark.parametrize(("limits", "slot"), [(LIMITS, 3), (LIMITS, -1), (None, 1)])
def test_a_slot_that_does_not_exist_reaches_no_kernel(family, path, limits, slot):
    with pytest.raises(ValueError, match="no such adapter slot"):
        mixed_logits(load(family[0], [], path, limits), [slot])


def test_slots_that_do_not_fit_in_memory_are_refused(target):
    config, choice = ModelConfig.read(target), BackendChoice("cpu")
    assert count_blocks(config, choice, 64, lora=LIMITS) == 4
    with pytest.raises(SetupError, match="lower --max-loras"):
        count_blocks(config, choice, 64, lora=LoraLimits(10**9, 64))


@pytest.mark.parametrize(
    ("name", "modules"),
    [("gemma 3", PROJECTIONS), ("granite", PROJECTIONS[:4]), ("gpt-oss", PROJECTIONS[:4])],
)
def test_other_families_take_adapters_too(tmp_path, name, modules):
    base = save_model(tmp_path / "base", **FAMILY_SETTINGS[name])
    adapter = save_adapter(tmp_path / "adapter", base, strength=0.2, target_modules=modules)
    exact = peft_logits(base, adapter, TOKENS)
    assert rounding_error(base, their_logits(base, TOKENS, torch.float32), exact) > 0.2
    blocks = LinearBlocks(ModelConfig.read(base).cache, len(TOKENS))
    runner = Runner(base, CpuBackend(), blocks.count, lora=LIMITS)
    install(runner, 1, adapter, None)
    logits = runner.forward([replace(blocks.segment(TOKENS, 0, len(TOKENS)), adapter=1)])
    assert rounding_error(base, logits, exact) < 0.04


def test_a_family_without_adapters_says_so(tmp_path):
    config = ModelConfig.read(save_model(tmp_path, **FAMILY_SETTINGS["phi-3"]))
    with pytest.raises(SetupError, match="a phi3 model takes no LoRA adapters"):
        count_blocks(config, BackendChoice("cpu"), None, lora=LIMITS)
