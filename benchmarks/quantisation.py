"""Measures the speed of plain decoding with int8 weights, and the tokens that an 8-bit KV pool holds.

All settings are loaded at once and take turns, so that a busy machine slows them alike.
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

from foredraft.errors import ForedraftError
from foredraft_cli.loading import Compute, choose_backend
from foredraft_common.model_files import locate
from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.backends.factory import DEFAULT_KV_BYTES, create_backend
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SamplingMetadata, SequenceData
from foredraft_engine.step import Segment
from foredraft_kv import BLOCK_SIZE, blocks_for

_PROMPT_TOKENS = 64


def decoding_speed(runner: Runner, count: int) -> float:
    """Tokens a second for one greedy request, its prompt aside."""
    tokens = [at % runner.config.vocab_size for at in range(_PROMPT_TOKENS)]
    seq_data, blocks = (
        SequenceData(tokens, len(tokens), SamplingParams(temperature=0), b""),
        list(range(runner.blocks)),
    )
    runner.execute([Segment(tokens[:-1], blocks, 0, 0, 1)], [SamplingMetadata(0, seq_data)])
    began = time.perf_counter()
    for at in range(len(tokens) - 1, len(tokens) - 1 + count):
        (choice,) = runner.execute([Segment(tokens[-1:], blocks, at, at, 1)], [SamplingMetadata(0, seq_data)])
        tokens.append(choice.token)
    return count / (time.perf_counter() - began)


def measure(folder: Path, choice: BackendChoice, tokens: int, rounds: int) -> None:
    settings = {
        "bfloat16": choice,
        "int8 weights": replace(choice, int8=True),
        "int8 weights and KV": replace(choice, int8=True, kv_int8=True),
    }
    blocks = blocks_for(_PROMPT_TOKENS + tokens)
    runners = {name: Runner(folder, create_backend(one), blocks) for name, one in settings.items()}
    speeds: dict[str, list[float]] = {name: [] for name in settings}
    for runner in runners.values():
        decoding_speed(runner, 1)
    for turn in range(rounds):
        for name, runner in runners.items():
            speeds[name].append(decoding_speed(runner, tokens))
        print(f"round {turn + 1} of {rounds}", file=sys.stderr, flush=True)
    held = {name: DEFAULT_KV_BYTES // one.storage.block_bytes * BLOCK_SIZE for name, one in runners.items()}
    for name, ours in speeds.items():
        gains = [one / plain for one, plain in zip(ours, speeds["bfloat16"], strict=True)]
        print(
            f"{name}: {statistics.median(ours):.1f} tokens/s, {statistics.median(gains):.2f}x "
            f"({min(gains):.2f} to {max(gains):.2f}); {held[name]} tokens in {DEFAULT_KV_BYTES >> 30} GiB, "
            f"{held[name] / held['bfloat16']:.2f}x"
        )


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=32, help="decoded in each turn")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(arguments)
    if min(options.tokens, options.rounds) < 1:
        parser.error("--tokens and --rounds must be positive")
    choice = choose_backend(Compute(None, None, options.threads, None))
    measure(locate(options.model, weights=True), choice, options.tokens, options.rounds)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except ForedraftError as error:
        sys.exit(f"error: {error}")
