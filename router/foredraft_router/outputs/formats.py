"""The ways in which model families write tool calls and reasoning."""

import enum
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ToolFormat:
    """Calls are JSON objects with a name, between `opener` and `closer`.

    Attributes:
        bare: Whether an answer may start with a call without the opener.
        listed: Whether the calls make one JSON array.
        max_calls: What the family's chat template can render again. None for any number.
    """

    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    bare: bool = False
    listed: bool = False
    max_calls: int | None = None


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA3 = ToolFormat("<|python_tag|>", arguments_key="parameters", bare=True, max_calls=1)
MISTRAL = ToolFormat("[TOOL_CALLS]", listed=True)


def format_of(template: str) -> ToolFormat | None:
    """None if the chat template does not write calls in a way that is known here."""
    if "tools" not in template:
        return None
    if MISTRAL.opener in template:
        return MISTRAL if "[ARGS]" not in template else None
    if HERMES.opener in template:
        return HERMES if "<function=" not in template else None
    return LLAMA3 if "<|start_header_id|>" in template and '"parameters"' in template else None


class Reasoning(enum.Enum):
    NONE = enum.auto()
    # The answer may start with THINK.
    POSSIBLE = enum.auto()
    # The prompt ends with THINK.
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


PLAIN = ReplyStyle()
