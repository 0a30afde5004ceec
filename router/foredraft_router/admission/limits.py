"""The limits on a request. docs/api.md states them."""

import json
import re
from typing import Any, NoReturn

import numpy as np

from foredraft.errors import InvalidRequestError

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
# Counted before parsing, strings included, because each value costs far more memory than its text.
MAX_BRACKETS = 200_000
MAX_COMMAS = 1_100_000
MAX_PROMPT_CHARACTERS = 4_000_000
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_SCHEMA_CHARACTERS = 200_000
# Of a schema that is enforced, and of a regular expression in or outside one.
MAX_SCHEMA_OBJECTS = 4000
MAX_REGEX_CHARACTERS = 4000
MAX_MEMBERS = 20_000
MAX_ALTERNATIVES = 10_000
MAX_CHOICES = 64
# The choices of all prompts in a request, and how many of them are under way at once.
MAX_SEQUENCES = 2048
MAX_OPEN_SEQUENCES = 128
# Prompt tokens that are scored, with their alternatives.
MAX_PROMPT_LOGPROBS = 500_000
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 1024
MAX_BIASES = 1024
MAX_SALT_CHARACTERS = 1024

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def check_count(name: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"{name} may hold at most {limit} {unit}, got {count}", field=name)


class JsonMeter:
    """Counts a text's values as its pieces arrive, so that too many are refused before the rest is held."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._brackets = self._commas = 0

    def add(self, piece: bytes) -> None:
        codes = np.frombuffer(piece, np.uint8)
        self._brackets += int(np.count_nonzero((codes == ord("{")) | (codes == ord("["))))
        self._commas += int(np.count_nonzero(codes == ord(",")))
        check_count(self._name, self._brackets, MAX_BRACKETS, "opening brackets")
        check_count(self._name, self._commas, MAX_COMMAS, "commas")


def read_json_text(name: str, text: str, max_characters: int) -> Any:
    check_count(name, len(text), max_characters, "characters")
    JsonMeter(name).add(text.encode(errors="replace"))
    return parse_metered_json(name, text)


def parse_metered_json(name: str, text: str) -> Any:
    """Parses JSON within the limits. A lone surrogate, as from a string cut short, becomes U+FFFD."""

    def too_deep() -> NoReturn:
        raise InvalidRequestError(f"{name} may nest at most {MAX_NESTING} levels deep", field=name) from None

    try:
        value = json.loads(text)
    except RecursionError:
        too_deep()
    except ValueError as error:
        raise InvalidRequestError(f"{name} is not JSON: {error}", field=name) from None
    level = [value]
    for _ in range(MAX_NESTING):
        widest = max((len(one) for one in level if isinstance(one, dict)), default=0)
        check_count(name, widest, MAX_MEMBERS, "members in one object")
        inner = (
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
        )
        if not (level := [item for items in inner for item in items if type(item) in (dict, list)]):
            break
    else:
        too_deep()
    if _SURROGATE.search(text):
        units = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        value = json.loads(units.decode("utf-16", "replace"))
    return value
