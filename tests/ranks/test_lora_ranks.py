"""Adapters on real ranks."""

import pytest
import torch

from foredraft_engine.lora_limits import LoraLimits
from support.adapters import peft_logits
from support.logits import error
from support.lora_steps import TOKENS, install, last_alone, mixed_logits, save_family
from support.ranks import on_ranks


@pytest.mark.full
def test_each_rank_gets_its_shard_of_an_adapter(tmp_path):
    base, adapters = save_family(tmp_path, num_key_value_heads=1)
    with on_ranks(base, lora=LoraLimits(2, 19)) as model:
        for slot, adapter in enumerate(adapters, 1):
            install(model, slot, adapter)
        logits = mixed_logits(model, (1, 2))
        assert torch.equal(logits[0, -1], last_alone(model, 1))
    for ours, adapter in zip(logits, adapters, strict=True):
        assert error(ours, peft_logits(base, adapter, TOKENS)[-3:]) < 0.02
