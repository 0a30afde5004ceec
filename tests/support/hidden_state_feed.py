"""Feeds a hidden state proposer by hand, with captured layers from transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.hidden_states.loading import load_hidden_state_proposer
from foredraft_engine import cache_layout
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.backends.reference.cache import Cache
from foredraft_engine.hidden_state_store import Fusion
from foredraft_engine.proposer import Draft, DraftBudget, DraftRequest
from foredraft_engine.sampling import SequenceData

# First guesses only, as deep as the drafter goes; and trees, wherever it is unsure.
CHAIN = DraftBudget(60, 0, [0.0] * 64, [0.999] * 2, [0.001] * 2)
TREES = DraftBudget(60, 0, [0.0] * 1024)


@pytest.fixture(autouse=True)
def unrounded_cache(monkeypatch):
    """The reference back end keeps keys and values in float32, so that comparisons can be tight."""
    monkeypatch.setattr(cache_layout, "_BFLOAT16_BYTES", 4)
    monkeypatch.setattr(Cache, "encode", lambda _, heads: heads.contiguous().view(torch.uint8))
    monkeypatch.setattr(Cache, "decode", lambda _, stored: stored.view(torch.float32))


def load(folder, target, backend=None, cache_tokens=4096):
    return load_hidden_state_proposer(folder, target, backend or ReferenceBackend(), cache_tokens)


def load_target(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def hidden_states(model, tokens):
    """Entry `i` is the stream that enters layer `i`, `[token, width]`."""
    return [one[0] for one in model(torch.tensor([tokens]), output_hidden_states=True).hidden_states]


def fuse(spec, states):
    """As a verifier does, but without rounding to bfloat16, so that comparisons can be tight."""
    fusion = Fusion(spec, states[0].shape[1], ReferenceBackend())
    return fusion([states[layer] for layer in sorted(set(spec.layers))])


class Rows:
    def __init__(self, rows, count):
        self.rows, self.count, self.reads = rows, count, []

    def read(self, start, stop):
        assert start < stop <= self.count
        self.reads.append((start, stop))
        return self.rows[start:stop]


def ask(tokens, rows, *, number=0, depth=16, count=None, hint=None, prompt_length=1, **params):
    seq_data = SequenceData(list(tokens), prompt_length, SamplingParams(**{"temperature": 0} | params), b"")
    hidden_states = Rows(rows, len(tokens) - 1 if count is None else count)
    return DraftRequest(number, seq_data, depth, hint=hint or Draft(), hidden_states=hidden_states)


def record_logits(proposer):
    """Returns a list that gains the logits of each pass, `[output, token]`."""
    runner, seen = proposer.drafter.runner, []
    predict = runner.predict

    def recording(*arguments):
        prediction = predict(*arguments)
        seen.append(prediction.logits.cpu().clone())
        return prediction

    runner.predict = recording
    return seen


def paths(draft):
    """Maps the path of each node to its confidence."""
    found = [()]
    for token, parent in zip(draft.tokens, draft.parents, strict=True):
        found.append((*found[parent + 1], token))
    return dict(zip(found[1:], draft.confidences, strict=True))


def best_path(draft):
    nodes, path = paths(draft), ()
    while children := [one for one in nodes if one[:-1] == path]:
        path = max(children, key=nodes.get)
    return list(path)
