"""Tiny DFlash, DFlash2 and EAGLE-3 checkpoints, in the authors' and the speculators formats.

A random drafter is seldom right. To see drafts accepted, use `save_wheel_target` and `save_wheel_drafter`.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from foredraft_drafter.hidden_states.tables import embedding_sha256
from foredraft_engine.config import ModelConfig
from support.tiny_models import SPECIAL_TOKENS, save_model

KINDS = ("dflash", "dflash2", "eagle3")
MASK = 0
WHEEL = 16
_SECOND = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 5}
_LAYER = {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24}


def _config(target, kind, speculators, layer, options):
    layer = {
        "model_type": "llama" if kind == "eagle3" else "qwen3",
        "num_hidden_layers": 1 if kind == "eagle3" else 2,
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "max_position_embeddings": 512,
        "rope_theta": 500.0,
        "rms_norm_eps": 1e-5,
        **_LAYER,
        **layer,
    }
    entering = [1, 0, target.layers - 1] if kind == "eagle3" else [1, target.layers]
    if kind == "eagle3":
        own = {"draft_vocab_size": target.vocab_size, "eagle_aux_hidden_state_layer_ids": entering}
    else:
        own = {"block_size": 5, "mask_token_id": MASK, **(_SECOND if kind == "dflash2" else {})}
        leaving = [one - 1 for one in entering]
        own |= {"aux_hidden_state_layer_ids": entering} if speculators else {"target_layer_ids": leaving}
    own |= options
    name = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "eagle3": "Eagle3DraftModel"}[kind]
    if speculators:
        return {
            "architectures": [name],
            "speculators_model_type": kind,
            "transformer_layer_config": layer,
            **own,
        }
    if kind == "eagle3":
        return {"architectures": ["LlamaForCausalLMEagle3"], **layer, **own}
    return {"architectures": [name], "num_target_layers": target.layers, **layer, "dflash_config": own}


def _shapes(flat, target, kind, speculators):
    hidden, inner, head_dim = flat["hidden_size"], flat["intermediate_size"], flat["head_dim"]
    queries, keys = flat["num_attention_heads"] * head_dim, flat["num_key_value_heads"] * head_dim
    captured_layers = (
        3 if kind == "eagle3" else len(flat.get("aux_hidden_state_layer_ids") or flat["target_layer_ids"])
    )
    shapes = {"fc.weight": (hidden, captured_layers * target.hidden_size), "norm.weight": (hidden,)}
    for index in range(flat["num_hidden_layers"]):
        joins = kind == "eagle3" and index == 0
        inputs = 2 * hidden if joins else hidden
        layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        layer |= {f"mlp.{part}_proj.weight": (inner, hidden) for part in ("gate", "up")}
        layer["mlp.down_proj.weight"] = (hidden, inner)
        attention = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs), "o": (hidden, queries)}
        for part, shape in attention.items():
            layer[f"self_attn.{part}_proj.weight"] = shape
            if flat.get("attention_bias"):
                layer[f"self_attn.{part}_proj.bias"] = shape[:1]
        if flat["model_type"] == "qwen3":
            layer |= {f"self_attn.{part}_norm.weight": (head_dim,) for part in "qk"}
        if joins:
            layer["hidden_norm.weight"] = (hidden,)
        for part in ("attention", "mlp") if kind == "dflash2" else ():
            size, groups = flat["conv_kernel_size"], hidden // flat["conv_group_size"]
            layer[f"{part}_conv.base_kernel"] = (2, size, hidden)
            layer[f"{part}_conv.kernel_projection.weight"] = (2 * size * groups, hidden)
        prefix = "midlayer" if joins and not speculators else f"layers.{index}"
        shapes |= {f"{prefix}.{name}": shape for name, shape in layer.items()}
    if kind != "eagle3":
        shapes["hidden_norm.weight"] = (hidden,)
    if kind == "dflash2":
        shapes["candidate_selector.hidden_projection.weight"] = (flat["selector_rank"], hidden)
        for side in ("predecessor", "successor"):
            shapes[f"candidate_selector.{side}_codebook"] = (target.vocab_size, flat["selector_rank"])
    if flat.get("norm_before_fc"):
        shapes["input_norm.weight"] = (captured_layers * target.hidden_size,)
    if flat.get("fc_norm"):
        shapes |= {
            f"fc_norm.{capture_layer}.weight": (target.hidden_size,)
            for capture_layer in range(captured_layers)
        }
    if speculators or kind == "eagle3":
        shapes["lm_head.weight"] = (flat.get("draft_vocab_size", target.vocab_size), hidden)
    if speculators:
        shapes["embed_tokens.weight"] = (target.vocab_size, hidden)
    return shapes


def save_drafter(
    folder, target_folder, kind="dflash", *, speculators=False, seed=0, layer=None, edit=None, **options
):
    """Saves a random drafter. `layer` changes its layers' settings, and `options` its method's.

    `edit` may change the dictionary of tensors.
    """
    target = ModelConfig.read(target_folder)
    config = _config(target, kind, speculators, layer or {}, options)
    flat = config | config.get("transformer_layer_config", {}) | config.get("dflash_config", {})
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: torch.rand(shape, generator=generator) + 0.5
        if len(shape) == 1
        else torch.randn(shape, generator=generator) * (0.15 if name.endswith("weight") else 0.6)
        for name, shape in _shapes(flat, target, kind, speculators).items()
    }
    if edit:
        edit(tensors)
    tensors = {name: tensor.to(torch.bfloat16).contiguous() for name, tensor in tensors.items()}
    if (size := flat.get("draft_vocab_size", target.vocab_size)) < target.vocab_size:
        kept = torch.randperm(target.vocab_size, generator=generator)[:size].sort().values
        tensors |= {
            "d2t": kept - torch.arange(size),
            "t2d": torch.isin(torch.arange(target.vocab_size), kept),
        }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def change_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return folder


def add_record(folder, target_folder, **values):
    """Marks a drafter as one that we trained. `values` may hold a `shortlist`."""
    embedding = load_file(target_folder / "model.safetensors")["model.embed_tokens.weight"]
    record = {"version": 1, "target": "tiny", "target_embedding_sha256": embedding_sha256(embedding)}
    return change_config(folder, foredraft=record | values)


def wheel(token, count):
    """The tokens from this one on, as the wheel target continues them. It is not a special one."""
    turns, place = divmod(token - len(SPECIAL_TOKENS), WHEEL)
    return [len(SPECIAL_TOKENS) + turns * WHEEL + (place + step) % WHEEL for step in range(count)]


def save_wheel_target(folder, sharpness=1.0, **config):
    """Saves a model that goes round a wheel of tokens. At a sharpness near 0.12, sampling often leaves it."""

    def turn(model):
        embedding = model.model.embed_tokens.weight
        embedding /= embedding.square().mean(dim=1, keepdim=True).sqrt()
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight *= 0.05
            layer.mlp.down_proj.weight *= 0.05
        model.model.norm.weight.fill_(1)
        model.lm_head.weight.zero_()
        for token in range(len(SPECIAL_TOKENS), len(SPECIAL_TOKENS) + 256):
            model.lm_head.weight[wheel(token, 2)[1]] = embedding[token] * sharpness

    return save_model(folder, edit=turn, **config)


def save_wheel_drafter(folder, target_folder, kind="dflash", *, speculators=False, mimic=False, **options):
    """Saves a drafter that reads each token off the target's hidden state one turn of the wheel earlier.

    So it is right from the second turn on, but only if every hidden state reaches it at its true position.
    To `mimic`, it reads the token before that and applies the target's head, so all its logits are close.
    """
    target = load_file(target_folder / "model.safetensors")
    embedding = target["model.embed_tokens.weight"].float()
    hidden, theta = embedding.shape[1], 30.0
    sharpness = target["lm_head.weight"][len(SPECIAL_TOKENS)].float().norm() / hidden**0.5
    # An EAGLE-3 row lies two positions before the token that it predicts.
    back = (WHEEL - 2 if kind == "eagle3" else WHEEL) + mimic
    angles = back * theta ** -(torch.arange(0, hidden, 2) / hidden)

    def copy_back(tensors):
        for name, tensor in tensors.items():
            tensor.fill_(name.endswith("norm.weight"))
            if name.endswith("base_kernel"):
                tensor[:, 0] = 1
        prefix = next(name for name in tensors if name.endswith("q_proj.bias")).removesuffix("q_proj.bias")
        tensors["fc.weight"][:, :hidden] = torch.eye(hidden)
        tensors[f"{prefix}k_proj.bias"][: hidden // 2] = 8
        tensors[f"{prefix}q_proj.bias"] = 8 * torch.cat([angles.cos(), -angles.sin()])
        if f"{prefix}q_norm.weight" in tensors:
            tensors[f"{prefix}q_norm.weight"] *= 32
        tensors[f"{prefix}v_proj.weight"][:, -hidden:] = torch.eye(hidden)
        tensors[f"{prefix}o_proj.weight"] = 30 * torch.eye(hidden)
        tensors["lm_head.weight"] = target["lm_head.weight"] if mimic else embedding * sharpness

    layer = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    layer |= {"head_dim": hidden, "attention_bias": True, "rope_theta": theta}
    if kind == "eagle3":
        options = {"norm_before_residual": True} | options
    return save_drafter(
        folder, target_folder, kind, speculators=speculators, layer=layer, edit=copy_back, **options
    )
