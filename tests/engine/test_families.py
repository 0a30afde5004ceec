import json
import shutil

import pytest
import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foredraft.errors import SetupError
from foredraft_engine.backends.cpu.backend import kernel_paths
from foredraft_engine.config import ModelConfig
from support.logits import (
    BACKENDS,
    error,
    load,
    logits_in_chunks,
    our_logits,
    rounding_error,
    segment,
    their_logits,
    unrounded_keys,
)
from support.rig import Rig, hostile_drafter, random_tokens
from support.shards import Shards
from support.tiny_models import FAMILY_SETTINGS, save_model

TOKENS = random_tokens(70)
SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 64,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
    "vocab_size": 9,
}


@pytest.fixture(scope="module", params=FAMILY_SETTINGS)
def case(request, tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), **FAMILY_SETTINGS[request.param])
    exact = their_logits(folder, TOKENS, torch.float32)
    return folder, exact, rounding_error(folder, their_logits(folder, TOKENS, torch.bfloat16), exact)


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_rounded_keys_the_mathematics_is_transformers(case, ranks):
    with unrounded_keys():
        model = load(case[0], "reference") if ranks == 1 else Shards(case[0], "reference", ranks)
        assert error(our_logits(model, TOKENS), case[1]) < 2e-5


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("path", BACKENDS)
def test_logits_are_as_close_to_float32_as_transformers_in_bfloat16(case, path, ranks):
    folder, exact, rounding = case
    model = load(folder, path) if ranks == 1 else Shards(folder, path, ranks)
    # Which rows a rounding sends to other experts is chance.
    slack = 1.25 if model.config.experts else 1
    assert rounding_error(folder, our_logits(model, TOKENS), exact) / slack < rounding < 0.1


@pytest.mark.parametrize("path", kernel_paths())
def test_a_row_is_the_same_whatever_the_rows_beside_it(case, path):
    runner = load(case[0], path)
    alone = logits_in_chunks(runner, TOKENS, 1)
    for chunk in (3, 17, 70):
        assert torch.equal(logits_in_chunks(runner, TOKENS, chunk), alone)


@pytest.mark.parametrize("path", BACKENDS)
@pytest.mark.parametrize("window", [1, 3, 16, 35])
def test_a_window_follows_a_trees_paths_not_its_slots(tmp_path, path, window):
    runner = load(save_model(tmp_path, family="mistral", sliding_window=window), path)
    runner.forward([segment(runner, TOKENS[:30], 0, 0)])
    # Two branches of twelve nodes, stored in turns.
    nodes, parents = TOKENS[30:54], [-1, -1, *range(22)]
    tree = runner.forward([segment(runner, nodes, 30, 24, parents)]).clone()
    for branch in (0, 1):
        chain = runner.forward([segment(runner, nodes[branch::2], 30, 12)])
        torch.testing.assert_close(tree[branch::2], chain, rtol=0, atol=0.05 if path == "reference" else 0)


def test_speculation_leaves_every_logit_and_key_as_it_was(case):
    prompt, settings = TOKENS[:20], {"temperature": 1, "seed": 3}
    plain_rig = Rig(case[0], k=0)
    plain = plain_rig.generate(prompt, 40, **settings)
    rig = Rig(case[0], k=12, model=hostile_drafter(prompt + plain.tokens))
    drafted = rig.generate(prompt, 40, **settings)
    assert drafted.accepted > 5
    assert drafted.tokens == plain.tokens
    assert torch.equal(drafted.kv, plain.kv)
    assert all(rig.runner.logits[key] == bits for key, bits in plain_rig.runner.logits.items())


def test_old_spellings_mean_what_the_new_ones_do(case, tmp_path):
    path = shutil.copytree(case[0], tmp_path / "model") / "config.json"
    raw = json.loads(path.read_text())
    rope = raw.pop("rope_parameters")
    if raw["model_type"] == "gemma4_text":
        pytest.skip("it has no older spelling")
    if raw["model_type"] == "gemma3_text":
        raw["rope_local_base_freq"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    raw.pop("layer_types", None)
    raw["torch_dtype"], raw["rope_theta"] = raw.pop("dtype"), rope.pop("rope_theta")
    kind = rope["rope_type" if "rope_local_base_freq" in raw else "type"] = rope.pop("rope_type")
    path.write_text(json.dumps(raw | {"rope_scaling": None if kind == "default" else rope}))
    assert ModelConfig.read(path.parent) == ModelConfig.read(case[0])


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 8.0, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.5},
        {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.878},
    ],
)
def test_rope_at_real_sizes_is_transformers(rope):
    rope = rope | {"rope_theta": 1e6, "original_max_position_embeddings": 8192}
    raw = SIZES | {
        "model_type": "llama",
        "max_position_embeddings": int(8192 * rope["factor"]),
        "rope_parameters": rope,
    }
    ours = ModelConfig.parse(raw).attention[0].rope
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](LlamaConfig(**raw))
    assert ours.frequencies == pytest.approx(frequencies.tolist(), rel=1e-5)
    assert ours.scale == pytest.approx(scale)


def test_yarn_extends_the_context_of_a_config_that_still_names_the_old_length():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    raw = SIZES | {"model_type": "qwen3", "max_position_embeddings": 40960, "rope_scaling": yarn}
    assert ModelConfig.parse(raw).context_length == 131072


@pytest.mark.parametrize(
    ("options", "windows"),
    [
        ({"model_type": "llama", "layer_types": ["full_attention"] * 30}, (None, None)),
        ({"model_type": "mistral"}, (4096, 4096)),
        ({"model_type": "mistral", "sliding_window": None}, (None, None)),
        ({"model_type": "qwen2", "sliding_window": 99, "use_sliding_window": False}, (None, None)),
        ({"model_type": "qwen3", "sliding_window": 99, "use_sliding_window": True}, (None, 99)),
    ],
)
def test_windows_that_a_config_leaves_unsaid_are_transformers(options, windows):
    config = ModelConfig.parse(SIZES | options)
    assert (config.attention[27].window, config.attention[28].window) == windows


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architectures": ["FalconForCausalLM"]}, "architecture FalconForCausalLM"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*gptq"),
        ({"dual_chunk_attention_config": {"chunk_size": 9}}, "dual_chunk_attention_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "parameter full_attention"),
        ({"rope_scaling": "yarn"}, "RoPE's parameters"),
        ({"layer_types": ["chunked_attention"] * 30}, "layer_types"),
        ({"layer_types": ["sliding_attention"] * 30}, "without use_sliding_window"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"use_mrope": True}, "use_mrope"),
        ({"model_type": "llama", "sliding_window": 9}, "sliding_window is 9"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window .* at least 1"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 30}, "layer_types"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(options, cause):
    with pytest.raises(SetupError, match=cause):
        ModelConfig.parse(SIZES | {"model_type": "qwen2"} | options)
