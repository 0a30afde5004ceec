"""Measures a model's perplexity on a text file, through Foredraft's own engine, for one setting.

The text is cut into windows that are read apart. Every token of a window but the first is scored.
"""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from foredraft.errors import ForedraftError, SetupError
from foredraft_cli.flags import BackendName, Weights
from foredraft_cli.loading import Compute, choose_backend
from foredraft_common.model_files import locate, read_tokenizer
from foredraft_engine.backends.factory import create_backend
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from foredraft_kv import blocks_for

_STEP_TOKENS = 256


def sum_losses(runner: Runner, window: Sequence[int]) -> float:
    """The negative log-likelihood of all tokens but the first, in nats."""
    blocks, total = list(range(runner.blocks)), 0.0
    for start in range(0, len(window) - 1, _STEP_TOKENS):
        following = window[start + 1 : start + 1 + _STEP_TOKENS]
        rows = len(following)
        logits = runner.forward([Segment(window[start : start + rows], blocks, start, start, rows)])
        wanted = torch.tensor(following, device=logits.device)
        total += float(torch.nn.functional.cross_entropy(logits, wanted, reduction="sum"))
    return total


def measure(options: argparse.Namespace) -> None:
    folder = locate(options.model, weights=True)
    text = options.text.read_text(encoding="utf-8")
    tokens = read_tokenizer(folder).encode(text, add_special_tokens=False).ids[: options.tokens]
    if len(tokens) < options.tokens:
        raise SetupError(f"{options.text} has {len(tokens)} tokens, and --tokens asks for {options.tokens}")
    compute = Compute(
        options.backend, None, options.threads, None, options.weights, kv_dtype=options.kv_cache_dtype
    )
    backend = create_backend(choose_backend(compute))
    runner = Runner(folder, backend, blocks_for(options.window))
    if options.window > runner.context_length:
        raise SetupError(f"--window exceeds the model's context of {runner.context_length} tokens")
    loss, scored, began = 0.0, 0, time.monotonic()
    for start in range(0, len(tokens) - 1, options.window):
        window = tokens[start : start + options.window]
        loss += sum_losses(runner, window)
        scored += len(window) - 1
        progress = f"{start + len(window)} of {len(tokens)} tokens after {time.monotonic() - began:.0f} s"
        print(f"{progress}: {math.exp(loss / scored):.4f}", file=sys.stderr, flush=True)
    print(f"perplexity {math.exp(loss / scored):.4f} over {scored} tokens; {backend.identity}")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--weights", type=Weights, choices=list(Weights), default=Weights.bfloat16)
    parser.add_argument("--kv-cache-dtype", type=Weights, choices=list(Weights), default=Weights.bfloat16)
    parser.add_argument("--backend", type=BackendName, choices=list(BackendName))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=20480)
    parser.add_argument("--window", type=int, default=2048)
    options = parser.parse_args(arguments)
    if min(options.tokens, options.window) < 2:
        parser.error("--tokens and --window must be at least 2")
    measure(options)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (ForedraftError, OSError) as error:
        sys.exit(f"error: {error}")
