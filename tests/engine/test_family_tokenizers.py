"""The router against small tokenizers and templates that are built the way each family's are."""

import json

import pytest
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer, Qwen2Tokenizer

from foredraft.requests import build_request
from foredraft_common.model_files import read_eos_token_ids
from foredraft_router.inputs.prompts import PromptEncoder
from foredraft_router.outputs.token_text import TokenText

CORPUS = ["Good morning to you. [INST] user system assistant hi  there"] * 9
TEXT = "Good morning,  naïve 🙂 世界\n\tto you �"
INSTRUCT = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
)
CHATML = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% set seen = namespace(users=0) %}"
    "{% for m in messages[::-1] if m.role == 'user' %}{% set seen.users = seen.users + 1 %}{% endfor %}"
    "{% if messages[0].role != 'system' %}<|im_start|>system\n{{ seen.users }} turns<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content.split('</think>')[-1].lstrip('\n') }}"
    "{% if m.tool_calls %}<tool_call>{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"
)


def train(pre_tokenizer, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def save_sentencepiece(folder, *, by_normalizer, legacy):
    """BPE with byte fallback. Llama 2's file puts the first space in by a normalizer, and Mistral's not."""
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab, merges = train(pre_tokenizers.Metaspace(), special_tokens=pieces)
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if by_normalizer:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {
        f"{role}_token": {"__type": "AddedToken", "content": token, "normalized": False}
        for role, token in zip(("unk", "bos", "eos"), special, strict=True)
    }
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": legacy,
        "add_bos_token": True,
        "pad_token": None,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings | {"chat_template": INSTRUCT}))


def save_qwen(folder):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    vocab, merges = train(pre_tokenizers.ByteLevel(add_prefix_space=False), initial_alphabet=alphabet)
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=merges, eos_token="<|im_end|>", chat_template=CHATML)
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "</think>")])
    tokenizer.save_pretrained(folder)


SAVERS = {
    "llama 2": lambda folder: save_sentencepiece(folder, by_normalizer=True, legacy=False),
    "llama 2, legacy": lambda folder: save_sentencepiece(folder, by_normalizer=True, legacy=True),
    "mistral": lambda folder: save_sentencepiece(folder, by_normalizer=False, legacy=False),
    "qwen": save_qwen,
}


@pytest.fixture(params=SAVERS)
def folder(request, tmp_path):
    SAVERS[request.param](tmp_path)
    return tmp_path


def encode_chat(folder, *contents):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return PromptEncoder(folder).encode_chat(build_request(messages, {}).chat), messages


def test_a_chat_gets_the_ids_that_transformers_gives(folder):
    ids, messages = encode_chat(folder, "hi", "<think>so</think>\nGood morning", TEXT)
    reference = AutoTokenizer.from_pretrained(folder)
    assert ids == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert read_eos_token_ids(folder) == {reference.eos_token_id}


@pytest.mark.parametrize("text", [TEXT, " Good", "hi</s>there"])
def test_raw_text_gets_the_ids_that_transformers_gives(folder, text):
    assert PromptEncoder(folder).encode_text(text) == AutoTokenizer.from_pretrained(folder).encode(text)


def test_a_quoted_end_token_stays_text(folder):
    reference = AutoTokenizer.from_pretrained(folder)
    ids, messages = encode_chat(folder, "hi", "there", f"Good {reference.eos_token} morning")
    harmless, _ = encode_chat(folder, "hi", "there", "Good morning")
    assert ids.count(reference.eos_token_id) == harmless.count(reference.eos_token_id)
    assert ids[:12] == harmless[:12]
    assert messages[-1]["content"] in reference.decode(ids)


def test_tokens_bytes_join_to_the_text(folder):
    encoder, text = PromptEncoder(folder), f"{TEXT} <think>so</think>"
    token_text = TokenText(encoder.tokenizer)
    assert b"".join(map(token_text.bytes_of, encoder.encode_text(text))).decode().removeprefix(" ") == text
