"""Checkpoints as people publish them, against what transformers makes of the same files."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from foredraft.errors import SetupError
from foredraft.requests import build_request
from foredraft_common import transformers_calls, transformers_link
from foredraft_common.model_files import (
    read_eos_token_ids,
    read_sampling_defaults,
    read_tokenizer,
    tokenizer_hash,
)
from foredraft_engine.config import ModelConfig
from foredraft_router.inputs.prompts import PromptEncoder
from support.logits import error, load, our_logits, their_logits
from support.processes import run
from support.quantised_models import save_quantised
from support.rig import random_tokens
from support.shards import Shards
from support.tiny_models import EOS, VOCAB_SIZE, save_model

TOKENS = random_tokens(40)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    """None removes one."""
    path = folder / "model.safetensors"
    tensors = {name: one.clone() for name, one in (load_file(path) | changes).items() if one is not None}
    path.unlink()
    save_file(tensors, path, {"format": "pt"})


def assert_logits_are_transformers(folder, ranks=1):
    ours = load(folder, "reference") if ranks == 1 else Shards(folder, "reference", ranks)
    assert error(our_logits(ours, TOKENS), their_logits(folder, TOKENS, torch.float32)) < 0.02


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("head", ["trained", "a copy", "a copy but for one value", "alone", "absent"])
def test_tying_follows_from_the_tensors(folder, head, ranks):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    copy = load_file(folder / "model.safetensors")[EMBEDDING].clone()
    copy[-1, -1] += head == "a copy but for one value"
    changes = {"trained": {}, "alone": {EMBEDDING: None}, "absent": {HEAD: None}}
    edit_tensors(folder, changes.get(head, {HEAD: copy}))
    assert ModelConfig.read(folder).tied_embeddings == (head in ("a copy", "alone", "absent"))
    assert_logits_are_transformers(folder, ranks)


def test_a_trained_head_is_found_in_another_shard(target, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    save_file({HEAD: load_file(folder / "model.safetensors")[HEAD]}, folder / "model-2.safetensors")
    edit_tensors(folder, {HEAD: None})
    first = (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    files = dict.fromkeys(load_file(first), first.name) | {HEAD: "model-2.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert load(folder, "reference").fingerprint == load(target, "reference").fingerprint


@pytest.mark.parametrize("name", ["float-quantized", "w4a16 asymmetric"])
def test_a_quantised_head_is_read_whatever_the_config_says_of_tying(tmp_path, name):
    folder, _ = save_quantised(tmp_path, name)
    untied = load(folder, "reference").fingerprint
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert load(folder, "reference").fingerprint == untied


def test_a_missing_head_is_not_made_up(folder):
    edit_tensors(folder, {HEAD: None})
    with pytest.raises(SetupError, match=r"lack lm_head\.weight"):
        load(folder, "reference")


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.o_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.1.mlp.up_proj.lora_A.weight",
        "model.layers.1.mlp.up_proj.weight_scale",
        "model.layers.2.input_layernorm.weight",
    ],
)
def test_a_tensor_that_nothing_reads_stops_the_load(folder, name):
    edit_tensors(folder, {name: torch.ones(64)})
    for start in (load, lambda *given: Shards(*given, 2)):
        with pytest.raises(SetupError, match=f"hold {name}, which LlamaForCausalLM does not use"):
            start(folder, "reference")


def test_stored_rope_tables_and_a_stale_index_change_nothing(target, folder):
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    stale = {"weight_map": {HEAD: "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert load(folder, "reference").fingerprint == load(target, "reference").fingerprint


def test_a_quantised_checkpoint_may_hold_only_what_changes_no_weight(tmp_path):
    (folder, _), module = save_quantised(tmp_path, "w8a8"), "model.layers.0.self_attn"
    expected, zeros = our_logits(load(folder, "reference"), TOKENS), torch.zeros(128, 1, dtype=torch.int8)
    scales = {f"{module}.{name}": torch.ones(1) for name in ("k_scale", "v_scale", "q_proj.input_scale")}
    edit_tensors(folder, scales | {f"{module}.q_proj.weight_zero_point": zeros})
    assert torch.equal(our_logits(load(folder, "reference"), TOKENS), expected)
    for name, tensor in (("bias", torch.ones(128)), ("weight_zero_point", zeros + 1)):
        edit_tensors(folder, {f"{module}.q_proj.{name}": tensor})
        with pytest.raises(SetupError, match=rf"q_proj\.{name}"):
            load(folder, "reference")


@pytest.mark.parametrize(
    "more", [{"attn_factor": 0.5}, {"mscale": 2.0, "mscale_all_dim": 0.5}, {"factor": None}]
)
def test_yarn_has_transformers_logits_with_any_parameters(folder, more):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    edit_json(folder / "config.json", rope_scaling=yarn | more)
    assert_logits_are_transformers(folder)


def test_markers_listed_only_in_the_tokenizers_settings_are_tokens(target, folder):
    edit_json(folder / "tokenizer.json", added_tokens=[])
    markers = {"1": {"content": "<|start|>", "special": True}, "2": {"content": "<|end|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=markers)
    ids = PromptEncoder(folder).encode_chat(build_request(CHAT, {}).chat)
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, add_generation_prompt=True)
    assert (ids, len(ids)) == (theirs["input_ids"], 21)
    assert tokenizer_hash(folder) == tokenizer_hash(target)


def test_an_end_token_that_only_the_settings_add_ends_the_text(tmp_path):
    folder = save_model(tmp_path, vocab_size=320, eos_token_id=None)
    added = {str(VOCAB_SIZE): {"content": "<|done|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, eos_token="<|done|>")
    assert read_eos_token_ids(folder) == {AutoTokenizer.from_pretrained(folder).eos_token_id} == {VOCAB_SIZE}


def test_a_named_token_that_the_model_has_no_row_for_stays_text(target, folder):
    edit_json(folder / "tokenizer_config.json", pad_token="[PAD]")
    assert read_tokenizer(folder).encode("[PAD]").ids == read_tokenizer(target).encode("[PAD]").ids
    assert tokenizer_hash(folder) == tokenizer_hash(target)


def test_a_checkpoints_own_code_is_never_run(target, folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Tokenizer"]})
    assert load(folder, "reference").fingerprint == load(target, "reference").fingerprint
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "defaults"),
    [
        ({"eos_token_id": EOS, "top_p": None, "num_return_sequences": 4}, {}),
        ({"top_k": 1}, {"top_k": 1}),
        ({"top_k": -1, "min_p": 0.1}, {"top_k": 0, "min_p": 0.1}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20.0}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
        (
            {"repetition_penalty": 1.1, "presence_penalty": 1},
            {"repetition_penalty": 1.1, "presence_penalty": 1},
        ),
    ],
)
def test_sampling_defaults_are_those_that_the_file_sets(folder, settings, defaults):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert read_sampling_defaults(folder) == defaults


def test_sampling_defaults_are_read_as_transformers_saves_them(tmp_path):
    assert read_sampling_defaults(tmp_path) == {}
    GenerationConfig(do_sample=True, temperature=0.7).save_pretrained(tmp_path)
    assert read_sampling_defaults(tmp_path) == {"temperature": 0.7}


@pytest.mark.parametrize("setting", [{"top_p": 1.5}, {"top_k": 2.5}, {"temperature": "hot"}, {"min_p": True}])
def test_a_sampling_default_out_of_range_names_its_file(folder, setting):
    edit_json(folder / "generation_config.json", **setting)
    with pytest.raises(SetupError, match=r"generation_config\.json") as refusal:
        read_sampling_defaults(folder)
    assert next(iter(setting)) in str(refusal.value)
    assert read_eos_token_ids(folder) == {EOS}


def test_results_are_kept_by_content_and_need_no_cache(folder, tmp_path, monkeypatch):
    def read_afresh():
        transformers_link._results.clear()
        return tokenizer_hash(folder)

    monkeypatch.setenv("FOREDRAFT_CACHE_DIR", str(folder / "config.json" / "no folder"))
    expected = read_afresh()
    monkeypatch.setenv("FOREDRAFT_CACHE_DIR", str(tmp_path / "cache"))
    assert read_afresh() == expected
    (entry,) = tmp_path.glob("cache/*/*")
    entry.write_text(entry.read_text()[:99])
    assert read_afresh() == expected
    with monkeypatch.context() as without:
        without.delattr(transformers_calls, "answer")
        assert read_afresh() == expected
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<|pad|>", "<|dap|>"))
    assert tokenizer_hash(folder) != expected


def test_a_process_without_torch_reads_the_same_and_stays_without(target, tmp_path, monkeypatch):
    script = """
import sys, pathlib
from foredraft_common.model_files import read_sampling_defaults, tokenizer_hash
from foredraft_engine.config import ModelConfig
from foredraft_router.inputs.prompts import PromptEncoder
folder = pathlib.Path(sys.argv[1])
PromptEncoder(folder), read_sampling_defaults(folder)
print(ModelConfig.read(folder), tokenizer_hash(folder), "torch" in sys.modules)
"""
    expected = f"{ModelConfig.read(target)} {tokenizer_hash(target)} False\n"
    monkeypatch.setenv("FOREDRAFT_CACHE_DIR", str(tmp_path))
    assert run("-c", script, str(target), command=[sys.executable]).stdout == expected
    assert len(list(tmp_path.glob("model-files/*.json"))) == 3
