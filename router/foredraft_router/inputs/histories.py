"""Rewrites earlier calls for the templates that cannot render OpenAI's form of them."""

import json
from collections.abc import Callable
from typing import Any

from foredraft_router.outputs.formats import GRANITE, HARMONY, ToolFormat

Json = dict[str, Any]


def _for_granite(messages: list[Json], opener: str) -> list[Json]:
    """Its template writes only a message's content."""
    for message in messages:
        if calls := message.pop("tool_calls", None):
            message["content"] += opener + json.dumps([one["function"] for one in calls], ensure_ascii=False)
    return messages


def _for_harmony(messages: list[Json], opener: str) -> list[Json]:
    """Its template takes one call a message, credits a result to the last call, and has one system text."""
    instructions = [one["content"] for one in messages if one["role"] == "system"]
    rewritten = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    # Calls that wait for their results.
    waiting: list[Json] = []
    for message in messages:
        if message["role"] == "tool":
            ids = [one["tool_calls"][0]["id"] for one in waiting]
            if waiting:
                call_id = message["tool_call_id"]
                rewritten.append(waiting.pop(ids.index(call_id) if call_id in ids else 0))
            rewritten.append(message)
        elif message["role"] != "system":
            rewritten += waiting
            calls = message.get("tool_calls", ())
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            if not waiting:
                rewritten.append(message)
            # It refuses a call that has both.
            elif thinking := "\n".join(filter(None, [message.get("reasoning_content"), message["content"]])):
                waiting[0]["thinking"] = thinking
    return rewritten + waiting


# Each takes the messages, and a text that will become the format's opener once they are rendered.
REWRITERS: dict[ToolFormat | None, Callable[[list[Json], str], list[Json]]] = {
    GRANITE: _for_granite,
    HARMONY: _for_harmony,
}
