"""Shows answers and tables on a terminal."""

import re
import sys
from collections.abc import Sequence

from foredraft import Chunk, Completion

# A model can be led to write escape sequences, which a terminal would obey.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"


def show(text: str, *, accepted: bool = False) -> None:
    if sys.stdout.isatty():
        text = _CONTROL_CHARACTERS.sub("\ufffd", text)
    print(f"{_GREEN}{text}{_PLAIN}" if accepted and text else text, end="", flush=True)


def show_chunk(chunk: Chunk, colour: bool) -> None:
    """Colours the accepted drafts. That needs the chunk's logprobs, which spell its tokens."""
    own_text = "".join(position.chosen.text for position in chunk.logprobs[chunk.accepted :])
    border = len(chunk.text) - len(own_text) if chunk.text.endswith(own_text) else len(chunk.text)
    show(chunk.text[:border], accepted=colour and chunk.accepted > 0)
    show(chunk.text[border:])


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def tokens_per_second(completion: Completion) -> float:
    seconds = completion.timing.decode_s
    return (completion.usage.completion_tokens - 1) / seconds if seconds else 0.0


def describe_speed(completion: Completion) -> str:
    tokens, stats = completion.usage.completion_tokens, completion.speculation
    return (
        f"{tokens} tokens, {tokens_per_second(completion):.1f} tokens/s, "
        f"{tokens / max(1, stats.steps):.1f} a step, {stats.accepted} of {stats.drafted} drafts accepted"
    )
