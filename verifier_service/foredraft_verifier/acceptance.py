"""Verifies a draft: a draft token is accepted exactly when the verifier chooses it too."""

from collections.abc import Sequence

from foredraft_engine.proposer import Draft
from foredraft_engine.sampling import Choice, Draw
from foredraft_engine.step import Segment
from foredraft_verifier.request import Request, StepOutput


class Trial:
    """One request's share of a step: `rows` of its pending tokens, then a draft if they are the last."""

    def __init__(self, request: Request, rows: int, draft: Draft) -> None:
        self.request = request
        self._rows = rows
        self._draft = draft
        self.outputs = 1 + len(draft) if rows == request.pending else 0

    def segment(self) -> Segment:
        request, rows, start = self.request, self._rows, self.request.computed
        return Segment(
            tokens=request.transcript.tokens[start : start + rows] + self._draft.tokens,
            blocks=request.table.blocks,
            start=request.stored,
            position=start,
            outputs=self.outputs,
            parents=[*range(-1, rows - 1), *(rows + parent for parent in self._draft.parents)],
        )

    def draws(self, first_row: int) -> list[Draw]:
        paths: list[tuple[int, ...]] = [()] if self.outputs else []
        for token, parent in zip(self._draft.tokens, self._draft.parents, strict=True):
            paths.append((*paths[parent + 1], token))
        request = self.request
        masks = list(map(request.constraint.mask, paths)) if request.constraint else [b""] * len(paths)
        return [
            Draw(first_row + at, request.transcript, path, request.logprobs, allowed=mask)
            for at, (path, mask) in enumerate(zip(paths, masks, strict=True))
        ]

    def accept(self, choices: Sequence[Choice]) -> tuple[list[int], StepOutput | None]:
        """Commits tokens one at a time, as plain decoding would, for as long as the draft foresaw them.

        Returns the segment's rows that now hold committed tokens, and what the request gained.
        """
        request, draft = self.request, self._draft
        kept = list(range(self._rows))
        if not self.outputs:
            return kept, None
        children = {pair: node for node, pair in enumerate(zip(draft.parents, draft.tokens, strict=True))}
        emitted = []
        node: int | None = -1
        while node is not None:
            emitted.append(choices[node + 1])
            request.transcript.tokens.append(emitted[-1].token)
            node = children.get((node, emitted[-1].token))
            if node is not None:
                kept.append(self._rows + node)
            if request.finish_reason():
                break
        accepted = len(kept) - self._rows
        return kept, StepOutput(
            emitted, len(draft), accepted, request.cached_tokens or 0, request.finish_reason()
        )
