"""The published Granite 3.1 1B-A400M: its logits, its expert cache and its tool calls."""

import json
from contextlib import contextmanager

import openai
import pytest
import torch
from transformers import AutoTokenizer

from foredraft_cli.loading import Compute, load_target
from foredraft_common.model_files import locate
from foredraft_engine.step import LinearBlocks
from support.logits import rounding_error, their_logits
from support.processes import Cluster
from support.ranks import generate, on_ranks
from support.rig import perfect_drafter

pytestmark = pytest.mark.full
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def folder():
    return locate(GRANITE, weights=True)


@pytest.fixture(scope="module")
def prompts(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = (
        [{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Write a haiku on rain.")
    )
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]


@contextmanager
def loaded(folder, tp=1, share=None):
    alone = Compute(None, None, None, 2048, device="cpu", expert_cache=share)
    with on_ranks(folder, expert_cache=share) if tp > 1 else load_target(folder, alone) as model:
        yield model


def test_its_logits_are_as_close_to_float32_as_transformers_in_bfloat16(folder, prompts):
    tokens = prompts[0]
    exact = their_logits(folder, tokens, torch.float32)
    rounding = rounding_error(folder, their_logits(folder, tokens, torch.bfloat16), exact)
    with loaded(folder) as model:
        ours = model.forward([LinearBlocks(model.config.cache, len(tokens)).segment(tokens, 0, len(tokens))])
        assert rounding_error(folder, ours, exact) < rounding < 0.25


@pytest.mark.parametrize("tp", [1, 2])
def test_every_share_of_experts_gives_the_same_bits(folder, prompts, tp):
    with loaded(folder, tp, 1) as model:
        whole, fingerprint = generate(model, prompts), model.fingerprint
    drafter = perfect_drafter(*(prompt + one.tokens for prompt, one in zip(prompts, whole, strict=True)))
    for share in (0.5, 0.25, 0):
        with loaded(folder, tp, share) as model:
            alone, batch = generate(model, prompts[:1]), generate(model, prompts, drafter)
            assert model.expert_counts().misses and model.fingerprint == fingerprint
        assert [one.samples for one in (*alone, *batch)] == [one.samples for one in (whole[0], *whole)]
        assert all(one.accepted > 20 for one in batch)


def test_it_calls_a_tool_through_the_openai_sdk(folder):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": city}
    with Cluster(folder, "--served-name=granite") as cluster:
        http = openai.DefaultHttpxClient(trust_env=False)
        answer = openai.OpenAI(
            base_url=f"{cluster.url}/v1", api_key="unused", http_client=http
        ).chat.completions.create(
            model="granite",
            messages=[{"role": "user", "content": "What is the weather in Oslo?"}],
            tools=[{"type": "function", "function": tool}],
            temperature=0,
        )
    (call,) = answer.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
