"""Turns a drafter's logits into guesses at the verifier's choices, under its rules and with its noise."""

from collections.abc import Sequence
from typing import Any

import torch

from foredraft.sampling_params import SamplingParams
from foredraft_drafter.hidden_states.vocabulary import Scores
from foredraft_engine.backends.interface import Backend
from foredraft_engine.sampling import SamplingMetadata, SequenceData

# Tokens with a confidence in each, best first.
Guesses = Sequence[tuple[int, float]]

# The sampler draws noise for each token that it is given, and one beyond so many is seldom a good guess.
_CONTENDERS = 64


def is_plain(seq_data: SequenceData) -> bool:
    """Whether the highest logit is simply the next token."""
    params = seq_data.params
    adjusted = params.has_penalties or params.logit_bias or seq_data.output_length < params.min_tokens
    return not (params.temperature or adjusted)


def _breadth(seq_data: SequenceData, scores: Scores) -> int:
    """How many of a row's best tokens go to the sampler."""
    if is_plain(seq_data):
        return 0
    lifted = any(bias > 0 for bias in seq_data.params.logit_bias.values())
    return scores.logits.shape[2] if lifted or scores.tokens is None else _CONTENDERS


def pair_up(tokens: Sequence[int], confidences: Sequence[float]) -> Guesses:
    # Written so that NaN is left out.
    return [guess for guess in zip(tokens, confidences, strict=True) if guess[1] > 0]


class Guesser:
    def __init__(self, backend: Backend[Any], vocab_size: int) -> None:
        self._backend = backend
        # Noise goes by token id, so the sampler needs rows as wide as the vocabulary. They rest at -inf.
        self._wide = torch.empty(0, vocab_size, device=backend.device)

    def warm_up(self) -> None:
        """Has a GPU compile each of the sampler's kernels, so that no draft waits for the compiler."""
        logits = self._wide.new_zeros(1, self._wide.shape[1])
        for params in (
            SamplingParams(temperature=1),
            SamplingParams(temperature=1, top_k=1, logit_bias={0: 1}),
        ):
            self._backend.sample(logits, [SamplingMetadata(0, SequenceData([0], 1, params, b""), guesses=1)])

    def guess(
        self, scores: Scores, sequences: Sequence[SequenceData], paths: Sequence[list[int]], count: int
    ) -> list[Guesses]:
        """Guesses for each row. A group's first row follows its sequence and path, and the rest go on."""
        by_breadth: dict[int, list[int]] = {}
        for group, seq_data in enumerate(sequences):
            by_breadth.setdefault(_breadth(seq_data, scores), []).append(group)
        rows = scores.logits.shape[1]
        found: dict[int, list[Guesses]] = {}
        for breadth, groups in by_breadth.items():
            own = scores if len(by_breadth) == 1 else scores.of_groups(groups)
            if breadth:
                sampler_inputs = self._sampler_inputs(
                    own, [sequences[at] for at in groups], [paths[at] for at in groups], count
                )
                guesses = self._sample(own, sampler_inputs, max(breadth, count))
            else:
                chances, columns = own.logits.softmax(dim=2).topk(min(count, own.logits.shape[2]))
                tokens = own.tokens_at(columns).flatten(0, 1).tolist()
                guesses = list(map(pair_up, tokens, chances.flatten(0, 1).tolist()))
            found |= {group: guesses[at * rows : (at + 1) * rows] for at, group in enumerate(groups)}
        return [row for group in range(len(sequences)) for row in found[group]]

    def _sample(
        self, scores: Scores, sampler_inputs: Sequence[SamplingMetadata], breadth: int
    ) -> list[Guesses]:
        if scores.tokens is None:
            choices = self._backend.sample(scores.logits.flatten(0, 1).contiguous(), sampler_inputs)
        else:
            logits, columns = (part.flatten(0, 1) for part in scores.best(breadth))
            if len(self._wide) < len(sampler_inputs):
                self._wide = self._wide.new_full((len(sampler_inputs), self._wide.shape[1]), -torch.inf)
            wide = self._wide[: len(sampler_inputs)]
            # The maximum, because padding names a token that may be there too.
            choices = self._backend.sample(wide.scatter_reduce_(1, columns, logits, "amax"), sampler_inputs)
            wide.scatter_(1, columns, -torch.inf)
        return [[guess for guess in choice.guesses if guess[1] > 0] for choice in choices]

    @staticmethod
    def _sampler_inputs(
        scores: Scores, sequences: Sequence[SequenceData], paths: Sequence[list[int]], count: int
    ) -> list[SamplingMetadata]:
        groups, rows = scores.logits.shape[:2]
        # Only penalties read a path's tokens. They are given the likeliest, since none is chosen yet.
        likeliest = [[0] * rows] * groups
        if rows > 1 and any(seq_data.params.has_penalties for seq_data in sequences):
            likeliest = scores.best(1)[1].flatten(1).tolist()
        return [
            SamplingMetadata(
                group * rows + row, sequences[group], paths[group] + likeliest[group][:row], guesses=count
            )
            for group in range(groups)
            for row in range(rows)
        ]
