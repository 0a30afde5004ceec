"""Published quantised checkpoints, int8 weights and the 8-bit KV cache: loading, refusing and sizing."""

import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from foredraft.errors import SetupError
from foredraft_cli.doctor.random_model import QWEN3_8B
from foredraft_engine.backends import factory
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.backends.cpu.backend import kernel_paths
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.config import ModelConfig
from foredraft_engine.models.builder import Slice
from foredraft_engine.models.loader import Loader
from foredraft_engine.models.unpacker import read_weight
from foredraft_engine.runner import Runner
from support.logits import error, load, our_logits
from support.processes import run
from support.quantised_models import FORMATS, compressed_tensors, save_quantised
from support.rig import Rig, draft_model, random_tokens
from support.shards import Shards
from support.tiny_models import save_model

TOKENS = [0, 258, *random_tokens(40)]
FASTEST = kernel_paths()[0]
# Matrices of 32 by 64, packed by compressed-tensors 0.20.0 and AutoAWQ 0.2.7. Each `expected` is what the
# same library unpacks, and the metadata holds each quantization_config.
LIBRARY_VECTORS = Path(__file__).with_name("packed_by_libraries.safetensors")
AWQ, FP8 = {"quant_method": "awq"}, {"quant_method": "fp8"}
INT4 = {"num_bits": 4, "group_size": 128}


def parse(quantisation, **sizes):
    return ModelConfig.parse({**QWEN3_8B, **sizes, "quantization_config": quantisation})


def packed(**weights):
    return compressed_tensors("pack-quantized", **INT4 | weights)


@pytest.mark.parametrize("name", ["symmetric", "asymmetric", "fp8_blocks", "fp8_channels", "awq"])
def test_what_a_formats_own_library_packed_is_unpacked_exactly_in_any_part(tmp_path, name):
    shutil.copy(LIBRARY_VECTORS, tmp_path / "model.safetensors")
    with safe_open(LIBRARY_VECTORS, "pt") as file:
        config, expected = parse(json.loads(file.metadata()[name])), file.get_tensor(f"{name}.expected")
    for rows, columns in [
        (range(32), range(64)),
        (range(11, 29), range(32, 64)),
        (range(21, 22), range(3, 30)),
    ]:
        part = read_weight(
            Checkpoint(tmp_path), config.quantisation, Slice(name, 32, 64, rows, columns)
        ).dequantise()
        assert torch.equal(part, expected[rows.start : rows.stop, columns.start : columns.stop].float())


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_matches_its_dequantised_twin_whole_and_on_two_ranks(tmp_path, name):
    folder, twin = save_quantised(tmp_path, name, attention_bias=True)
    exact = our_logits(load(twin, "reference"), TOKENS)
    assert torch.equal(our_logits(load(folder, "reference"), TOKENS), exact)
    assert error(our_logits(Shards(folder, "reference", 2), TOKENS), exact) < 0.002
    for model in (*(load(folder, path) for path in kernel_paths()), Shards(folder, FASTEST, 2)):
        assert error(our_logits(model, TOKENS), exact) < 0.02


def test_a_quantised_model_drafts(tmp_path):
    folder, twin = save_quantised(tmp_path, "awq")
    result = Rig(twin, model=draft_model(folder), k=2).generate(TOKENS, 60)
    assert result.accepted > 30


def test_int8_leaves_published_matrices_alone_and_takes_the_rest(tmp_path):
    folder, _ = save_quantised(tmp_path, "fp8 channel")
    config, checkpoint = ModelConfig.read(folder), Checkpoint(folder)
    plain, int8 = (
        Loader(config, config.shard(), checkpoint, ReferenceBackend(int8=on)) for on in (False, True)
    )
    plain, int8 = plain.load(), int8.load()
    assert torch.equal(plain.layers[0].attention.out.weight, int8.layers[0].attention.out.weight)
    assert 0 < error(int8.head.weight, plain.head.weight) < 0.01


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_setting_costs_a_little_and_has_its_own_fingerprint(tmp_path, backend):
    target = save_model(tmp_path, head_dim=64)
    settings = [{}, {"int8": True}, {"kv_int8": True}, {"int8": True, "kv_int8": True}]
    plain, *others = (
        Runner(target, factory.create_backend(BackendChoice(backend, **one)), 8) for one in settings
    )
    assert len({runner.fingerprint for runner in (plain, *others)}) == len(settings)
    assert all(0 < error(our_logits(one, TOKENS), our_logits(plain, TOKENS)) < 0.08 for one in others)
    assert plain.storage.block_bytes == 16 * plain.config.kv_bytes_per_token
    assert others[1].storage.block_bytes == 16 * plain.config.cache.token_bytes(int8=True)


def test_only_a_quantised_models_fingerprint_has_a_scheme_in_it():
    plain, awq = asdict(parse(None)), asdict(parse(AWQ))
    assert plain["quantisation"] is None
    assert {name for name in awq if awq[name] != plain[name]} == {"quantisation"}
    assert awq != asdict(parse(AWQ | {"group_size": 64}))


@pytest.mark.parametrize(
    ("quantisation", "cause"),
    [
        ("awq", "quantization_config is 'awq'"),
        ({}, "quant_method is None"),
        *(
            ({"quant_method": name}, f"quant_method is '{name}'")
            for name in ("gptq", "bitsandbytes", "mxfp4")
        ),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (AWQ | {"bits": 3}, "bits is 3"),
        (AWQ | {"zero_point": False}, "zero_point is False"),
        (AWQ | {"group_size": 16}, "group_size .* of 16 inputs"),
        (AWQ | {"modules_to_not_convert": ["k_proj"]}, r"layers\.0\.self_attn\.k_proj is left out"),
        (AWQ | {"modules_to_not_convert": "mlp"}, "modules_to_not_convert must be a list"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (FP8 | {"scale_fmt": "ue8m0"}, "scale_fmt is 'ue8m0'"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (packed(num_bits=2), "num_bits is 2"),
        (packed(num_bits=8), "strategy is 'group'"),
        (packed(num_bits=8, group_size=None, symmetric=False), "symmetric is False"),
        (packed(type="float"), "type is 'float'"),
        (packed(actorder="group"), "actorder is 'group'"),
        (packed(actorder=True), "actorder is True"),
        (packed(strategy="tensor_group"), "strategy is 'tensor_group'"),
        (packed(activations={"num_bits": 8}), "input_activations"),
        (packed(ignore=["re:("]), r"'\(' is no regular expression"),
        (packed() | {"format": "int-quantized"}, "num_bits is 4"),
        (packed() | {"format": "marlin-24"}, "format is 'marlin-24'"),
        (packed() | {"format": "float-quantized"}, "type is 'int'"),
        (packed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.*sparse-24"),
        (packed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (packed() | {"config_groups": {"W4A16": ["Linear"]}}, "W4A16"),
        (packed() | {"config_groups": {"a": {"weights": INT4, "targets": ["Embedding"]}}}, "embed_tokens"),
        (
            packed()
            | {"config_groups": {"a": {"weights": INT4}, "b": {"weights": INT4 | {"group_size": 64}}}},
            "config_groups must hold one scheme",
        ),
    ],
)
def test_other_schemes_and_options_are_refused_by_name(quantisation, cause):
    with pytest.raises(SetupError, match=cause):
        parse(quantisation)


def test_other_spellings_of_a_scheme_and_scales_for_a_kv_cache_change_nothing():
    assert parse(FP8 | {"kv_cache_scheme": "static"}) == parse(FP8)
    assert parse(packed() | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}) == parse(packed())
    assert parse({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}) == parse(FP8)
    assert parse(None, compression_config=packed()) == parse(packed())
    assert parse(None, compression_config={"sparsity_config": {"format": "dense"}}) == parse(None)


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model", "model"])
def test_a_multimodal_config_leaves_modules_out_by_the_names_in_its_checkpoint(prefix):
    quantisation = packed() | {"ignore": ["lm_head", f"{prefix}.layers.1.mlp.down_proj"]}
    raw = {"model_type": "gemma3", "text_config": {}, "quantization_config": quantisation}
    assert ModelConfig.parse(raw).quantisation.floats == (
        "model.embed_tokens",
        "model.layers.1.mlp.down_proj",
    )


def test_mixtrals_experts_are_not_taken_for_its_router():
    mixtral = QWEN3_8B | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
    published, plain = (
        ModelConfig.parse(mixtral | {"quantization_config": AWQ | more})
        for more in ({"modules_to_not_convert": ["gate"]}, {})
    )
    assert published.weight_bytes() == plain.weight_bytes()


def test_groups_that_only_the_tensors_reorder_are_refused(tmp_path):
    folder, _ = save_quantised(tmp_path, "w4a16")
    path, in_order = folder / "model.safetensors", torch.arange(128, dtype=torch.int32) // 64
    tensors, expected = load_file(path), our_logits(load(folder, "reference"), TOKENS)

    def logits_with(groups):
        save_file(tensors | {"model.layers.0.mlp.up_proj.weight_g_idx": groups}, tmp_path / "next")
        (tmp_path / "next").replace(path)
        return our_logits(load(folder, "reference"), TOKENS)

    assert torch.equal(logits_with(in_order), expected)
    assert torch.equal(logits_with(torch.full_like(in_order, -1)), expected)
    with pytest.raises(SetupError, match=r"up_proj\.weight_g_idx reorders"):
        logits_with(in_order.flip(0))


def test_a_scheme_is_read_without_torch():
    script = f"""
import sys
from foredraft_engine.config import ModelConfig
config = ModelConfig.parse({ {**QWEN3_8B, "quantization_config": AWQ} })
print(config.quantisation.layout, "torch" in sys.modules)
"""
    assert run("-c", script, command=[sys.executable]).stdout.split() == ["awq", "False"]


def test_ranks_that_cut_groups_too_finely_are_refused_with_those_that_do_not():
    with pytest.raises(SetupError, match=r"--tp 16 cannot shard .* quantised .* are 1, 2, 4, 8$"):
        parse(AWQ, intermediate_size=11008).check_ranks(16)
    parse(FP8, intermediate_size=11008).check_ranks(16)


def test_tensors_that_contradict_the_scheme_are_named(tmp_path):
    folder, _ = save_quantised(tmp_path, "awq")
    int8, _ = save_quantised(tmp_path / "other", "w8a8")
    raw = json.loads((folder / "config.json").read_text())
    for where, quantisation, cause in [
        (folder, AWQ | {"group_size": 32}, r"q_proj\.qzeros .* of shape \(2, 16\)"),
        (int8, FP8, r"q_proj\.weight .* is I8 .* calls for F8_E4M3"),
    ]:
        (where / "config.json").write_text(json.dumps(raw | {"quantization_config": quantisation}))
        with pytest.raises(SetupError, match=cause):
            load(where, FASTEST)


def test_the_cache_gets_the_memory_that_quantisation_saves(monkeypatch):
    def tokens(quantisation=None, **choice):
        return 16 * factory.count_blocks(parse(quantisation), BackendChoice("cpu", **choice), None)

    monkeypatch.setattr(factory, "memory_bytes", lambda: 20 * 10**9)
    assert 1.9 < tokens(kv_int8=True) / tokens() < 2
    monkeypatch.setattr(factory, "memory_bytes", lambda: 10 * 10**9)
    with pytest.raises(SetupError, match=r"need 16\.4 GB"):
        tokens()
    assert 0 < tokens(FP8) < tokens(int8=True) < tokens(AWQ)
    assert tokens(FORMATS["w8a8"][0]) == tokens(FORMATS["fp8 channel"][0])
