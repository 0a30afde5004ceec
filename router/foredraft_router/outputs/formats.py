"""The ways in which model families write tool calls and reasoning."""

import enum
from dataclasses import dataclass

from jinja2 import Environment

THINK, END_THINK = "<think>", "</think>"
# These stand for control tokens in the text that a parser reads. No decoded text holds a lone surrogate.
OPENER, CLOSER, QUOTE = "\ud800", "\ud801", "\ud802"


@dataclass(frozen=True)
class Thinking:
    """Reasoning is written as `opener`, `label`, the text, `closer` and `gap`."""

    opener: str
    closer: str
    label: str = ""
    gap: str = ""


# Harmony's channels are not here: they frame the whole answer, and have a parser of their own.
THINKING = {
    "tags": Thinking(THINK, END_THINK, gap="\n\n"),
    "gemma": Thinking("<|channel>", "<channel|>", label="thought"),
}


@dataclass(frozen=True)
class ToolFormat:
    """Calls stand between `opener` and `closer`. Grammar workers get this as JSON, so its fields are plain.

    Attributes:
        syntax: How one call is written. It selects the scanner and the grammar.
        thinking: A key of THINKING, or "harmony".
        bare: Whether an answer may start with a call without the opener.
        listed: Whether the calls make one JSON array.
        max_calls: What the family's chat template can render again. None for any number.
        alias: Ordinary text that the family also writes for the opener.
        quote: The control token around strings.
        padding: What stands between a call and its markers, and between calls.
    """

    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    bare: bool = False
    listed: bool = False
    max_calls: int | None = None
    syntax: str = "json"
    thinking: str = "tags"
    alias: str = ""
    quote: str = ""
    padding: str = "\n"


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA3 = ToolFormat("<|python_tag|>", arguments_key="parameters", bare=True, max_calls=1)
MISTRAL = ToolFormat("[TOOL_CALLS]", listed=True)
GRANITE = ToolFormat("<|tool_call|>", bare=True, listed=True, alias="<tool_call>")
FUNCTION_TAGS = ToolFormat("<tool_call>", "</tool_call>", syntax="function_tags")
GEMMA4 = ToolFormat(
    "<|tool_call>", "<tool_call|>", syntax="gemma", thinking="gemma", quote='<|"|>', padding=""
)
HARMONY = ToolFormat("<|channel|>", "<|call|>", max_calls=1, syntax="harmony", thinking="harmony")

# Each format, what its templates hold, and what only those of other formats with the same markers hold.
_SIGNS = (
    (HARMONY, ("<|channel|>", "<|message|>", "<|call|>"), ()),
    (GEMMA4, (GEMMA4.opener, GEMMA4.quote), ()),
    (GRANITE, (GRANITE.opener, "<|start_of_role|>"), ("assistant_tool_call",)),
    (MISTRAL, (MISTRAL.opener,), ("[ARGS]",)),
    (FUNCTION_TAGS, (FUNCTION_TAGS.opener, "<function=", "<parameter="), ()),
    (HERMES, (HERMES.opener,), ("<function=", "<arg_key>")),
    (LLAMA3, ("<|start_header_id|>", '"parameters"'), ("<function=",)),
)


def knows_tools(template: str) -> bool:
    """Whether the template's code, rather than its prose, names tools or their calls."""
    return any(
        kind in ("name", "string") and text.strip("'\"") in ("tools", "tool_calls")
        for _, kind, text in Environment().lex(template)
    )


def format_of(template: str) -> ToolFormat | None:
    """None if the chat template does not write calls in a way that is known here."""
    for form, needed, foreign in _SIGNS if "tools" in template else ():
        if all(sign in template for sign in needed) and not any(sign in template for sign in foreign):
            return form
    return None


class Reasoning(enum.Enum):
    NONE = enum.auto()
    # The answer may start with reasoning.
    POSSIBLE = enum.auto()
    # The prompt ends with its opener.
    BEGUN = enum.auto()


@dataclass(frozen=True)
class ReplyStyle:
    """What to expect of one request's answers. `tools` is None if no calls are to be read."""

    reasoning: Reasoning = Reasoning.NONE
    tools: ToolFormat | None = None
    tool_names: frozenset[str] = frozenset()
    max_calls: int | None = None
    # Whether a grammar bounds the text, so that nothing in it may be taken for a call.
    constrained_text: bool = False
    thinking: str = "tags"
    # Each tool's name and its schema as JSON, for values that are written without a type.
    schemas: tuple[tuple[str, str], ...] = ()
    # Whether a grammar writes the calls.
    constrained_calls: bool = False


PLAIN = ReplyStyle()
