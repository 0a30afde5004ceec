"""The first phase: generates a completion for every prompt and stores it on disk."""

import hashlib
import json
import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from foredraft.errors import SetupError
from foredraft_drafter.training.answering import Completion, generate_completions, load_engine
from foredraft_drafter.training.corpus import Corpus
from foredraft_drafter.training.target import digest_files, engine_captured_layers
from foredraft_drafter.training.training_group import TrainingGroup
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.config import ModelConfig

_log = logging.getLogger(__name__)
_MAX_HELD_OUT = 48
# Beyond this, hidden states are not stored, and are recomputed whenever a completion is trained on.
_STORED_CAPTURE_BYTES = 16 << 30
_FILE_ANSWERS = 256
_FILE_SECONDS = 30


@dataclass(frozen=True)
class PromptSet:
    """The prompts in a fixed random order, the first `held_out` of which are never trained on."""

    prompts: Sequence[Sequence[int]]
    held_out: int
    max_tokens: int
    made_for: dict[str, Any]


def plan_prompts(
    target: Path, prompts: Sequence[Sequence[int]], max_tokens: int, limit: int | None
) -> PromptSet:
    """`limit` changes neither the order nor what is held out, so a later run may raise it."""
    # A prompt that came twice could be both trained on and held out.
    distinct = sorted({tuple(prompt) for prompt in prompts})
    if len(distinct) < 2:
        raise SetupError("training needs at least two different prompts, because one is held out")
    random.Random(0).shuffle(distinct)
    held_out = min(_MAX_HELD_OUT, max(1, len(distinct) // 8))
    made_for = {
        "the target": digest_files(target),
        "the prompts": hashlib.sha256(json.dumps(distinct).encode()).hexdigest()[:16],
        "--max-tokens": max_tokens,
        "the taps": engine_captured_layers(ModelConfig.read(target)),
    }
    return PromptSet(distinct[: held_out + limit] if limit else distinct, held_out, max_tokens, made_for)


def collect_completions(
    target: Path, choice: BackendChoice, prompt_set: PromptSet, corpus: Corpus, group: TrainingGroup
) -> None:
    missing = [index for index in range(len(prompt_set.prompts)) if index not in corpus.entries]
    if group.is_main and len(missing) < len(prompt_set.prompts):
        _log.info(
            "%d of %d answers are stored", len(prompt_set.prompts) - len(missing), len(prompt_set.prompts)
        )
    # No process may add a completion before all have listed the missing ones.
    group.barrier()
    if ours := {index: prompt_set.prompts[index] for index in group.share(missing)}:
        config = ModelConfig.read(target)
        captured_layers = engine_captured_layers(config)
        max_total_tokens = sum(len(prompt) + prompt_set.max_tokens for prompt in prompt_set.prompts)
        with_captured_layers = (
            max_total_tokens * len(captured_layers) * config.hidden_size * 2 <= _STORED_CAPTURE_BYTES
        )
        length = min(max(map(len, ours.values())) + prompt_set.max_tokens, config.context_length)
        runner = load_engine(target, choice, captured_layers, length, len(ours))
        unsaved: list[Completion] = []
        began = saved = time.monotonic()
        tokens, cpu_began = 0, time.process_time()
        for done, answer in enumerate(generate_completions(runner, ours, prompt_set.max_tokens), start=1):
            unsaved.append(
                replace(
                    answer,
                    captured_layers=answer.captured_layers.cpu() if with_captured_layers else torch.empty(0),
                )
            )
            tokens += len(answer.tokens) - answer.prompt_length
            now = time.monotonic()
            if done == len(ours) or len(unsaved) == _FILE_ANSWERS or now - saved > _FILE_SECONDS:
                corpus.add(unsaved, with_captured_layers=with_captured_layers)
                unsaved, saved = [], now
                _log.info(
                    "answered %d of %d prompts: %d tokens in %.0f s (%.0f s of CPU)",
                    *(done, len(ours), tokens, now - began, time.process_time() - cpu_began),
                )
    group.barrier()
    corpus.refresh()
    if any(index not in corpus.entries for index in missing):
        raise SetupError(
            "answers that other processes wrote are missing: --out must be a folder that all share"
        )
