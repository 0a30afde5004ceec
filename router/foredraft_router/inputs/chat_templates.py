"""A model's chat templates: checks them at start-up, and renders them with a request's variables."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from foredraft.errors import InvalidRequestError, SetupError
from foredraft_common.model_files import read_chat_settings, template_file
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.limits import MAX_BODY_BYTES, MAX_PROMPT_CHARACTERS, read_json_text
from foredraft_router.inputs.conversation import Conversation, check_prompt_size

_FIELD = "chat_template_kwargs"
# A template may repeat a text so many times.
_LARGEST_INTEGER = 1_000_000
_CHAT_FIELDS = {"add_generation_prompt": "add_generation_prompt", "continue_final_message": "continue_last"}
_RESERVED = {
    *inspect.signature(render_jinja_template).parameters.keys() - {"documents", "kwargs"},
    *("messages", "conversation", "tokenize", "self"),
}
_TRIAL_TEXT = "Good morning"
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "greet",
        "description": "Greets.",
        "parameters": {
            "type": "object",
            "properties": {"name": {"type": "string", "description": "Whom."}},
            "required": ["name"],
        },
    },
}


def _refuse(cause: str) -> NoReturn:
    raise InvalidRequestError(f"{_FIELD} {cause}", field=_FIELD)


def take_variables(chat: generation_pb2.Chat) -> dict[str, Any]:
    """Returns a chat's variables for the template. Those that have a field in `chat` are moved there."""
    variables = read_json_text(_FIELD, chat.chat_template_kwargs or "{}", MAX_PROMPT_CHARACTERS)
    if not isinstance(variables, dict):
        _refuse("must be a JSON object")
    for name, field in _CHAT_FIELDS.items():
        if (value := variables.pop(name, None)) is not None:
            if not isinstance(value, bool):
                _refuse(f"needs true or false for {name}")
            setattr(chat, field, value)
    if reserved := variables.keys() & _RESERVED:
        _refuse(f"may not set {min(reserved)}")
    if chat.add_generation_prompt and chat.continue_last:
        raise InvalidRequestError(
            "add_generation_prompt starts a new message, so it cannot be true when the last one is continued",
            field="add_generation_prompt",
        )
    if variables.get("enable_thinking") is None:
        variables.pop("enable_thinking", None)
        variables |= {"enable_thinking": chat.thinking} if chat.HasField("thinking") else {}
    return variables


def _check_cost(variables: Mapping[str, Any], conversation: Conversation) -> None:
    for name, value in variables.items():
        if isinstance(value, int) and abs(value) > _LARGEST_INTEGER:
            _refuse(f"may give {name} an integer of at most {_LARGEST_INTEGER}")
    # A template may write a variable once for each of these, as most do with `eos_token`.
    calls = sum(len(message.get("tool_calls", ())) for message in conversation.messages)
    places = len(conversation.messages) + calls + len(conversation.tools or ())
    if (size := len(json.dumps(variables, ensure_ascii=False))) * places > MAX_BODY_BYTES:
        _refuse(
            f"may hold at most {MAX_BODY_BYTES // places} characters beside {places} messages, calls and "
            f"tools, got {size}"
        )


class ChatTemplates:
    """`default` is None for a model without one. `for_tools` renders the chats that offer tools."""

    def __init__(self, folder: Path, override: str | None = None) -> None:
        """`override` replaces all of the model's own."""
        templates, self._named_tokens = read_chat_settings(folder)
        if override is not None:
            templates = {"default": override}
        self.default = templates.get("default")
        self.for_tools = templates.get("tool_use", self.default)
        for name, tools in (("default", None), ("tool_use", [_TRIAL_TOOL])):
            if name in templates and (cause := self._fault(templates[name], tools)):
                source = template_file(folder, name) if override is None else "--chat-template"
                raise SetupError(f"the chat template in {source} is broken: {cause}")

    def writes(self, token: str) -> bool:
        """Whether a template spells the token, or names it as one does `eos_token`."""
        names = [token, *(name for name, text in self._named_tokens.items() if text == token)]
        return any(name in (one or "") for one in (self.default, self.for_tools) for name in names)

    def render(self, conversation: Conversation, chat: generation_pb2.Chat, given: Mapping[str, Any]) -> str:
        template = self.for_tools if conversation.tools else self.default
        if template is None:
            raise InvalidRequestError(
                "this model has no chat template: send text or token ids, or serve it with --chat-template",
                reason="NO_CHAT_TEMPLATE",
                field="messages",
            )
        # A template can read only the variables that it names.
        variables = {name: value for name, value in given.items() if name in template}
        _check_cost(variables, conversation)
        opens = chat.add_generation_prompt or not (
            chat.HasField("add_generation_prompt") or chat.continue_last
        )
        variables |= {"add_generation_prompt": opens, "continue_final_message": chat.continue_last}
        try:
            text = self._run(template, conversation, variables)
        except Exception as error:  # A template is a program, and can raise anything.
            what = f"messages or {_FIELD}" if chat.chat_template_kwargs else "messages"
            raise InvalidRequestError(
                f"the chat template refused the {what}: {error}", field="messages"
            ) from error
        check_prompt_size(len(text))
        return text

    def _run(self, template: str, conversation: Conversation, variables: dict[str, Any]) -> str:
        # It runs the template in Jinja's immutable sandbox.
        rendered = render_jinja_template(
            [conversation.messages],
            tools=conversation.tools,  # type: ignore[arg-type]
            chat_template=template,
            **self._named_tokens | variables,
        )
        return rendered[0][0]

    def _fault(self, template: str, tools: list[dict[str, Any]] | None) -> str:
        """Empty if it serves a plain chat. One that was cut short may still compile."""
        user, system = {"role": "user", "content": _TRIAL_TEXT}, {"role": "system", "content": "Be brief."}
        cause = "it leaves out the user's message"
        for messages in ([user], [system, user]):
            try:
                text = self._run(template, Conversation(messages, tools), {"add_generation_prompt": True})
            except Exception as error:
                # Only `raise_exception` raises the base class: the template works, and wants another chat.
                if type(error) is TemplateError:
                    return ""
                cause = f"{type(error).__name__}: {error}"
            else:
                if _TRIAL_TEXT in text:
                    return ""
        return cause
