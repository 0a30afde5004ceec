"""Opening a device and sizing its cache, with torch's answers about the GPU made up."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from foredraft.errors import ForedraftError, SetupError
from foredraft_cli.doctor.random_model import GPT_OSS_120B, QWEN3_8B
from foredraft_engine.backends import expert_share, factory
from foredraft_engine.backends.choice import GPU_STEP_TOKENS, BackendChoice
from foredraft_engine.backends.cuda import device as devices
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.kernels import KERNEL_VERSION
from foredraft_engine.backends.cuda.memory import count_blocks, working_bytes
from foredraft_engine.config import ModelConfig
from foredraft_kv import limits, streams

GPU, CONFIG = torch.device("cuda", 0), ModelConfig.parse(QWEN3_8B)


@pytest.fixture
def card():
    card = SimpleNamespace(name="Card", major=9, minor=0, multi_processor_count=132, free=80 * 10**9)
    card.total, card.stream = 10**12, mock.Mock()
    with mock.patch.multiple(
        torch.cuda,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_properties=lambda where: card,
        mem_get_info=lambda where: (card.free, card.total),
        default_stream=lambda where: card.stream,
        Stream=mock.Mock(),
        graph_pool_handle=mock.Mock(),
    ):
        yield card


def test_the_identity_covers_the_architecture_the_versions_and_exactness(card):
    hopper = CudaBackend(GPU).identity
    assert {"sm_90", f"v{KERNEL_VERSION}", triton.__version__} <= set(hopper.split())
    assert CudaBackend(GPU, exact=False).identity != hopper
    card.major = 8
    assert CudaBackend(GPU).identity != hopper


def test_a_device_that_cannot_serve_is_refused_by_name(card):
    with pytest.raises(SetupError, match=r"no cuda:1: .* sees 1 CUDA"):
        CudaBackend(torch.device("cuda", 1))
    with pytest.raises(SetupError, match="cannot run on cpu"):
        CudaBackend(torch.device("cpu"))
    with mock.patch.object(devices, "INTERPRETED", True), pytest.raises(SetupError, match="unset it"):
        CudaBackend(GPU)
    card.major, card.minor = 7, 5
    with pytest.raises(SetupError, match=r"Card has compute capability 7\.5"):
        CudaBackend(GPU)


def test_the_wait_for_a_hung_device_ends(card):
    card.stream.record_event().query.return_value = False
    with (
        mock.patch.object(streams, "_DEADLINE_SECONDS", 0.01),
        pytest.raises(ForedraftError, match="finished"),
    ):
        devices.open_device(GPU).fence()()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_cache_takes_the_memory_that_is_left(card, ranks):
    block_bytes = 16 * CONFIG.kv_bytes_per_token // ranks
    used = count_blocks(CONFIG, GPU, None, ranks) * block_bytes + CONFIG.weight_bytes(ranks)
    assert 0 <= card.free - used - working_bytes(CONFIG, ranks) < block_bytes
    assert limits.RESERVED_BYTES + 2e9 < working_bytes(CONFIG, ranks) < 7e9
    assert count_blocks(CONFIG, GPU, 1000, ranks) == 63


def test_the_working_space_holds_each_rows_results_from_each_of_its_experts():
    few, many = (ModelConfig.parse({**GPT_OSS_120B, "num_experts_per_tok": count}) for count in (1, 4))
    assert working_bytes(many) - working_bytes(few) >= 3 * GPU_STEP_TOKENS * 4 * many.hidden_size


def test_a_verifier_that_starts_first_leaves_room_for_a_drafter(card):
    def start(config, **options):
        blocks = count_blocks(config, GPU, None, **options)
        cache = 16 * blocks * config.kv_bytes_per_token
        card.free -= cache + config.weight_bytes(**options) + working_bytes(config)
        return 16 * blocks

    card.total = card.free
    start(CONFIG)
    assert card.free == pytest.approx(card.total / 10, rel=0.01)
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
    }
    assert start(ModelConfig.parse(QWEN3_8B | sizes | {"tie_word_embeddings": True}), int8=True) > 16000
    # A GPU that the model nearly fills keeps nothing back.
    card.total = card.free = 24 * 10**9
    start(CONFIG)
    assert 0 <= card.free < 10**7


def test_a_small_model_leaves_room_for_others(card):
    small = ModelConfig.parse({**QWEN3_8B, "num_hidden_layers": 2, "max_position_embeddings": 2048})
    assert count_blocks(small, GPU, None) == 64 * 2048 // 16


def test_what_does_not_fit_gets_the_numbers_and_what_to_change(card):
    most = 16 * count_blocks(CONFIG, GPU, None)
    assert count_blocks(CONFIG, GPU, most) == most // 16
    with pytest.raises(SetupError, match=f"--kv-cache-tokens {most} or less"):
        count_blocks(CONFIG, GPU, most + 1)
    card.free = 15 * 10**9
    with pytest.raises(SetupError, match=r"15\.0 GB free: it needs 16\.4 GB for weights.*; spread .* --tp"):
        count_blocks(CONFIG, GPU, None)


@pytest.mark.parametrize(("gigabytes", "low", "high"), [(24, 0.1, 0.25), (80, 1, 1)])
def test_a_card_that_is_too_small_gets_an_expert_cache(card, monkeypatch, gigabytes, low, high):
    card.free = card.total = gigabytes * 10**9
    monkeypatch.setattr(expert_share, "memory_bytes", lambda: 128 * 10**9)
    config, wanted = ModelConfig.parse(GPT_OSS_120B), BackendChoice("cuda", "cuda")
    choice = expert_share.with_expert_share(config, wanted, None)
    assert low <= choice.expert_cache <= high
    assert config.cache.tokens_in(factory.count_blocks(config, choice, None)) >= 8192


def test_experts_that_the_host_cannot_hold_either_are_refused(card, monkeypatch):
    card.free = card.total = 24 * 10**9
    monkeypatch.setattr(expert_share, "memory_bytes", lambda: 32 * 10**9)
    with pytest.raises(SetupError, match=r"keeps 60\.9 GB of experts in this machine's memory, which is 32"):
        expert_share.with_expert_share(ModelConfig.parse(GPT_OSS_120B), BackendChoice("cuda", "cuda"), None)
