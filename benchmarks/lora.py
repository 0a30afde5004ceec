"""Eight requests on eight LoRA adapters against eight on the base model, in one verifier, taking turns."""

import argparse
import random
import statistics
import time

import torch

from foredraft_cli.loading import Compute, choose_batch, load_target
from foredraft_common.model_files import locate
from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.lora import Pair
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.runner import Model
from foredraft_engine.sampling import SequenceData
from foredraft_kv.keys import adapter_scope
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.scheduling.request import LoadedAdapter, Request
from foredraft_verifier.spec_decode.controller import FixedController
from foredraft_verifier.spec_decode.speculator import Speculator
from foredraft_verifier.verifier import Verifier


def random_adapter(model: Model, name: str, rank: int) -> LoadedAdapter:
    """On all seven projections of every layer."""
    weights = {
        module: Pair(*((0.01 * torch.randn(shape)).bfloat16() for shape in ((rank, inputs), (outputs, rank))))
        for module, (outputs, inputs) in model.config.base_shape.modules().items()
    }
    return LoadedAdapter(name, 0, model.pack_adapter(weights))


def speeds(
    verifier: Verifier, adapters: list[LoadedAdapter | None], prompt_tokens: int, tokens: int
) -> tuple[float, float]:
    """Generated tokens a second: with the prompts' time, and once every request is decoding."""
    requests = []
    for adapter in adapters:
        prompt = random.choices(range(verifier.runner.config.vocab_size), k=prompt_tokens)
        scope = adapter_scope(b"", adapter.digest if adapter else "")
        seq_data = SequenceData(prompt, prompt_tokens, SamplingParams(temperature=0), scope)
        requests.append(Request(seq_data, tokens, lambda output: None, adapter=adapter))
        verifier.add(requests[-1])
    began = time.perf_counter()
    while not all(one.seq_data.output_length for one in requests):
        verifier.step()
    decoding, left = time.perf_counter(), sum(one.room for one in requests)
    while verifier.step():
        pass
    ended = time.perf_counter()
    return len(requests) * tokens / (ended - began), left / (ended - decoding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=48, help="generated for each request")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    if min(given.adapters, given.rank, given.prompt_tokens, given.rounds, given.tokens - 1) < 1:
        parser.error("--tokens must be at least 2, and the other counts positive")
    cache_tokens = 2 * given.adapters * (given.prompt_tokens + given.tokens + 16)
    compute = Compute(None, None, given.threads, cache_tokens, lora=LoraLimits(given.adapters, given.rank))
    with load_target(locate(given.model, weights=True), compute) as model:
        metrics = VerifierMetrics()
        speculator = Speculator(FixedController(0), model.config.vocab_size, None, None, metrics)
        verifier = Verifier(model, speculator, *choose_batch(model.on_gpu, None), metrics)
        runs: dict[str, list[LoadedAdapter | None]] = {
            "base model": [None] * given.adapters,
            "adapters": [random_adapter(model, str(at), given.rank) for at in range(given.adapters)],
        }
        speeds(verifier, runs["adapters"], given.prompt_tokens, 2)
        rounds = [
            [speeds(verifier, run, given.prompt_tokens, given.tokens) for run in runs.values()]
            for _ in range(given.rounds)
        ]
    for at, name in enumerate(("whole requests", "decoding alone")):
        base, adapted = ([one[run][at] for one in rounds] for run in range(len(runs)))
        shares = [ours / plain for ours, plain in zip(adapted, base, strict=True)]
        print(
            f"{name}: {statistics.median(base):.1f} tokens/s on the base model, "
            f"{statistics.median(adapted):.1f} on adapters, {statistics.median(shares):.1%} "
            f"({min(shares):.1%} to {max(shares):.1%})"
        )


if __name__ == "__main__":
    main()
