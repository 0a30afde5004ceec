"""Verifies a draft: a draft token is accepted exactly when the verifier chooses it too."""

from collections.abc import Sequence

from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.proposer import Draft
from foredraft_engine.sampling import SamplerOutput, SamplingMetadata, SequenceData
from foredraft_engine.step import Segment
from foredraft_verifier.constraint import mask_of
from foredraft_verifier.scheduling.request import Request, StepOutput

# Scoring samples a token that a mask forces, for the sake of its log probability.
_GREEDY = SequenceData([], 0, SamplingParams(temperature=0), b"")


class Verification:
    """One request's share of a step: `rows` of its pending tokens, then a draft if they are the last."""

    def __init__(self, request: Request, rows: int, draft: Draft) -> None:
        self.request = request
        self._rows = rows
        self._draft = draft
        self._is_last = rows == request.pending
        # The prompt tokens that these rows predict, and that await a score.
        self._to_score = (
            request.seq_data.tokens[request.scored + 1 : request.computed + rows + 1]
            if request.is_scoring
            else []
        )
        self.outputs = len(self._to_score) + (1 + len(draft) if self._is_last else 0)

    def segment(self) -> Segment:
        request, rows, start = self.request, self._rows, self.request.computed
        return Segment(
            tokens=request.seq_data.tokens[start : start + rows] + self._draft.tokens,
            blocks=request.table.blocks,
            start=request.stored,
            position=start,
            outputs=self.outputs,
            parents=[*range(-1, rows - 1), *(rows + parent for parent in self._draft.parents)],
        )

    def sampler_inputs(self, first_row: int, vocab_size: int) -> list[SamplingMetadata]:
        request = self.request
        sampler_inputs = [
            SamplingMetadata(
                first_row + at, _GREEDY, (), request.prompt_logprobs, allowed=mask_of(token, vocab_size)
            )
            for at, token in enumerate(self._to_score)
        ]
        paths: list[tuple[int, ...]] = [()] if self._is_last else []
        for token, parent in zip(self._draft.tokens, self._draft.parents, strict=True):
            paths.append((*paths[parent + 1], token))
        for path in paths:
            mask = request.constraint.mask(path) if request.constraint else b""
            sampler_inputs.append(
                SamplingMetadata(
                    first_row + len(sampler_inputs), request.seq_data, path, request.logprobs, allowed=mask
                )
            )
        return sampler_inputs

    def accept(self, samples: Sequence[SamplerOutput]) -> tuple[list[int], StepOutput | None]:
        """Commits tokens one at a time, as plain decoding would, for as long as the draft foresaw them.

        Returns the segment's rows that now hold committed tokens, and what the request gained.
        """
        request, draft = self.request, self._draft
        kept = list(range(self._rows))
        if not self.outputs:
            return kept, None
        scores, samples = samples[: len(self._to_score)], samples[len(self._to_score) :]
        request.scored += len(scores)
        cached = request.cached_tokens or 0
        if not (self._is_last and request.room):
            return kept, StepOutput((), 0, 0, cached, "length" if self._is_last else None, scores)
        children = {pair: node for node, pair in enumerate(zip(draft.parents, draft.tokens, strict=True))}
        emitted = []
        node: int | None = -1
        while node is not None:
            emitted.append(samples[node + 1])
            request.seq_data.tokens.append(emitted[-1].token)
            node = children.get((node, emitted[-1].token))
            if node is not None:
                kept.append(self._rows + node)
            if request.finish_reason():
                break
        accepted = len(kept) - self._rows
        return kept, StepOutput(emitted, len(draft), accepted, cached, request.finish_reason(), scores)
