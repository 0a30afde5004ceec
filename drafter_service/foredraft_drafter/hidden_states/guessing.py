"""Predicts the verifier's tokens from a drafter's logits, with the same sampling parameters and noise."""

from collections.abc import Sequence
from typing import Any

import torch

from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.hidden_states.vocabulary import Scores
from foredraft_engine.backends.interface import Backend
from foredraft_engine.sampling import SamplingMetadata, SequenceData

# Tokens with a confidence in each, best first.
Candidates = Sequence[tuple[int, float]]

# Noise is drawn for every token given to the sampler, and tokens beyond this rank seldom win.
_SAMPLED_TOP_K = 64


def is_plain_greedy(seq_data: SequenceData) -> bool:
    """Whether the highest logit is simply the next token."""
    params = seq_data.params
    adjusted = params.has_penalties or params.logit_bias or seq_data.output_length < params.min_tokens
    return not (params.temperature or adjusted)


def _top_k_to_sample(seq_data: SequenceData, scores: Scores) -> int:
    """How many of a row's best tokens go to the sampler."""
    if is_plain_greedy(seq_data):
        return 0
    has_positive_bias = any(bias > 0 for bias in seq_data.params.logit_bias.values())
    return scores.logits.shape[2] if has_positive_bias or scores.tokens is None else _SAMPLED_TOP_K


def to_candidates(tokens: Sequence[int], confidences: Sequence[float]) -> Candidates:
    # Written so that NaN is left out.
    return [guess for guess in zip(tokens, confidences, strict=True) if guess[1] > 0]


class DraftSampler:
    def __init__(self, backend: Backend[Any], vocab_size: int) -> None:
        self._backend = backend
        # Noise is indexed by token id, so rows span the vocabulary. They are all -inf between calls.
        self._full_logits = torch.empty(0, vocab_size, device=backend.device)

    def warm_up(self) -> None:
        """Has a GPU compile each of the sampler's kernels, so that no draft waits for the compiler."""
        logits = self._full_logits.new_zeros(1, self._full_logits.shape[1])
        for params in (
            SamplingParams(temperature=1),
            SamplingParams(temperature=1, top_k=1, logit_bias={0: 1}),
        ):
            self._backend.sample(logits, [SamplingMetadata(0, SequenceData([0], 1, params, b""), guesses=1)])

    def guess(
        self, scores: Scores, sequences: Sequence[SequenceData], paths: Sequence[list[int]], count: int
    ) -> list[Candidates]:
        """Candidates for each row.

        A group's first row follows its sequence and path, and each other row follows the row before.
        """
        by_top_k: dict[int, list[int]] = {}
        for group, seq_data in enumerate(sequences):
            by_top_k.setdefault(_top_k_to_sample(seq_data, scores), []).append(group)
        rows = scores.logits.shape[1]
        found: dict[int, list[Candidates]] = {}
        for top_k, groups in by_top_k.items():
            group_scores = scores if len(by_top_k) == 1 else scores.of_groups(groups)
            if top_k:
                sampler_inputs = self._sampler_inputs(
                    group_scores, [sequences[at] for at in groups], [paths[at] for at in groups], count
                )
                guesses = self._sample(group_scores, sampler_inputs, max(top_k, count))
            else:
                probs, columns = group_scores.logits.softmax(dim=2).topk(
                    min(count, group_scores.logits.shape[2])
                )
                tokens = group_scores.tokens_at(columns).flatten(0, 1).tolist()
                guesses = list(map(to_candidates, tokens, probs.flatten(0, 1).tolist()))
            found |= {group: guesses[at * rows : (at + 1) * rows] for at, group in enumerate(groups)}
        return [row for group in range(len(sequences)) for row in found[group]]

    def _sample(
        self, scores: Scores, sampler_inputs: Sequence[SamplingMetadata], top_k: int
    ) -> list[Candidates]:
        if scores.tokens is None:
            outputs = self._backend.sample(scores.logits.flatten(0, 1).contiguous(), sampler_inputs)
        else:
            logits, columns = (part.flatten(0, 1) for part in scores.best(top_k))
            if len(self._full_logits) < len(sampler_inputs):
                self._full_logits = self._full_logits.new_full(
                    (len(sampler_inputs), self._full_logits.shape[1]), -torch.inf
                )
            full_logits = self._full_logits[: len(sampler_inputs)]
            # The maximum, because padding names a token that may be there too.
            outputs = self._backend.sample(
                full_logits.scatter_reduce_(1, columns, logits, "amax"), sampler_inputs
            )
            full_logits.scatter_(1, columns, -torch.inf)
        return [[guess for guess in output.guesses if guess[1] > 0] for output in outputs]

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
