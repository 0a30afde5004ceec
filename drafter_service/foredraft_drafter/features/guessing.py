"""Turns a drafter's logits into guesses at the verifier's choices, under its rules and with its noise."""

from collections.abc import Sequence
from typing import Any

import torch

from foredraft.rules import SamplingRules
from foredraft_drafter.features.vocabulary import Scores
from foredraft_engine.backends.interface import Backend
from foredraft_engine.sampling import Draw, Transcript

# Tokens with a confidence in each, best first.
Guesses = Sequence[tuple[int, float]]

# The sampler draws noise for each token that it is given, and one beyond so many is seldom a good guess.
_CONTENDERS = 64


def is_plain(transcript: Transcript) -> bool:
    """Whether the highest logit is simply the next token."""
    rules = transcript.rules
    adjusted = rules.has_penalties or rules.logit_bias or transcript.output_length < rules.min_tokens
    return not (rules.temperature or adjusted)


def _breadth(transcript: Transcript, scores: Scores) -> int:
    """How many of a row's best tokens go to the sampler."""
    if is_plain(transcript):
        return 0
    lifted = any(bias > 0 for bias in transcript.rules.logit_bias.values())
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
        for rules in (SamplingRules(temperature=1), SamplingRules(temperature=1, top_k=1, logit_bias={0: 1})):
            self._backend.sample(logits, [Draw(0, Transcript([0], 1, rules, b""), guesses=1)])

    def guess(
        self, scores: Scores, transcripts: Sequence[Transcript], paths: Sequence[list[int]], count: int
    ) -> list[Guesses]:
        """Guesses for each row. A group's first row follows its transcript and path, and the rest go on."""
        by_breadth: dict[int, list[int]] = {}
        for group, transcript in enumerate(transcripts):
            by_breadth.setdefault(_breadth(transcript, scores), []).append(group)
        rows = scores.logits.shape[1]
        found: dict[int, list[Guesses]] = {}
        for breadth, groups in by_breadth.items():
            own = scores if len(by_breadth) == 1 else scores.of_groups(groups)
            if breadth:
                draws = self._draws(
                    own, [transcripts[at] for at in groups], [paths[at] for at in groups], count
                )
                guesses = self._sample(own, draws, max(breadth, count))
            else:
                chances, columns = own.logits.softmax(dim=2).topk(min(count, own.logits.shape[2]))
                tokens = own.tokens_at(columns).flatten(0, 1).tolist()
                guesses = list(map(pair_up, tokens, chances.flatten(0, 1).tolist()))
            found |= {group: guesses[at * rows : (at + 1) * rows] for at, group in enumerate(groups)}
        return [row for group in range(len(transcripts)) for row in found[group]]

    def _sample(self, scores: Scores, draws: Sequence[Draw], breadth: int) -> list[Guesses]:
        if scores.tokens is None:
            choices = self._backend.sample(scores.logits.flatten(0, 1).contiguous(), draws)
        else:
            logits, columns = (part.flatten(0, 1) for part in scores.best(breadth))
            if len(self._wide) < len(draws):
                self._wide = self._wide.new_full((len(draws), self._wide.shape[1]), -torch.inf)
            wide = self._wide[: len(draws)]
            # The maximum, because padding names a token that may be there too.
            choices = self._backend.sample(wide.scatter_reduce_(1, columns, logits, "amax"), draws)
            wide.scatter_(1, columns, -torch.inf)
        return [[guess for guess in choice.guesses if guess[1] > 0] for choice in choices]

    @staticmethod
    def _draws(
        scores: Scores, transcripts: Sequence[Transcript], paths: Sequence[list[int]], count: int
    ) -> list[Draw]:
        groups, rows = scores.logits.shape[:2]
        # Only penalties read a path's tokens. They are given the likeliest, since none is chosen yet.
        likeliest = [[0] * rows] * groups
        if rows > 1 and any(transcript.rules.has_penalties for transcript in transcripts):
            likeliest = scores.best(1)[1].flatten(1).tolist()
        return [
            Draw(group * rows + row, transcripts[group], paths[group] + likeliest[group][:row], guesses=count)
            for group in range(groups)
            for row in range(rows)
        ]
