"""Tiny models with recurrent layers, whose chats have the markers of Qwen3.5's."""

from tokenizers import AddedToken
from transformers import AutoTokenizer

from foredraft_kv.saving_points import Anchors
from support.tiny_models import EOS, HYBRID_SETTINGS, VOCAB_SIZE, save_model

START, THINK, TOOL_CALL = 1, VOCAB_SIZE, VOCAB_SIZE + 1
ANCHORS = Anchors(frozenset({START, EOS}), frozenset({THINK, TOOL_CALL}))


def save_hybrid_model(folder, family="qwen3.5", **settings):
    sizes = {"max_position_embeddings": 4608, "vocab_size": VOCAB_SIZE + 2}
    save_model(folder, **HYBRID_SETTINGS[family] | sizes | settings)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in ("<think>", "<tool_call>")])
    tokenizer.save_pretrained(folder)
    return folder
