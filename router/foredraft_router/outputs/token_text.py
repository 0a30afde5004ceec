"""The bytes that each token adds to a text."""

import re

from tokenizers import Tokenizer

_BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others as U+0100 and up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()


class TokenText:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Decoders drop a space at the very start, so every token is decoded after this one.
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._known: dict[int, bytes] = {}
        controls = (token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special)
        self.control_spellings: list[str] = sorted(controls, key=len, reverse=True)

    def bytes_of(self, token: int) -> bytes:
        """Empty for control tokens, and for the padding at the end of a model's table."""
        if token not in self._known:
            self._known[token] = self._work_out(token)
        return self._known[token]

    def label(self, token: int) -> str:
        """The token on its own, control tokens spelled out."""
        return self.bytes_of(token).decode(errors="replace") or self._tokenizer.id_to_token(token) or ""

    def _work_out(self, token: int) -> bytes:
        text: str = self._tokenizer.decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" in text:
            spelling = self._tokenizer.id_to_token(token) or ""
            if fallback := _BYTE_FALLBACK.fullmatch(spelling):
                return bytes.fromhex(fallback[1])
            if all(letter in _BYTE_OF_LETTER for letter in spelling):
                return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        return text.encode()
