"""Times a model with recurrent layers on the CPU: decoding, a tree with its commit, and prefill.

The weights are random, in Qwen3.5-0.8B's shape.
"""

import argparse
import statistics
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from experts import memory_probe, memory_speed
from transformers import AutoConfig, AutoModelForCausalLM

from foredraft_cli.doctor.random_model import QWEN3_5_08B, RandomModel, median_seconds
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.machine import count_cores

TREE_ROWS = 8


def dense_twin(shape: Mapping[str, Any]) -> dict[str, Any]:
    """A Qwen3 with as many weights, which its MLPs make up."""
    dense = {**shape, "model_type": "qwen3", "head_dim": 128}
    missing = ModelConfig.parse(shape).weight_count() - ModelConfig.parse(dense).weight_count()
    columns = missing // (3 * shape["hidden_size"] * shape["num_hidden_layers"])
    return dense | {"intermediate_size": shape["intermediate_size"] + round(columns / 128) * 128}


def load(shape: Mapping[str, Any], threads: int, tokens: int) -> RandomModel:
    return RandomModel(ModelConfig.parse(shape), CpuBackend(threads=threads), tokens, torch.device("cpu"))


def time_steps(model: RandomModel, repeats: int) -> tuple[float, float]:
    """Returns one row's seconds, and a tree's cost beside that. They take turns, so that noise hits both."""
    pairs = [
        [median_seconds(partial(model.step, rows), 1) for rows in (1, TREE_ROWS)] for _ in range(repeats)
    ]
    return statistics.median(one for one, _ in pairs), statistics.median(many / one for one, many in pairs)


@torch.inference_mode()
def time_transformers(shape: Mapping[str, Any], tokens: list[int], dtype: torch.dtype) -> float:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=dtype).eval()
    return median_seconds(partial(model, torch.tensor([tokens]), logits_to_keep=1), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=count_cores())
    parser.add_argument("--tokens", type=int, default=512, help="of the prompt")
    parser.add_argument("--repeats", type=int, default=20, help="of each step")
    parser.add_argument("--layers", type=int, default=QWEN3_5_08B["num_hidden_layers"])
    parser.add_argument("--vocab-size", type=int, default=QWEN3_5_08B["vocab_size"])
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="transformers'; bfloat16 is faster only on a CPU with instructions for it",
    )
    given = parser.parse_args()
    if min(given.threads, given.tokens, given.repeats, given.vocab_size) < 1 or given.layers < 4:
        parser.error("the counts must be positive, and --layers at least 4")
    shape = {**QWEN3_5_08B, "num_hidden_layers": given.layers, "vocab_size": given.vocab_size}
    tokens = [at % given.vocab_size for at in range(given.tokens)]
    # Idle torch threads would spin against the kernels' own.
    torch.set_num_threads(1)

    model = load(shape, given.threads, given.tokens)
    with memory_probe() as probe:
        before = memory_speed(probe)
        one, tree = time_steps(model, given.repeats)
        memory = (before + memory_speed(probe)) / 2
    speed = model.step_bytes / one
    print(f"decoding: {one * 1e3:.1f} ms, {speed / memory:.0%} of the memory's {memory / 1e9:.1f} GB/s")
    ours = median_seconds(partial(model.executable.run, [model.blocks.segment(tokens, 0, 1)]), 3)
    del model

    _, dense = time_steps(load(dense_twin(shape), given.threads, given.tokens), given.repeats)
    print(f"a tree of {TREE_ROWS} with its commit: {tree:.2f}x one row; in a dense model {dense:.2f}x")

    torch.set_num_threads(given.threads)
    theirs = time_transformers(shape, tokens, getattr(torch, given.dtype))
    print(f"prefill: {given.tokens / ours:.0f} tokens/s, {theirs / ours:.2f}x transformers' in {given.dtype}")


if __name__ == "__main__":
    main()
