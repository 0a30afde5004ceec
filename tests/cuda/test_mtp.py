"""MTP heads on the cuda back end."""

from functools import partial
from unittest import mock

import pytest

from foredraft_engine.backends.cuda import executable as executables
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.device import Device
from support.hidden_state_feed import load_target
from support.interpreter import freeze
from support.mtp_feed import assert_drafts_as
from support.mtp_heads import GEMMA, GemmaAssistant, QwenHead
from support.rig import random_tokens
from support.tiny_models import HYBRID_SETTINGS, save_model


@pytest.mark.full
@pytest.mark.parametrize("kind", ["qwen", "gemma"])
def test_a_head_has_the_plain_logits(device, tmp_path, kind):
    if kind == "qwen":
        layers = {"layer_types": ["full_attention"], "num_hidden_layers": 1}
        target = folder = save_model(tmp_path, **HYBRID_SETTINGS["qwen3.5 moe"] | layers)
        head = QwenHead(load_target(target))
    else:
        layers = {"layer_types": GEMMA["layer_types"][:2], "num_hidden_layers": 2, "num_kv_shared_layers": 0}
        target, folder = (
            save_model(tmp_path, **GEMMA | layers | {"sliding_window": 4}),
            tmp_path / "assistant",
        )
        head = GemmaAssistant(load_target(target), ordered=True)
    prompts = [random_tokens(3), random_tokens(8, 1)]
    with mock.patch.object(Device, "capture", freeze), mock.patch.object(executables, "ROW_BUCKETS", (12,)):
        assert_drafts_as(
            head, target, head.save(folder), partial(CudaBackend, device), prompts, 0.04, depth=2
        )
