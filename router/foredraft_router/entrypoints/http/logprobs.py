"""Log probabilities in the shapes of OpenAI and vLLM, and the places of tokens in a text."""

import codecs
from collections.abc import Iterable, Sequence

from foredraft_proto.v1 import generation_pb2
from foredraft_router.entrypoints.http.dialect import Json
from foredraft_router.outputs.token_text import TokenText

Positions = Sequence[generation_pb2.TokenLogprobs]


def label(token: generation_pb2.Logprob, as_id: bool = False) -> str:
    """Parts of characters are spelled in bytes, so that no two look alike."""
    if as_id:
        return f"token_id:{token.token_id}"
    if token.utf8 in (b"", token.text.encode()):
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)


def chat_logprobs(positions: Positions, as_ids: bool = False) -> list[Json]:
    def entry(one: generation_pb2.Logprob) -> Json:
        return {"token": label(one, as_ids), "logprob": one.logprob, "bytes": list(one.utf8)}

    return [entry(at.chosen) | {"top_logprobs": list(map(entry, at.top))} for at in positions]


def completion_logprobs(positions: Positions, alternatives: int, as_ids: bool) -> Json:
    def top(position: generation_pb2.TokenLogprobs) -> dict[str, float]:
        best: dict[str, float] = {}
        for one in position.top[:alternatives]:
            # Two tokens can have one spelling.
            best.setdefault(label(one, as_ids), one.logprob)
        return best

    return {
        "tokens": [label(position.chosen, as_ids) for position in positions],
        "token_logprobs": [position.chosen.logprob for position in positions],
        "top_logprobs": list(map(top, positions)),
    }


def prompt_logprobs(positions: Positions, alternatives: int) -> list[Json | None]:
    """vLLM's: for each token but the first, itself and its alternatives, by id."""

    def entries(at: generation_pb2.TokenLogprobs) -> Json:
        ranks = {one.token_id: rank for rank, one in enumerate(at.top, 1)}
        return {
            str(one.token_id): {
                "logprob": one.logprob,
                "rank": ranks.get(one.token_id),
                "decoded_token": one.text,
            }
            for one in (at.chosen, *at.top[:alternatives])
        }

    return [None, *map(entries, positions)]


class TextCursor:
    """Follows a text token by token. Tokens that share a character all lie at its start."""

    def __init__(self, token_text: TokenText) -> None:
        self._token_text = token_text
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at = 0

    def spell(self, tokens: Iterable[int], *, controls: bool = True) -> list[str]:
        """What each token adds. The start of a character waits for its end."""
        pieces = []
        for token in tokens:
            added = self._token_text.bytes_of(token)
            if not added and controls:
                added = self._token_text.label(token).encode()
            pieces.append(self._decoder.decode(added))
        return pieces

    def read_prompt(self, tokens: Sequence[int], text: str | None) -> tuple[str, list[int]]:
        """Returns the prompt's text, which is the tokens' own if it is None, and their offsets in it."""
        pieces, offsets = self.spell(tokens), []
        text = "".join(pieces) if text is None else text
        for token, piece in zip(tokens, pieces, strict=True):
            offsets.append(self._at)
            if not text.startswith(piece, self._at):
                # The tokenizer added this control token, or a space before the first word.
                piece = piece.removeprefix(" ") if self._token_text.bytes_of(token) else ""
            self._at = min(self._at + len(piece), len(text))
        self._at = len(text)
        return text, offsets

    def read_answer(self, tokens: Sequence[int], *, controls: bool) -> list[int]:
        offsets = []
        for piece in self.spell(tokens, controls=controls):
            offsets.append(self._at)
            self._at += len(piece)
        return offsets
