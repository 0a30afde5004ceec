"""Has the engine write the target's greedy answers, or read them again for their captured layers."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from foredraft.sampling_params import SamplingParams
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.backends.factory import count_blocks, create_backend
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SamplingMetadata, SequenceData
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
        captured layers: bfloat16 `[token, capture_layer * hidden]`, for every token but the last.
    """

    index: int
    tokens: torch.Tensor
    prompt_length: int
    captured_layers: torch.Tensor


@dataclass(eq=False)
class _Completion:
    index: int
    seq_data: SequenceData
    table: BlockTable
    limit: int
    computed: int


def load_engine(
    folder: Path, choice: BackendChoice, captured_layers: Sequence[int], length: int, count: int
) -> Runner:
    """Its cache holds `count` sequences of `length` tokens, or as many as fit or are worth running."""
    config = ModelConfig.read(folder)
    hidden_states = HiddenStateSpec(tuple(captured_layers), len(captured_layers) * config.hidden_size)
    backend = create_backend(choice)
    fitting = count_blocks(config, choice, None, hidden_states=hidden_states)
    wanted = blocks_for(length) * min(count, _RUNNING[choice.on_gpu])
    return Runner(folder, backend, max(blocks_for(length), min(wanted, fitting)), hidden_states=hidden_states)


def write_answers(runner: Runner, prompts: Mapping[int, Sequence[int]], max_tokens: int) -> Iterator[Answer]:
    """Yields the answers as they end. A prefix that prompts share is computed once."""
    pool, waiting = BlockPool(runner.blocks), deque(prompts.items())
    greedy = SamplingParams(temperature=0.0)
    running: list[_Completion] = []
    while waiting or running:
        rows = _STEP_TOKENS[runner.on_gpu]
        spare = rows - sum(len(job.seq_data.tokens) - job.computed for job in running)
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
                _Completion(index, SequenceData(list(prompt), len(prompt), greedy, b""), table, limit, cached)
            )
            spare -= len(prompt) - cached
        for job in _step(runner, running, rows):
            tokens = job.seq_data.tokens
            if len(tokens) == job.limit or tokens[-1] in runner.eos_token_ids:
                captured_layers = runner.read_hidden_states(slots_of(job.table.blocks, 0, job.computed))
                job.table.shrink(0)
                running.remove(job)
                yield Answer(job.index, torch.tensor(tokens), job.seq_data.prompt_length, captured_layers)


def _step(runner: Runner, running: Sequence[_Completion], rows: int) -> list[_Completion]:
    """Returns the jobs that gained a token."""
    segments: list[Segment] = []
    growing: list[_Completion] = []
    for job in running:
        start, known = job.computed, job.seq_data.tokens
        if tokens := known[start : start + rows]:
            rows -= len(tokens)
            job.computed += len(tokens)
            segments.append(Segment(tokens, job.table.blocks, start, start, int(job.computed == len(known))))
            job.table.publish(known, min(job.computed, job.seq_data.prompt_length))
            growing += [job] * segments[-1].outputs
    choices = runner.execute(
        segments, [SamplingMetadata(row, job.seq_data) for row, job in enumerate(growing)]
    )
    for job, choice in zip(growing, choices, strict=True):
        job.seq_data.tokens.append(choice.token)
    return growing


def recompute_captured_layers(runner: Runner, tokens: Sequence[int]) -> torch.Tensor:
    blocks, rows = list(range(blocks_for(len(tokens)))), _STEP_TOKENS[runner.on_gpu]
    for start in range(0, len(tokens), rows):
        runner.forward([Segment(tokens[start : start + rows], blocks, start, start, 0)])
    return runner.read_hidden_states(slots_of(blocks, 0, len(tokens)))
