"""Our logits and transformers', for comparing."""

import itertools

import torch
from transformers import AutoModelForCausalLM

from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment

BACKENDS = [*kernel_paths(), "reference"]
BLOCKS = [7, 2, 5, 0, 3, 6]


def load(folder, path, ranks=None, **options):
    backend = ReferenceBackend() if path == "reference" else CpuBackend(path, 1 if ranks else 2, **options)
    return Runner(folder, backend, 8, ranks=ranks)


def our_logits(runner, tokens):
    """A prefill in two chunks over scattered blocks, then one decoding step."""
    borders = [0, 19, len(tokens) - 1, len(tokens)]
    spans = itertools.pairwise(borders)
    return torch.cat([runner.forward([Segment(tokens[a:b], BLOCKS, a, a, b - a)]).clone() for a, b in spans])


def logits_in_chunks(runner, tokens, chunk, blocks=BLOCKS):
    pieces = [(at, tokens[at : at + chunk]) for at in range(0, len(tokens), chunk)]
    return torch.cat([runner.forward([Segment(one, blocks, at, at, len(one))]).clone() for at, one in pieces])


def their_logits(folder, tokens, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float()


def error(logits, exact):
    return float((logits - exact).norm() / exact.norm())
