"""The forms in which experts and multimodal models are found on disk."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from foredraft.errors import SetupError
from foredraft_cli.doctor.random_model import GEMMA4_26B_A4B, GPT_OSS_120B, QWEN3_30B_A3B
from foredraft_engine.backends.cpu.backend import kernel_paths
from foredraft_engine.config import ModelConfig
from support.logits import error, load, our_logits, rounding_error, unrounded_keys
from support.quantised_models import save_mxfp4, save_quantised
from support.rig import random_tokens
from support.shards import Shards
from support.tiny_models import (
    FAMILY_SETTINGS,
    HYBRID_SETTINGS,
    randomise_vectors,
    save_model,
    save_tokenizer,
)

TOKENS = random_tokens(70)
SETTINGS = FAMILY_SETTINGS | HYBRID_SETTINGS
FASTEST = kernel_paths()[0]
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# For each multimodal type: its text model, and its tower.
MULTIMODAL = {
    "gemma3": ("gemma 3", _TOWER | {"image_size": 28, "patch_size": 14}),
    "gemma4": (
        "gemma 4, shared KV",
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    "gemma4_unified": (
        "gemma 4, shared KV",
        {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8},
    ),
    "qwen3_5_moe": ("qwen3.5 moe", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}),
}


@pytest.mark.parametrize("name", ["mixtral", "granite", "qwen3 moe", "qwen3.5 moe"])
def test_experts_saved_as_they_lie_in_memory_give_the_same_logits(tmp_path, name):
    published = save_model(tmp_path / "published", **SETTINGS[name])
    AutoModelForCausalLM.from_pretrained(published).save_pretrained(tmp_path, save_original_format=False)
    save_tokenizer(tmp_path)
    names = [load_file(folder / "model.safetensors").keys() for folder in (published, tmp_path)]
    assert names[0] != names[1]
    for model in (lambda folder: load(folder, "reference"), lambda folder: Shards(folder, "reference", 2)):
        assert torch.equal(our_logits(model(published), TOKENS), our_logits(model(tmp_path), TOKENS))


def assert_like_its_twin(folder, twin):
    with unrounded_keys():
        exact = our_logits(load(twin, "reference"), TOKENS)
        assert error(our_logits(load(folder, "reference"), TOKENS), exact) < 2e-5
        assert error(our_logits(Shards(folder, "reference", 2), TOKENS), exact) < 2e-5
    for model in (load(folder, FASTEST), Shards(folder, FASTEST, 2)):
        assert rounding_error(folder, our_logits(model, TOKENS), exact) < 0.03
    assert ModelConfig.read(folder).expert_bytes() < 0.6 * ModelConfig.read(twin).expert_bytes()


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("qwen3 moe", "fp8 block"),
        ("qwen3 moe", "w4a16"),
        ("mixtral", "awq"),
        ("mixtral", "fp8 tensor"),
        ("granite", "fp8 channel"),
        ("gemma 4 moe", "fp8 block"),
        ("gemma 4 moe", "w4a16"),
    ],
)
def test_quantised_experts_match_their_dequantised_twins(tmp_path, name, stored):
    sizes = {"moe_intermediate_size": 192} if "moe_intermediate_size" in SETTINGS[name] else {}
    assert_like_its_twin(
        *save_quantised(tmp_path, stored, **SETTINGS[name] | sizes | {"intermediate_size": 192})
    )


def test_mxfp4_experts_are_read_as_transformers_reads_them(tmp_path):
    # Two ranks get one group of inputs and two.
    assert_like_its_twin(*save_mxfp4(tmp_path, **SETTINGS["gpt-oss"] | {"intermediate_size": 96}))


@pytest.mark.parametrize("stored", ["fp8 block", "awq"])
def test_phis_fused_projections_are_cut_apart_when_quantised(tmp_path, stored):
    folder, twin = save_quantised(tmp_path, stored, **SETTINGS["phi-3"])
    exact = our_logits(load(twin, "reference"), TOKENS)
    assert error(our_logits(Shards(folder, "reference", 2), TOKENS), exact) < 0.002


@pytest.fixture(scope="module", params=MULTIMODAL)
def multimodal(request, tmp_path_factory):
    folder, (name, tower) = tmp_path_factory.mktemp("model"), MULTIMODAL[request.param]
    text = json.loads((save_model(folder / "text", **SETTINGS[name]) / "config.json").read_text())
    del text["model_type"], text["architectures"]
    if request.param == "gemma4_unified":
        del text["hidden_size_per_layer_input"]
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(request.param, text_config=text, vision_config=tower)
    )
    with torch.no_grad():
        randomise_vectors(model)
        model.float().save_pretrained(folder)
        save_tokenizer(folder)
        return folder, model.eval()(torch.tensor([TOKENS])).logits[0]


def test_a_multimodal_checkpoint_serves_its_text_model(multimodal):
    folder, exact = multimodal
    assert any("vis" in name for name in load_file(folder / "model.safetensors"))
    with unrounded_keys():
        assert error(our_logits(load(folder, "reference"), TOKENS), exact) < 2e-5


def test_a_tensor_that_its_text_model_does_not_use_is_named_as_stored(multimodal, tmp_path):
    path = shutil.copytree(multimodal[0], tmp_path / "model") / "model.safetensors"
    tensors = {name: one.clone() for name, one in load_file(path).items()}
    extra = next(name for name in tensors if "language_model" in name and "o_proj" in name).replace(
        "weight", "bias"
    )
    save_file(tensors | {extra: torch.ones(64)}, path)
    with pytest.raises(SetupError, match=extra):
        load(path.parent, "reference")


def test_gemma_4_may_keep_the_keys_weights_of_layers_that_share(tmp_path):
    path = save_model(tmp_path, **SETTINGS["gemma 4, shared KV"]) / "model.safetensors"
    exact, tensors = our_logits(load(tmp_path, "reference"), TOKENS), load_file(path)
    kept = {name.replace(".1.", ".4."): one for name, one in tensors.items() if ".1.self_attn.k_" in name}
    save_file({name: one.clone() for name, one in (tensors | kept).items()}, path)
    assert len(kept) == 2
    assert torch.equal(our_logits(load(tmp_path, "reference"), TOKENS), exact)


@pytest.mark.parametrize(
    ("shape", "billions", "gigabytes"),
    [(QWEN3_30B_A3B, 30.5, 61.1), (GPT_OSS_120B, 116.8, 65.2), (GEMMA4_26B_A4B, 25.2, 50.5)],
)
def test_the_sizes_that_follow_from_a_family_are_the_published_ones(shape, billions, gigabytes):
    config = ModelConfig.parse(shape)
    assert (config.weight_count() / 1e9, config.weight_bytes() / 1e9) == pytest.approx(
        (billions, gigabytes), abs=0.06
    )
    assert config.weight_bytes(4) < 0.28 * config.weight_bytes()


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        (GPT_OSS_120B, {"swiglu_limit": 9.0}, "swiglu_limit is 9"),
        (GPT_OSS_120B, {"num_experts_per_tok": 200}, "200 of only 128 experts"),
        (GEMMA4_26B_A4B, {"global_head_dim": 1024}, "at most 512"),
        (GEMMA4_26B_A4B, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4_26B_A4B, {"per_layer_config": {"5": {"head_dim": 64}}}, "per_layer_config"),
        (GEMMA4_26B_A4B, {"num_kv_shared_layers": 28}, "num_kv_shared_layers"),
        (GEMMA4_26B_A4B, {"num_experts": None}, "num_experts"),
        (
            GEMMA4_26B_A4B,
            {"model_type": "gemma3_text", "attn_logit_softcapping": 50.0},
            "attn_logit_softcapping",
        ),
    ],
)
def test_what_a_family_does_not_implement_is_refused_by_name(shape, options, cause):
    with pytest.raises(SetupError, match=cause):
        ModelConfig.parse({**shape, **options})
