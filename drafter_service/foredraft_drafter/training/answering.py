"""Generates the target's greedy completions, or prefills them again for their hidden states."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.backends.factory import count_blocks, create_backend
from foredraft_engine.block_tables import pool_groups
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SamplingMetadata, SequenceData
from foredraft_engine.step import LinearBlocks, Segment, slots_of
from foredraft_kv.cache_groups import blocks_needed
from foredraft_kv.pool import BlockPool
from foredraft_kv.storage import copy_block
from foredraft_kv.table import BlockTable

# The tokens in a step and the sequences in a batch, by whether the engine is on a GPU.
_STEP_TOKENS = {False: 256, True: 2048}
_MAX_RUNNING = {False: 32, True: 256}


@dataclass(frozen=True)
class Completion:
    """A prompt with its completion.

    Attributes:
        index: The prompt's number.
        tokens: The prompt's, then the completion's.
        captured_layers: bfloat16 `[token, layer * hidden]`, for every token but the last.
    """

    index: int
    tokens: torch.Tensor
    prompt_length: int
    captured_layers: torch.Tensor


@dataclass(eq=False)
class _Sequence:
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
    least = LinearBlocks(config.with_full_cache().cache, length).count
    wanted = least * min(count, _MAX_RUNNING[choice.on_gpu])
    return Runner(folder, backend, max(least, min(wanted, fitting)), hidden_states=hidden_states)


def generate_completions(
    runner: Runner, prompts: Mapping[int, Sequence[int]], max_tokens: int
) -> Iterator[Completion]:
    """Yields the completions as they finish. A prefix that prompts share is computed once."""
    # No window gives blocks back, so that a sequence has all it needs from the start and is never preempted.
    groups = pool_groups(runner.config.cache, window=runner.config.context_length)
    pool, waiting = BlockPool(runner.blocks, groups), deque(prompts.items())
    greedy = SamplingParams(temperature=0.0)
    running: list[_Sequence] = []
    while waiting or running:
        rows = _STEP_TOKENS[runner.on_gpu]
        spare = rows - sum(len(seq.seq_data.tokens) - seq.computed for seq in running)
        while waiting and spare > 0 and len(running) < _MAX_RUNNING[runner.on_gpu]:
            index, prompt = waiting[0]
            limit = min(len(prompt) + max_tokens, runner.context_length)
            if blocks_needed(groups, limit) > pool.available:
                break
            waiting.popleft()
            table = BlockTable(pool, b"", len(prompt))
            cached = table.match_prefix(prompt)
            if not table.reserve(limit):
                # A recurrent state that is hit takes room beside the sequence's own.
                table.shrink(cached := 0)
                table.reserve(limit)
            if table.state:
                table.state.begin(prompt, partial(copy_block, runner.storage))
            running.append(
                _Sequence(index, SequenceData(list(prompt), len(prompt), greedy, b""), table, limit, cached)
            )
            spare -= len(prompt) - cached
        for seq in _step(runner, running, rows):
            tokens = seq.seq_data.tokens
            if len(tokens) == seq.limit or tokens[-1] in runner.eos_token_ids:
                captured_layers = runner.read_hidden_states(slots_of(seq.table.blocks, 0, seq.computed))
                seq.table.shrink(0)
                running.remove(seq)
                yield Completion(seq.index, torch.tensor(tokens), seq.seq_data.prompt_length, captured_layers)


def _step(runner: Runner, running: Sequence[_Sequence], rows: int) -> list[_Sequence]:
    """Returns the sequences that gained a token."""
    segments: list[Segment] = []
    sampled: list[_Sequence] = []
    prefilling = [seq for seq in running if seq.computed < seq.seq_data.prompt_length]
    for seq in running:
        start, known = seq.computed, seq.seq_data.tokens
        if tokens := known[start : start + rows]:
            rows -= len(tokens)
            seq.computed += len(tokens)
            wanted, window = int(seq.computed == len(known)), seq.table.window
            if state := seq.table.state:
                state.plan_saves(known, start, seq.computed)
            segments.append(
                Segment(
                    tokens,
                    seq.table.blocks,
                    start,
                    start,
                    wanted,
                    window_blocks=window.blocks if window else (),
                    states=state.blocks if state else (),
                )
            )
            sampled += [seq] * segments[-1].outputs
    outputs = runner.execute(
        segments, [SamplingMetadata(row, seq.seq_data) for row, seq in enumerate(sampled)]
    )
    for seq, output in zip(sampled, outputs, strict=True):
        seq.seq_data.tokens.append(output.token)
    for seq in prefilling:
        seq.table.publish(seq.seq_data.tokens, seq.computed)
        if state := seq.table.state:
            state.settle(seq.seq_data.tokens, seq.computed, partial(copy_block, runner.storage))
    return sampled


def recompute_captured_layers(runner: Runner, tokens: Sequence[int]) -> torch.Tensor:
    blocks, rows = LinearBlocks(runner.config.cache, len(tokens)), _STEP_TOKENS[runner.on_gpu]
    for start in range(0, len(tokens), rows):
        runner.forward([blocks.segment(tokens[start : start + rows], start, 0)])
    return runner.read_hidden_states(slots_of(blocks.full, 0, len(tokens)))
