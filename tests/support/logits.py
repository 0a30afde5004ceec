"""Our logits and transformers', for comparing."""

import itertools
from contextlib import contextmanager
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from foredraft_engine import cache_layout
from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.backends.reference.cache import Cache
from foredraft_engine.config import ModelConfig
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from foredraft_kv import BLOCK_SIZE

BACKENDS = [*kernel_paths(), "reference"]
BLOCKS = [7, 2, 5, 0, 3, 6]


def load(folder, path, ranks=None, **options):
    backend = ReferenceBackend() if path == "reference" else CpuBackend(path, 1 if ranks else 2, **options)
    cache = ModelConfig.read(folder).with_int8_cache().cache
    return Runner(folder, backend, 8 * cache.parts + cache.state_parts, ranks=ranks)


@contextmanager
def unrounded_keys():
    """The reference back end then computes in float32 throughout."""
    floats = {
        "encode": lambda _, heads: heads.view(torch.uint8),
        "decode": lambda _, bits: bits.view(torch.float32),
    }
    with mock.patch.object(cache_layout, "_BFLOAT16_BYTES", 4), mock.patch.multiple(Cache, **floats):
        yield


def segment(runner, tokens, start, outputs, parents=(), blocks=BLOCKS):
    """Over scattered blocks, and without those that its window has left behind."""
    window, first, window_blocks = runner.config.cache.window, 0, []
    if window:
        first, skipped = max(0, start + 1 - window.window) // BLOCK_SIZE, bool(runner.config.cache.full)
        window_blocks = [
            block + 8 * (skipped + part) for block in blocks[first:] for part in range(window.parts)
        ]
    state = [
        8 * runner.config.cache.parts + part for part in reversed(range(runner.config.cache.state_parts))
    ]
    return Segment(tokens, blocks, start, start, outputs, parents, 0, window_blocks, first, 2 * state)


def our_logits(runner, tokens):
    """A prefill in two chunks over scattered blocks, then one decoding step."""
    borders = [0, 19, len(tokens) - 1, len(tokens)]
    spans = itertools.pairwise(borders)
    return torch.cat([runner.forward([segment(runner, tokens[a:b], a, b - a)]).clone() for a, b in spans])


def logits_in_chunks(runner, tokens, chunk, blocks=BLOCKS):
    pieces = [(at, tokens[at : at + chunk]) for at in range(0, len(tokens), chunk)]
    return torch.cat(
        [runner.forward([segment(runner, one, at, len(one), blocks=blocks)]).clone() for at, one in pieces]
    )


def their_logits(folder, tokens, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float()


def error(logits, exact):
    return float((logits - exact).norm() / exact.norm())


def rounding_error(folder, logits, exact):
    """Any rounding sends a few rows to other experts, so a mixture's worst quarter of rows is left out."""
    if not ModelConfig.read(folder).experts:
        return error(logits, exact)
    return float(((logits - exact).norm(dim=1) / exact.norm(dim=1)).quantile(0.75))
