"""A toy language in which each token follows from the last two, and tiny targets and heads that learn it."""

import functools
import itertools

import torch
from torch.nn import functional

from support.hidden_state_feed import load_target
from support.mtp_heads import GEMMA, GemmaAssistant, QwenHead
from support.tiny_models import HYBRID_SETTINGS, save_model

_FIRST, _SYMBOLS, _LENGTH = 67, 7, 16
_TARGETS = {
    "qwen": HYBRID_SETTINGS["qwen3.5"]
    | {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
    "gemma": GEMMA
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": None,
        "sliding_window": 4,
    },
}


def sentence(first, second, length):
    symbols = [first, second]
    while len(symbols) < length:
        symbols.append((4 * symbols[-2] + symbols[-1] + 1) % _SYMBOLS)
    return [_FIRST + one for one in symbols]


PROMPTS = [sentence(first, 3, 5 + first) for first in range(4)]
_CORPUS = torch.tensor([sentence(*pair, _LENGTH) for pair in itertools.product(range(_SYMBOLS), repeat=2)])


def _fit(weights, loss, steps):
    optimiser = torch.optim.Adam([one.requires_grad_() for one in weights], 0.01)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 0.01 * min(1, 2 * (1 - step / steps))
        optimiser.zero_grad()
        loss(torch.randperm(len(_CORPUS))[:12]).backward()
        optimiser.step()
    for one in weights:
        one.requires_grad_(False)


def _cross_entropy(logits, tokens):
    return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def _train_target(model):
    # With mixed signs, the stream before this norm is no stand-in for what follows it.
    gain = model.model.norm.weight
    gain.copy_(torch.randn_like(gain).sign() - int(not model.config.model_type.startswith("gemma")))

    def loss(rows):
        return _cross_entropy(model(_CORPUS[rows, :-1], use_cache=False).logits[:, 1:], _CORPUS[rows, 2:])

    with torch.enable_grad():
        _fit(list(model.parameters()), loss, 120)


def _train_head(head):
    hidden, shared = head.read(_CORPUS)

    def loss(rows):
        tokens, states, total = _CORPUS[rows], hidden[rows], 0
        ours = shared and {kind: [part[rows] for part in pair] for kind, pair in shared.items()}
        for depth in (1, 2, 3):
            logits, states = head(tokens[:, depth:-1], states[:, :-1], ours)
            total += _cross_entropy(logits, tokens[:, depth + 1 :])
        return total

    _fit(list(head.weights.values()), loss, 80)


@functools.cache
def _train(root, kind):
    target = save_model(root / kind, edit=_train_target, **_TARGETS[kind] | {"initializer_range": 0.1})
    head = (QwenHead if kind == "qwen" else GemmaAssistant)(load_target(target))
    _train_head(head)
    return target, head.save(target if kind == "qwen" else root / "assistant"), head


def trained(tmp_path_factory, kind):
    """Returns the target's folder, the head's, and the plain head. Each process trains a kind once."""
    return _train(tmp_path_factory.getbasetemp() / "trained heads", kind)


def plain_acceptance(head, prompts, answers, depth=3):
    """The draft tokens accepted in a step, if the plain head drafts chains."""
    accepted = steps = 0
    for prompt, answer in zip(prompts, answers, strict=True):
        text, at = prompt + answer, len(prompt) + 1
        while at < len(text):
            truth = text[at : min(at + depth, len(text) - 1)]
            guesses = head.follow(text[:at], truth).argmax(1).tolist()
            right = next((place for place, token in enumerate(truth) if guesses[place] != token), len(truth))
            accepted, steps, at = accepted + right, steps + 1, at + right + 1
    return accepted / steps
