"""DFlash2's selector: scores each position's candidates, given the token before."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.draft_model.pricing import DRAFT_TOP_K
from foredraft_drafter.hidden_states.block_tree import CandidatesAfter
from foredraft_drafter.hidden_states.guessing import Candidates, DraftSampler, is_plain_greedy, to_candidates
from foredraft_drafter.hidden_states.layers import Weights
from foredraft_drafter.hidden_states.vocabulary import Scores, Vocabulary
from foredraft_engine.drafter_config import DFlash2Config
from foredraft_engine.proposer import DraftRequest
from foredraft_engine.sampling import SequenceData


class Selector:
    def __init__(
        self, weights: Weights, config: DFlash2Config, vocabulary: Vocabulary, draft_sampler: DraftSampler
    ) -> None:
        self._top_k = config.selector_top_k
        self._vocabulary = vocabulary
        self._draft_sampler = draft_sampler
        name, rank = "candidate_selector", config.selector_rank
        self._projection = weights.linear([(f"{name}.hidden_projection", rank)], weights.config.hidden_size)
        self._predecessors, self._successors = (
            _read_codebook(weights, f"{name}.{side}_codebook", rank) for side in ("predecessor", "successor")
        )

    def guess(
        self, states: torch.Tensor, scores: Scores, requests: Sequence[DraftRequest]
    ) -> list[CandidatesAfter]:
        logits, candidates = scores.best(self._top_k)
        parents = self._parents(candidates, requests)
        projected = self._projection(states.flatten(0, 1)).view(*states.shape[:2], 1, -1)
        # [request, position, parent, candidate]
        pairs = (self._predecessors[parents] * projected) @ self._successors[candidates].float().mT
        sequences = [request.seq_data for request in requests]
        if all(map(is_plain_greedy, sequences)):
            noisy = pairs + logits[:, :, None]
        else:
            noisy = pairs + self._with_noise(logits, candidates, sequences)[:, :, None]
            for at, seq_data in enumerate(sequences):
                _filter(noisy[at], pairs[at] + logits[at, :, None], seq_data.params)
        probs, columns = noisy.softmax(dim=3).topk(min(DRAFT_TOP_K, noisy.shape[3]))
        tokens = candidates[:, :, None].expand_as(noisy).gather(3, columns)
        tables = zip(parents.tolist(), tokens.cpu(), probs.cpu(), strict=True)
        return [partial(_look_up, *table) for table in tables]

    def _parents(self, candidates: torch.Tensor, requests: Sequence[DraftRequest]) -> torch.Tensor:
        """Each position's possible parents: the anchor or the hint's token, and the previous candidates."""
        depth = candidates.shape[1]
        known = [[one.seq_data.tokens[-1], *one.hint.tokens, *[0] * depth][:depth] for one in requests]
        first = self._vocabulary.ids([token for chain in known for token in chain]).view(-1, depth, 1)
        return torch.cat([first, candidates.roll(1, dims=1)], dim=2)

    def _with_noise(
        self, logits: torch.Tensor, candidates: torch.Tensor, sequences: Sequence[SequenceData]
    ) -> torch.Tensor:
        """Adds the verifier's penalties, bias and noise, which are the same after every parent."""
        unfiltered = [
            replace(one, params=replace(one.params, top_k=0, top_p=1.0, min_p=0.0)) for one in sequences
        ]
        paths: list[list[int]] = [[] for _ in sequences]
        rows = self._draft_sampler.guess(Scores(logits, candidates), unfiltered, paths, candidates.shape[2])
        probs = [
            [by_token.get(token, 0.0) for token in tokens]
            for by_token, tokens in zip(map(dict, rows), candidates.flatten(0, 1).tolist(), strict=True)
        ]
        noisy = torch.tensor(probs, device=logits.device).log().view_as(logits)
        return noisy.masked_fill_(logits.isinf(), -torch.inf)


def _read_codebook(weights: Weights, name: str, rank: int) -> torch.Tensor:
    # The published files lack the suffix, and those that the authors' package saves may have it.
    name = name if name in weights.checkpoint else f"{name}.weight"
    return weights.checkpoint.read(name, weights.config.vocab_size, rank).to(
        weights.backend.device, copy=True
    )


def _filter(noisy: torch.Tensor, scores: torch.Tensor, params: SamplingParams) -> None:
    """Masks the candidates that top-k, top-p or min-p would, judging by their scores without noise."""
    if not params.temperature or (not params.top_k and params.top_p == 1 and not params.min_p):
        return
    ranked, order = scores.sort(descending=True)
    if params.top_k:
        ranked[..., params.top_k :] = -torch.inf
    probs = ((ranked - ranked[..., :1]) / params.temperature).softmax(dim=-1)
    beyond = probs.cumsum(dim=-1) - probs > params.top_p
    masked = ranked.isinf() | beyond | (probs < params.min_p * probs[..., :1])
    noisy.masked_fill_(masked.scatter(-1, order, masked), -torch.inf)


def _look_up(
    parents: list[list[int]], tokens: torch.Tensor, probs: torch.Tensor, depth: int, parent: int
) -> Candidates:
    if parent not in parents[depth]:
        return []
    index = parents[depth].index(parent)
    return to_candidates(tokens[depth, index].tolist(), probs[depth, index].tolist())
