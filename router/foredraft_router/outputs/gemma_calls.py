"""Reads Gemma 4's calls: `call:NAME{key:<|"|>text<|"|>,other:[1,true]}`."""

import re

from foredraft_router.outputs.formats import QUOTE
from foredraft_router.outputs.scanner import Reader, TranslatingScanner, as_json

_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class GemmaScanner(TranslatingScanner):
    """It also reads JSON's strings, which is how a grammar has the arguments written."""

    lead = "call:"

    def _read(self) -> Reader[None]:
        yield from self._read_name("{")
        if self.name is None:
            return
        self._write("{")
        brackets, word, is_key = ["{"], "", True
        while brackets:
            character = yield
            if character == QUOTE:
                self._write('"')
                while (character := (yield)) != QUOTE:
                    self._write(as_json(character)[1:-1])
                self._write('"')
            elif character == '"' and not word:
                yield from self._copy_json_string()
            elif character in ",{}[]" or (character == ":" and is_key):
                self._write_word(word.strip(), is_key)
                self._write(f"{character} " if character in ",:" else character)
                if character in "{[":
                    brackets.append(character)
                elif character in "}]":
                    brackets.pop()
                word, is_key = "", character in "{," and brackets[-1] == "{"
            elif word or not character.isspace():
                word += character

    def _write_word(self, word: str, is_key: bool) -> None:
        # The template writes a null as Python does.
        word = "null" if word == "None" and not is_key else word
        self._write(word if not word or (not is_key and _JSON_WORD.fullmatch(word)) else as_json(word))
