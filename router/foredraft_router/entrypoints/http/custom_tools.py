"""OpenAI's custom tools take free text, which the model passes as a function's one argument."""

import json
from contextlib import suppress

TEXT_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


def free_text(arguments: str) -> str:
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if isinstance(text := json.loads(arguments)["input"], str):
            return text
    return arguments
