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
from foredraft_router.conversation import Conversation, check_prompt_size, read_conversation
from foredraft_router.replies.formats import END_THINK, HERMES, THINK, Reasoning, format_of

_SLICE_CHARACTERS = 16_384
# Enough for a marker and the line breaks after it, even at a token a byte.
_MARKER_TOKENS = 16


def _read_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """By name: `default`, and for some models `tool_use`."""
    given = settings.get("chat_template")
    templates = (
        {entry["name"]: entry["template"] for entry in given}
        if isinstance(given, list)
        else {"default": given}
    )
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    for name, file in files.items():
        if (folder / file).exists():
            templates[name] = (folder / file).read_text(encoding="utf-8")
    return {name: template for name, template in templates.items() if isinstance(template, str)}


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
        templates = _read_templates(folder, settings)
        self._template = templates.get("default")
        self._tool_template = templates.get("tool_use", self._template)
        self._native_format = format_of(self._tool_template or "")
        self.tool_format = self._native_format or HERMES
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

    def encode_text(
        self, text: str, context_length: int | None = None, *, add_special_tokens: bool = True
    ) -> list[int]:
        """With a `context_length`, a text far beyond it is refused before all of it is read."""
        check_prompt_size(len(text))
        self._check_fits(text, context_length)
        return _encode(self.tokenizer, text, add_special_tokens=add_special_tokens) if text else []

    def encode_chat(self, chat: generation_pb2.Chat, context_length: int | None = None) -> list[int]:
        conversation = read_conversation(chat, self._native_format)
        # Hide the control tokens that messages quote, rename the template's own, and restore the quotes.
        hidden = Conversation(self._hide(conversation.messages), self._hide(conversation.tools))
        text = self._render(hidden, chat)
        # The template supplies the special tokens, so the tokenizer must add none.
        if self._nonce not in text:
            self._check_fits(text, context_length)
            return _encode(self.tokenizer, text, add_special_tokens=False)

        def restore(marked: str) -> str:
            quote = f"{self._nonce}quote([0-9]+);"
            return re.sub(quote, lambda found: self._controls[int(found[1])].content, marked)

        self._check_fits(restore(text), context_length)
        tokenizer, real_ids = self._renaming_tokenizer
        ids = _encode(tokenizer, restore(self._mark(text, "control")), add_special_tokens=False)
        return [real_ids.get(token, token) for token in ids]

    def reasoning_after(self, prompt: Sequence[int]) -> Reasoning:
        """For a prompt from `encode_chat` that starts a new message."""
        if THINK not in (self._template or ""):
            return Reasoning.NONE
        end = self.tokenizer.decode(prompt[-_MARKER_TOKENS:], skip_special_tokens=False).rstrip()
        return (
            Reasoning.BEGUN
            if end.endswith(THINK)
            else Reasoning.NONE
            if end.endswith(END_THINK)
            else Reasoning.POSSIBLE
        )

    def _check_fits(self, text: str, context_length: int | None) -> None:
        if context_length is None or len(text) < 8 * context_length:
            return
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            piece = text[start : start + _SLICE_CHARACTERS]
            # Each cut can add a few tokens.
            tokens += len(_encode(self.tokenizer, piece, add_special_tokens=False)) - _MARKER_TOKENS
            if tokens > context_length:
                raise InvalidRequestError(
                    f"the prompt is too long: it has more tokens than the context's {context_length}",
                    reason="PROMPT_TOO_LONG",
                    field="prompt",
                )

    def _hide(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide(item) for item in value]
        return self._mark(value, "quote") if isinstance(value, str) else value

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

    def _render(self, conversation: Conversation, chat: generation_pb2.Chat) -> str:
        template = self._tool_template if conversation.tools else self._template
        if template is None:
            raise InvalidRequestError(
                "this model has no chat template: send text or token ids",
                reason="NO_CHAT_TEMPLATE",
                field="messages",
            )
        variables: dict[str, Any] = self._named_tokens | (
            {"enable_thinking": chat.thinking} if chat.HasField("thinking") else {}
        )
        try:
            # It runs the template in Jinja's immutable sandbox.
            rendered = render_jinja_template(
                [conversation.messages],
                tools=conversation.tools,  # type: ignore[arg-type]
                chat_template=template,
                add_generation_prompt=not chat.continue_last,
                continue_final_message=chat.continue_last,
                **variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(
                f"the chat template refused the messages: {error}", field="messages"
            ) from error
        check_prompt_size(len(rendered[0][0]))
        return rendered[0][0]
