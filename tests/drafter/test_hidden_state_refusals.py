import pytest
from safetensors.torch import load_file, save_file

from foredraft.errors import SetupError
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import drafter_kind, read_hidden_state_spec
from support.hidden_state_drafters import KINDS, add_record, change_config, save_drafter
from support.hidden_state_feed import load

IDS = "eagle_aux_hidden_state_layer_ids"
RECORD = {"version": 1, "target": "tiny", "target_embedding_sha256": "0"}


def refusal(folder, target):
    """From the configs alone."""
    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError) as caught:
        read_hidden_state_spec(folder, ModelConfig.read(target))
    return str(caught.value)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("speculators", [False, True])
def test_the_kind_is_recognised(tmp_path, target, kind, speculators):
    assert drafter_kind(save_drafter(tmp_path, target, kind, speculators=speculators)) == kind.removesuffix(
        "2"
    )


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Eagle3LlamaForCausalLM"])
def test_options_in_eagle_config_are_followed(tmp_path, target, name):
    folder = save_drafter(tmp_path, target, "eagle3")
    change_config(folder, architectures=[name], eagle_config={"norm_before_fc": True})
    assert read_hidden_state_spec(folder, ModelConfig.read(target)).norm == "joint"


def test_an_ordinary_model_is_no_hidden_state_drafter(target):
    assert read_hidden_state_spec(target, ModelConfig.read(target)) is None
    with pytest.raises(SetupError, match="no DFlash or EAGLE-3"):
        load(target, target)


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("dflash", {"layer": {"hidden_size": 48}}, "hidden_size is 48"),
        ("dflash", {"layer": {"vocab_size": 300}}, "vocab_size is 300"),
        ("dflash", {"num_target_layers": 36}, "num_target_layers is 36"),
        ("dflash", {"target_layer_ids": [0, 2]}, "target_layer_ids is [0, 2]"),
        ("dflash", {"target_layer_ids": [-1]}, "target_layer_ids is [-1]"),
        ("dflash", {"speculators": True, "aux_hidden_state_layer_ids": [3]}, "aux_hidden_state_layer_ids"),
        ("dflash2", {"mask_token_id": 259}, "mask_token_id is 259"),
        ("eagle3", {"target_hidden_size": 4096}, "target_hidden_size is 4096"),
        ("eagle3", {"draft_vocab_size": 300}, "draft_vocab_size is 300"),
        ("eagle3", {IDS: None}, f"the default of {IDS}"),
        ("eagle3", {"speculators": True, IDS: [2, 18, 33]}, f"{IDS} is [2, 18, 33]"),
        ("eagle3", {"foredraft": RECORD | {"shortlist": [259]}}, "foredraft.shortlist"),
    ],
)
def test_a_drafter_for_another_target_is_refused_by_name(tmp_path, target, kind, options, named):
    message = refusal(save_drafter(tmp_path, target, kind, **options), target)
    assert "another target" in message and named in message


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("dflash", "is_neox_style", False),
        ("dflash", "use_swa", True),
        ("dflash", "swa_window_size", 128),
        ("dflash", "attention_sink_bias", True),
        ("dflash", "attention_value_scale", 0.5),
        ("dflash", "projector_type", "domino"),
        ("dflash", "a_later_invention", 1),
        ("dflash", "mask_token_id", None),
        ("dflash", "block_size", 1),
        ("dflash", "block_size", 1000),
        ("dflash", "output_multiplier", "2"),
        ("dflash2", "draft_ffn_type", "moe"),
        ("dflash2", "conv_group_size", 24),
        ("dflash2", "selector_top_k", 260),
        ("eagle3", "hidden_act", "gelu"),
        ("eagle3", "parallel_drafting", True),
        ("eagle3", "layer_types", ["linear_attention"]),
        ("eagle3", "num_key_value_heads", 3),
        ("eagle3", IDS, "2,4"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, target, kind, name, value):
    assert name in refusal(save_drafter(tmp_path, target, kind, **{name: value}), target)


@pytest.mark.parametrize(
    ("kind", "values", "named"),
    [
        ("dflash", {"architectures": ["DSparkDraftModel"]}, "DSparkDraftModel"),
        ("dflash", {"speculators_model_type": "dspark"}, "dspark"),
        ("dflash", {"dflash_config": [1]}, "dflash_config"),
        ("dflash", {"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ("dflash", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("dflash", {"foredraft": RECORD | {"version": 2}}, "foredraft.version is 2"),
        ("dflash", {"foredraft": {"version": 1, "target": "tiny"}}, "target_embedding_sha256"),
        ("eagle3", {"architectures": ["PEagleDraftModel"]}, "PEagleDraftModel"),
        ("eagle3", {"architectures": ["LlamaForCausalLMEagle4"]}, "LlamaForCausalLMEagle4"),
        ("eagle3", {"model_type": "deepseek_v3"}, "deepseek_v3"),
        ("eagle3", {"fc_norm": True, "norm_before_fc": True}, "norm_before_fc"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(tmp_path, target, kind, values, named):
    assert named in refusal(change_config(save_drafter(tmp_path, target, kind), **values), target)


def test_a_trained_drafter_refuses_a_target_of_the_same_shape(tmp_path, target, draft):
    folder = add_record(save_drafter(tmp_path, target), target, target="my-fine-tune")
    assert load(folder, target).spec.width == 64
    with pytest.raises(SetupError, match="trained for my-fine-tune, and its target_embedding_sha256"):
        load(folder, draft)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("fc.weight", lambda tensor: tensor[:, :64].contiguous()),
        ("d2t", lambda tensor: tensor + 200),
        ("lm_head.weight", None),
        ("midlayer.mlp.up_proj.weight", None),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(tmp_path, target, name, change):
    path = save_drafter(tmp_path, target, "eagle3", draft_vocab_size=100) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    old = tensors.pop(name)
    save_file(tensors | ({name: change(old)} if change else {}), path)
    with pytest.raises(SetupError, match=name.removeprefix("midlayer")):
        load(tmp_path, target)


def test_a_cache_beyond_the_memory_is_refused(tmp_path, target):
    with pytest.raises(SetupError, match="--kv-cache-tokens"):
        load(save_drafter(tmp_path, target), target, cache_tokens=10**12)
