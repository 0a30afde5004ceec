"""Times steps of a random-weight model of Qwen3-8B's shape on one GPU, against the targets for an H100.

It exits with 1 if a target is missed.
"""

import argparse
import gc
import json
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from foredraft.errors import ForedraftError
from foredraft_cli.doctor.random_model import QWEN3_8B, RandomModel, median_seconds, memory_speed
from foredraft_common.model_files import read_json
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.config import ModelConfig


def time_transformers(raw: Mapping[str, Any], device: torch.device, context: int, repeats: int) -> float:
    """Greedy decoding with its default attention and cache, not compiled."""
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**raw), dtype=torch.bfloat16).eval()
    with torch.inference_mode():
        prompt = torch.arange(context, device=device)[None] % model.config.vocab_size
        cache, tokens = model(prompt, use_cache=True, logits_to_keep=1).past_key_values, [0]

        def step() -> None:
            logits = model(prompt.new_tensor([tokens[-1:]]), past_key_values=cache, use_cache=True).logits
            tokens.append(int(logits[0, -1].argmax()))

        return median_seconds(step, repeats)


def measure(
    raw: Mapping[str, Any],
    device: torch.device,
    context: int,
    repeats: int,
    *,
    exact: bool = True,
    speed: float | None = None,
) -> dict[str, Any]:
    backend = CudaBackend(device, exact=exact)
    speed = speed or memory_speed(device)
    model = RandomModel(ModelConfig.parse(raw), backend, context, device)
    one, many = (median_seconds(partial(model.step, rows), repeats) for rows in (1, 16))
    step_bytes = model.step_bytes
    # Both models need not fit at once.
    del model
    gc.collect()
    theirs = time_transformers(raw, device, context, repeats)
    share, cost, gain = step_bytes / one / speed, many / one, theirs / one
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter",
        "backend": backend.identity,
        "context": context,
        "step_bytes": step_bytes,
        "memory_bytes_per_s": speed,
        "seconds": {"1 row": one, "16 rows": many, "transformers": theirs},
        "targets": [
            {"name": "share of memory speed", "value": share, "target": ">= 0.80", "met": share >= 0.8},
            {"name": "16 rows over 1", "value": cost, "target": "<= 1.15", "met": cost <= 1.15},
            {"name": "speed over transformers", "value": gain, "target": ">= 2", "met": gain >= 2},
        ],
    }


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--config", type=Path, help="another model's config.json")
    parser.add_argument("--context", type=positive, default=1024, help="tokens before the timed steps")
    parser.add_argument("--repeats", type=positive, default=100)
    parser.add_argument("--memory-speed", type=positive, metavar="GB/S", help="default: measured")
    parser.add_argument("--no-exact", action="store_true", help="use cuBLAS")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    raw = read_json(options.config) if options.config else QWEN3_8B
    speed = options.memory_speed and options.memory_speed * 1e9
    report = measure(
        raw, options.device, options.context, options.repeats, exact=not options.no_exact, speed=speed
    )
    if options.json:
        print(json.dumps(report))
    else:
        print(f"{report['device']}; {report['backend']}; {report['memory_bytes_per_s'] / 1e9:.0f} GB/s")
        print(", ".join(f"{name}: {seconds * 1e3:.2f} ms" for name, seconds in report["seconds"].items()))
        for one in report["targets"]:
            print(
                f"{one['name']:25}{one['value']:6.2f}  {one['target']:9}{'met' if one['met'] else 'MISSED'}"
            )
    return 0 if all(one["met"] for one in report["targets"]) else 1


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except ForedraftError as error:
        sys.exit(f"error: {error}")
