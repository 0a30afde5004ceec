"""Tiny random checkpoints with a byte-level tokenizer."""

import copy
import itertools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
EOS = 2
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 32}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 64}
_QWEN3_MOE = {"family": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
_GEMMA4 = {
    "family": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 64,
    "sliding_window": 18,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    # Unequal, so that a transposed state cannot pass.
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
# The families with recurrent layers.
HYBRID_SETTINGS = {
    "qwen3.5": {**_QWEN3_5, "family": "qwen3_5_text"},
    "qwen3.5 moe": {
        **_QWEN3_5,
        **_QWEN3_MOE,
        "family": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": 40,
    },
}
# Settings for `save_model` that between them use everything in which the families differ. 70 tokens pass
# every window and every original context.
FAMILY_SETTINGS = {
    "llama 2": {"num_key_value_heads": 4, "dtype": torch.float16},
    "llama, biased, linear": {
        "attention_bias": True,
        "max_position_embeddings": 32,
        "rope_parameters": {"rope_type": "linear", "factor": 16.0},
    },
    "llama 3": {
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 1000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "mistral": {"family": "mistral", "sliding_window": 21, "head_dim": 32},
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True, "dtype": torch.float32},
    "qwen2, upper window": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "qwen3": {"family": "qwen3", "head_dim": 24, "num_key_value_heads": 1},
    "qwen3, yarn": {"family": "qwen3", "max_position_embeddings": 128, "rope_parameters": _YARN},
    "mixtral": {"family": "mixtral", **_EXPERTS, "sliding_window": 21},
    "granite": {
        "family": "granitemoe",
        **_EXPERTS,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.15,
        "logits_scaling": 2.0,
        "rms_norm_eps": 0.05,
    },
    "qwen3 moe": {**_QWEN3_MOE, "norm_topk_prob": True},
    "qwen3 moe, a dense layer": {**_QWEN3_MOE, "mlp_only_layers": [0]},
    "gpt-oss": {
        "family": "gpt_oss",
        **_EXPERTS,
        "head_dim": 16,
        "sliding_window": 19,
        "max_position_embeddings": 512,
        "rope_parameters": {**_YARN, "factor": 16.0, "truncate": False},
    },
    "gemma 3": {
        "family": "gemma3_text",
        "num_hidden_layers": 6,
        "head_dim": 32,
        "sliding_window": 18,
        "query_pre_attn_scalar": 200,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
        },
    },
    "gemma 4, shared KV": {
        **_GEMMA4,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "gemma 4 moe": {
        **_GEMMA4,
        "num_hidden_layers": 3,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 3,
        "moe_intermediate_size": 64,
    },
    "phi-3": {"family": "phi3", "pad_token_id": 0, "sliding_window": 21},
    "phi-4 mini": {
        "family": "phi3",
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        "original_max_position_embeddings": 32,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0] * 6,
            "long_factor": [1.0, 1.5, 2.0, 4.0, 8.0, 9.0],
        },
    },
}


def save_tokenizer(folder, swap=None):
    """One token for each byte. `swap` names two ids to exchange."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    if swap:
        tokens[swap[0]], tokens[swap[1]] = tokens[swap[1]], tokens[swap[0]]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def randomise_vectors(model):
    """Ones and zeros would hide a missing term."""
    for name, weight in model.state_dict().items():
        if weight.ndim == 1 or name.endswith("_bias"):
            weight.uniform_(0.5, 1.5)
        if name.endswith("A_log"):
            # Slow decay, so that the state remembers the first tokens.
            weight.uniform_(-5, -2)
        if name.endswith("gate_up_proj_bias"):
            # Some reach the clamps of gpt-oss.
            weight[:, ::7].uniform_(-9, 9)
        if name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            # Its scores have no other scale, and peaked ones would magnify every rounding.
            weight *= len(weight) ** -0.5


def save_model(
    folder, seed=0, noise=0.0, edit=None, swap=None, family="llama", dtype=torch.bfloat16, **config
):
    """Saves a model. The same seed with some `noise` makes a drafter that often agrees."""
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "bos_token_id": 1,
        "eos_token_id": EOS,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **copy.deepcopy(settings | config)))
    with torch.no_grad():
        randomise_vectors(model)
        for weight in model.parameters():
            weight += noise * weight.std() * torch.randn_like(weight)
        if edit:
            edit(model)
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder, swap)
    return folder


def save_reciter(folder, text, **config):
    """Saves a model that follows each token of `text` with the next. No token may occur twice in it."""
    save_tokenizer(folder)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert len(set(tokens)) == len(tokens)

    def recite(model):
        for weight in model.parameters():
            weight.fill_(weight.ndim == 1)
        for place, (token, following) in enumerate(itertools.pairwise(tokens)):
            model.model.embed_tokens.weight[token, place] = 1
            model.lm_head.weight[following, place] = 5

    return save_model(folder, edit=recite, **config)
