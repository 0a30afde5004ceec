"""Turns text and conversations into token ids. Every API goes through here."""

import json
import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from foredraft.errors import InvalidRequestError
from foredraft.model_files import read_json, read_tokenizer
from foredraft_proto.v1 import generation_pb2

MAX_PROMPT_CHARACTERS = 4_000_000
MAX_MESSAGES = 10_000
_ROLES = ("system", "user", "assistant")


def _read_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template if isinstance(template, str) else None


def _check_size(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise InvalidRequestError(
            f"the prompt is too long: it has {characters} characters; the limit is {MAX_PROMPT_CHARACTERS}",
            reason="PROMPT_TOO_LONG",
            field="prompt",
        )


def _encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch call lets other threads run.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


class PromptEncoder:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = read_tokenizer(folder)
        settings: dict[str, Any] = {}
        for file in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
            settings |= read_json(file) if file.exists() else {}
        self._template = _read_template(folder, settings)
        self._named_tokens: dict[str, Any] = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        added = self.tokenizer.get_added_tokens_decoder()
        self._controls = {token_id: token for token_id, token in added.items() if token.special}
        self._control_ids = {token.content: token_id for token_id, token in self._controls.items()}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control_text = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Marks places in a prompt in a way that no user's text can imitate.
        self._nonce = secrets.token_hex(16)

    def encode_text(self, text: str) -> list[int]:
        _check_size(len(text))
        return _encode(self.tokenizer, text, add_special_tokens=True) if text else []

    def encode_chat(self, chat: generation_pb2.Chat) -> list[int]:
        messages = self._read_messages(chat)
        # The template supplies the special tokens, so the tokenizer must add none.
        if not any(self._control_text.search(content) for _, content in messages):
            return _encode(self.tokenizer, self._render(messages), add_special_tokens=False)

        # Hide the control tokens that messages quote, rename the template's own, and restore the quotes.
        hidden = [(role, self._mark(content, "quote")) for role, content in messages]
        text = re.sub(
            f"{self._nonce}quote([0-9]+);",
            lambda found: self._controls[int(found[1])].content,
            self._mark(self._render(hidden), "control"),
        )
        tokenizer, real_ids = self._renaming_tokenizer
        return [real_ids.get(token, token) for token in _encode(tokenizer, text, add_special_tokens=False)]

    def _mark(self, text: str, kind: str) -> str:
        return self._control_text.sub(
            lambda found: f"{self._nonce}{kind}{self._control_ids[found[0]]};", text
        )

    @cached_property
    def _renaming_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows control tokens only by their marks, and the real id for each mark's."""
        spec = json.loads(self.tokenizer.to_str())
        if spec["model"]["type"] == "Unigram":
            # Such a model would itself match a control token's spelling.
            for token_id, piece in enumerate(spec["model"]["vocab"]):
                piece[0] = self._mark(piece[0], "control") if token_id in self._controls else piece[0]
        tokenizer = Tokenizer.from_str(json.dumps(spec))
        tokenizer.encode_special_tokens = True
        marks = {
            token_id: AddedToken(
                self._mark(token.content, "control"),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
            for token_id, token in self._controls.items()
        }
        tokenizer.add_tokens(list(marks.values()))
        vocabulary = tokenizer.get_vocab()
        return tokenizer, {vocabulary[mark.content]: token_id for token_id, mark in marks.items()}

    @staticmethod
    def _read_messages(chat: generation_pb2.Chat) -> list[tuple[str, str]]:
        if len(chat.messages) > MAX_MESSAGES:
            raise InvalidRequestError(f"a chat may hold at most {MAX_MESSAGES} messages", field="messages")
        messages = []
        for message in chat.messages:
            if message.role not in _ROLES:
                raise InvalidRequestError(
                    f"a message's role must be one of {', '.join(_ROLES)}, got {message.role[:40]!r}",
                    field="messages",
                )
            if not all(part.HasField("text") for part in message.content):
                raise InvalidRequestError("a message holds a part that is not text", field="messages")
            messages.append((message.role, "".join(part.text for part in message.content)))
        characters = sum(len(content) for _, content in messages)
        if not characters:
            raise InvalidRequestError(
                "the prompt is empty: no message holds any text", reason="EMPTY_PROMPT", field="prompt"
            )
        _check_size(characters)
        return messages

    def _render(self, messages: Sequence[tuple[str, str]]) -> str:
        if self._template is None:
            raise InvalidRequestError(
                "this model has no chat template: send text or token ids",
                reason="NO_CHAT_TEMPLATE",
                field="messages",
            )
        conversation = [{"role": role, "content": content} for role, content in messages]
        try:
            rendered = render_jinja_template(
                [conversation], chat_template=self._template, add_generation_prompt=True, **self._named_tokens
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(
                f"the chat template refused the messages: {error}", field="messages"
            ) from error
        return rendered[0][0]
