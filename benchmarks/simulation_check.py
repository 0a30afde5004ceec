"""Checks the simulation against a real run on this machine.

It fits a cost model to timed steps of the bare model, sends a seeded trace to a real `foredraft serve`, and
prints the latencies that a client saw beside the simulated ones. The fit never sees that run.
Decoding is plain: drafting is not checked. Exits with 1 if a figure is more than 20% off.
Usage: simulation_check.py [MODEL] [--seconds 30] [--threads 1] [--save COSTS.json]
"""

import argparse
import asyncio
import random
import statistics
import sys
import time
from pathlib import Path

import numpy
from local_cluster import serving

from foredraft import AsyncClient
from foredraft_cli.display import print_table
from foredraft_cli.flags import STEP_TOKENS
from foredraft_cli.loading import Compute, load_target
from foredraft_cli.simulate.cluster import Cluster, Setup
from foredraft_cli.simulate.costs import BUILT_IN, CostModel, PodCost, StepCost, read_costs
from foredraft_cli.simulate.trace import Arrival
from foredraft_common.model_files import locate
from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.runner import Model
from foredraft_engine.sampling import SamplingMetadata, SequenceData
from foredraft_engine.step import Segment
from foredraft_kv import blocks_for

TOLERANCE = 0.2
KV_TOKENS = 16384
START_SECONDS = 120
PROMPT_TOKENS, OUTPUT_TOKENS = (16, 320), (8, 48)
# The share of the time that prompts take, which makes requests overlap without a queue that only grows.
READING_SHARE = 0.25
# Requests in the step, rows of each, and tokens before those.
SHAPES = (
    *((requests, 1, start) for requests in (1, 2, 4) for start in (32, 384)),
    *((1, rows, start) for rows, start in ((32, 0), (64, 256), (128, 0), (STEP_TOKENS, 0))),
)
ROUNDS = 5

Latency = tuple[float, float]


def time_step(model: Model, requests: int, rows: int, start: int) -> float:
    size = blocks_for(start + rows)
    blocks = [list(range(index * size, (index + 1) * size)) for index in range(requests)]
    seq_data = SequenceData([1], 1, SamplingParams(temperature=0), b"")
    started = time.perf_counter()
    model.execute(
        [Segment([1] * rows, own, start, start, 1) for own in blocks],
        [SamplingMetadata(row, seq_data) for row in range(requests)],
    )
    return time.perf_counter() - started


def time_shapes(model: Model) -> list[list[float]]:
    return [[time_step(model, *shape) for shape in SHAPES] for _ in range(ROUNDS)]


def fit(rounds: list[list[float]]) -> StepCost:
    """Least relative squares, without the terms that would come out negative."""
    counts = [
        (1, requests * rows, requests, requests * start * (rows == 1), (rows > 1) * rows * (start + rows / 2))
        for requests, rows, start in SHAPES
    ]
    terms = numpy.array(counts) / numpy.median(rounds, axis=0)[:, None]
    while (seconds := numpy.linalg.lstsq(terms, numpy.ones(len(SHAPES)))[0]).min() < -1e-15:
        terms[:, seconds.argmin()] = 0
    return StepCost(**dict(zip(StepCost.model_fields, numpy.abs(seconds).tolist(), strict=True)))


def to_costs(step: StepCost, name: str) -> CostModel:
    verifier = PodCost(
        gpus=1, kv_tokens=KV_TOKENS, step_tokens=STEP_TOKENS, loading_seconds=10.0, step_seconds=step
    )
    description = f"{name}, fitted to timed steps. Drafting was not measured, so its acceptance is 0."
    return read_costs(BUILT_IN).model_copy(
        update={"description": description, "verifier": verifier, "acceptance": 0.0}
    )


def make_trace(costs: CostModel, seconds: float) -> list[Arrival]:
    generator, at, trace = random.Random(0), 0.0, []
    gap = costs.verifier.read_seconds(0, sum(PROMPT_TOKENS) // 2) / READING_SHARE
    while at < seconds:
        trace.append(Arrival(at, generator.randint(*PROMPT_TOKENS), generator.randint(*OUTPUT_TOKENS)))
        at += generator.expovariate(1 / gap)
    return trace


async def send(trace: list[Arrival], address: str, vocab_size: int) -> list[Latency]:
    generator = random.Random(0)

    async def one(arrival: Arrival) -> Latency:
        prompt = generator.choices(range(vocab_size), k=arrival.prompt_tokens)
        await asyncio.sleep(arrival.at)
        stream = client.stream(
            prompt, max_tokens=arrival.output_tokens, temperature=0, ignore_eos=True, speculation="off"
        )
        timing = (await stream.result()).timing
        return timing.first_token_s, timing.decode_s

    async with AsyncClient(address, timeout=START_SECONDS) as client:
        # The first request pays for connecting and for touching fresh memory.
        await one(Arrival(0, PROMPT_TOKENS[1], 2))
        return await asyncio.gather(*map(one, trace))


def summarize(trace: list[Arrival], latencies: list[Latency]) -> dict[str, float]:
    firsts, decodes = zip(*latencies, strict=True)
    return {
        "first token, mean": statistics.mean(firsts),
        "later token, mean": sum(decodes) / sum(arrival.output_tokens - 1 for arrival in trace),
        "whole answer, mean": statistics.mean(map(sum, latencies)),
        "whole answer, p90": statistics.quantiles(map(sum, latencies), n=10)[-1],
    }


def main(model: str, seconds: float, threads: int, save: Path | None) -> None:
    compute = Compute(None, None, threads, KV_TOKENS)
    cluster = serving(model, f"--threads={threads}", f"--kv-cache-tokens={KV_TOKENS}", seconds=START_SECONDS)
    with cluster as address, load_target(locate(model, weights=True), compute) as bare:
        before = time_shapes(bare)
        trace = make_trace(to_costs(fit(before), model), seconds)
        real = summarize(trace, asyncio.run(send(trace, address, bare.config.vocab_size)))
        # Timed on both sides of the run, since a machine's speed drifts.
        costs = to_costs(fit(before + time_shapes(bare)), model)
    requests = Cluster(costs, Setup(1, 0)).replay(trace).requests
    simulated = summarize(
        trace, [(one.first_token_seconds, one.ended_at - one.first_token_at) for one in requests]
    )
    errors = {name: simulated[name] / real[name] - 1 for name in real}
    print(f"{len(trace)} requests. A step's seconds: {costs.verifier.step_seconds}")
    rows = [
        (name, f"{1000 * real[name]:.1f}", f"{1000 * simulated[name]:.1f}", f"{errors[name]:+.0%}")
        for name in real
    ]
    print_table([("", "REAL ms", "SIMULATED ms", "ERROR"), *rows])
    if save:
        save.write_text(costs.model_dump_json(indent=2))
    sys.exit(max(map(abs, errors.values())) > TOLERANCE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=30, help="over which requests arrive")
    parser.add_argument("--threads", type=int, default=1, help="leave a core for the router and the client")
    parser.add_argument("--save", type=Path, help="a file for `foredraft simulate --costs`")
    main(**vars(parser.parse_args()))
