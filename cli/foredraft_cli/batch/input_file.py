"""Reads a file of requests."""

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path

from foredraft.errors import SetupError

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


@dataclass(frozen=True)
class Line:
    """A request to send, or one with an `error`, which has a `code` and a `message`."""

    # Its place among the lines that are not blank, from 1.
    index: int
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    error: dict[str, str] | None = None


@dataclass(frozen=True)
class InputFile:
    lines: list[Line]
    # The same for any encoding and line ends, and with any blank lines.
    digest: str


def _parse(text: str, index: int, number: int, taken: set[str]) -> Line:
    custom_id = None

    def failed(code: str, cause: str) -> Line:
        return Line(index, custom_id, error={"code": code, "message": f"line {number}: {cause}"})

    try:
        entry = json.loads(text)
    except (ValueError, RecursionError) as error:
        return failed("invalid_json_line", f"it is not JSON: {getattr(error, 'msg', error)}")
    if not isinstance(entry, dict) or not isinstance(entry.get("custom_id"), str):
        return failed("invalid_request", "it must be an object with a string as its custom_id")
    custom_id = entry["custom_id"]
    if custom_id in taken:
        return failed("duplicate_custom_id", "an earlier line has the same custom_id")
    taken.add(custom_id)
    try:
        text.encode()
    except UnicodeError:
        return failed("invalid_json_line", "it is not UTF-8")
    if entry.get("method", "POST") not in ("POST", "post"):
        return failed("invalid_method", "method must be POST")
    if entry.get("url") not in _ROUTES:
        return failed("invalid_url", f"url must be one of {', '.join(_ROUTES)}")
    if not isinstance(entry.get("body"), dict):
        return failed("invalid_request", "body must be an object")
    body = entry["body"] | {"priority": "batch", "stream": False}
    return Line(index, custom_id, entry["url"], json.dumps(body).encode())


def read_input(path: Path) -> InputFile:
    """Holds all of it, so that a file that changes during the run does no harm."""
    lines, taken, digest = list[Line](), set[str](), hashlib.sha256()
    try:
        raw = path.read_bytes()
        # Bytes that are not text fail only their own line.
        file = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), "surrogateescape")
        for number, line in enumerate(file, start=1):
            # Files that were joined have a byte-order mark each.
            if text := line.removeprefix("\ufeff").strip():
                digest.update(f"{text}\n".encode(errors="surrogatepass"))
                lines.append(_parse(text, len(lines) + 1, number, taken))
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if all(line.error for line in lines):
        cause = next((line.error["message"] for line in lines if line.error), "it is empty")
        raise SetupError(f"{path} holds no request in OpenAI's batch format, one to a line ({cause})")
    return InputFile(lines, digest.hexdigest())
