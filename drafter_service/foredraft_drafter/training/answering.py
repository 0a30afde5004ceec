"""Has the engine write the target's greedy answers, or read them again for their taps."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from foredraft.rules import SamplingRules
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.backends.factory import count_blocks, create_backend
from foredraft_engine.config import ModelConfig
from foredraft_engine.feature_spec import FeatureSpec
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import Draw, Transcript
from foredraft_engine.step import Segment, slots_of
from foredraft_kv import blocks_for
from foredraft_kv.pool import BlockPool
from foredraft_kv.table import BlockTable

# The rows of a step and the answers written at once, by whether the engine is on a GPU.
_STEP_TOKENS = {False: 256, True: 2048}
_RUNNING = {False: 32, True: 256}


@dataclass(frozen=True)
class Answer:
    """A prompt with its answer.

    Attributes:
        index: The prompt's number.
        tokens: The prompt's, then the answer's.
        taps: bfloat16 `[token, tap * hidden]`, for every token but the last.
    """

    index: int
    tokens: torch.Tensor
    prompt_length: int
    taps: torch.Tensor


@dataclass(eq=False)
class _Job:
    index: int
    transcript: Transcript
    table: BlockTable
    limit: int
    computed: int


def load_engine(folder: Path, choice: BackendChoice, taps: Sequence[int], length: int, count: int) -> Runner:
    """Its cache holds `count` sequences of `length` tokens, or as many as fit or are worth running."""
    config = ModelConfig.read(folder)
    features = FeatureSpec(tuple(taps), len(taps) * config.hidden_size)
    backend = create_backend(choice)
    fitting = count_blocks(config, choice, None, features=features)
    wanted = blocks_for(length) * min(count, _RUNNING[choice.on_gpu])
    return Runner(folder, backend, max(blocks_for(length), min(wanted, fitting)), features=features)


def write_answers(runner: Runner, prompts: Mapping[int, Sequence[int]], max_tokens: int) -> Iterator[Answer]:
    """Yields the answers as they end. A prefix that prompts share is computed once."""
    pool, waiting = BlockPool(runner.blocks), deque(prompts.items())
    greedy = SamplingRules(temperature=0.0)
    running: list[_Job] = []
    while waiting or running:
        rows = _STEP_TOKENS[runner.on_gpu]
        spare = rows - sum(len(job.transcript.tokens) - job.computed for job in running)
        while waiting and spare > 0 and len(running) < _RUNNING[runner.on_gpu]:
            index, prompt = waiting[0]
            limit = min(len(prompt) + max_tokens, runner.context_length)
            if blocks_for(limit) > pool.available:
                break
            waiting.popleft()
            table = BlockTable(pool, b"")
            cached = table.adopt_prefix(prompt)
            table.reserve(limit)
            running.append(
                _Job(index, Transcript(list(prompt), len(prompt), greedy, b""), table, limit, cached)
            )
            spare -= len(prompt) - cached
        for job in _step(runner, running, rows):
            tokens = job.transcript.tokens
            if len(tokens) == job.limit or tokens[-1] in runner.eos_token_ids:
                taps = runner.read_features(slots_of(job.table.blocks, 0, job.computed))
                job.table.shrink(0)
                running.remove(job)
                yield Answer(job.index, torch.tensor(tokens), job.transcript.prompt_length, taps)


def _step(runner: Runner, running: Sequence[_Job], rows: int) -> list[_Job]:
    """Returns the jobs that gained a token."""
    segments: list[Segment] = []
    growing: list[_Job] = []
    for job in running:
        start, known = job.computed, job.transcript.tokens
        if tokens := known[start : start + rows]:
            rows -= len(tokens)
            job.computed += len(tokens)
            segments.append(Segment(tokens, job.table.blocks, start, start, int(job.computed == len(known))))
            job.table.publish(known, min(job.computed, job.transcript.prompt_length))
            growing += [job] * segments[-1].outputs
    choices = runner.execute(segments, [Draw(row, job.transcript) for row, job in enumerate(growing)])
    for job, choice in zip(growing, choices, strict=True):
        job.transcript.tokens.append(choice.token)
    return growing


def recompute_taps(runner: Runner, tokens: Sequence[int]) -> torch.Tensor:
    blocks, rows = list(range(blocks_for(len(tokens)))), _STEP_TOKENS[runner.on_gpu]
    for start in range(0, len(tokens), rows):
        runner.forward([Segment(tokens[start : start + rows], blocks, start, start, 0)])
    return runner.read_features(slots_of(blocks, 0, len(tokens)))
