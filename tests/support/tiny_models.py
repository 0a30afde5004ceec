"""Tiny random Llama checkpoints with a byte-level tokenizer."""

import itertools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
EOS = 2
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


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


def save_model(folder, seed=0, noise=0.0, edit=None, swap=None, **config):
    """Saves a bfloat16 model. The same seed with some `noise` makes a drafter that often agrees."""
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
    model = LlamaForCausalLM(LlamaConfig(**settings | config))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.uniform_(0.5, 1.5)
        for weight in model.parameters():
            weight += noise * weight.std() * torch.randn_like(weight)
        if edit:
            edit(model)
    model.to(torch.bfloat16).save_pretrained(folder)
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
