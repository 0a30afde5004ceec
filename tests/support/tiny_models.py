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
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.uniform_(0.5, 1.5)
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
