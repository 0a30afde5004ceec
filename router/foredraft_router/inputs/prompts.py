"""Turns text and conversations into token ids. Every API goes through here."""

import json
import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from foredraft.errors import ContextLengthError, InvalidRequestError
from foredraft_common.model_files import read_tokenizer
from foredraft_kv.saving_points import Anchors
from foredraft_proto.v1 import generation_pb2
from foredraft_router.inputs.chat_templates import ChatTemplates, take_variables
from foredraft_router.inputs.conversation import (
    Conversation,
    check_prompt_size,
    offered_tools,
    read_conversation,
)
from foredraft_router.outputs.formats import HARMONY, HERMES, THINKING, Reasoning, format_of, knows_tools

_SLICE_CHARACTERS = 16_384
# Enough for a marker and the line breaks after it, even at a token a byte.
_MARKER_TOKENS = 16


def _encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch call lets other threads run.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


class PromptEncoder:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self.tokenizer = read_tokenizer(folder)
        self._templates = ChatTemplates(folder, chat_template)
        self._native_format = format_of(self._templates.for_tools or "")
        self.tool_format = self._native_format or HERMES
        self._unknown_format = not self._native_format and knows_tools(self._templates.for_tools or "")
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
        """It sets `chat.continue_last` if `chat_template_kwargs` asks for that."""
        variables = take_variables(chat)
        if self._unknown_format and offered_tools(chat):
            raise InvalidRequestError(
                "this model's chat template writes tool calls in a format that Foredraft cannot read: "
                "send no tools, or serve the model with a --chat-template in a supported format",
                field="tools",
            )
        if self.tool_format == HARMONY and variables.get("enable_thinking") is False:
            # These models cannot answer without reasoning.
            variables.setdefault("reasoning_effort", "low")
        opener = f"{self._nonce}opener;"
        conversation = read_conversation(chat, self._native_format, opener)
        # Hide the control tokens that messages quote, rename the template's own, and restore the quotes.
        hidden = Conversation(self._hide(conversation.messages), self._hide(conversation.tools))
        text = self._templates.render(hidden, chat, self._hide(variables)).replace(
            opener, self.tool_format.opener
        )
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

    @cached_property
    def anchors(self) -> Anchors:
        """A marker counts only if it is one token."""
        added = {token.content: at for at, token in self.tokenizer.get_added_tokens_decoder().items()}
        thinking = THINKING.get(self.tool_format.thinking)
        markers = (self.tool_format.opener, thinking.opener if thinking else "")
        openers = frozenset(added[marker] for marker in markers if marker in added)
        turns = frozenset(at for text, at in self._control_ids.items() if self._templates.writes(text))
        return Anchors(turns - openers, openers)

    def reasoning_after(self, prompt: Sequence[int]) -> Reasoning:
        """For a prompt from `encode_chat` that starts a new message."""
        if self.tool_format == HARMONY:
            return Reasoning.POSSIBLE
        thinking = THINKING[self.tool_format.thinking]
        if thinking.opener not in (self._templates.default or ""):
            return Reasoning.NONE
        end = self.tokenizer.decode(prompt[-_MARKER_TOKENS:], skip_special_tokens=False).rstrip()
        return (
            Reasoning.BEGUN
            if end.endswith(thinking.opener + thinking.label)
            else Reasoning.NONE
            if end.endswith(thinking.closer)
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
                raise ContextLengthError(context_length, tokens)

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
