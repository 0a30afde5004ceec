"""The parts of a message's content, in all dialects, as the text that a chat template gets."""

import json
from typing import Any

from pydantic import model_validator

from foredraft.errors import InvalidRequestError
from foredraft_router.entrypoints.http.dialect import Fields, Items, unsupported

PARAGRAPH = "\n\n"
_TEXT = ("text", "input_text", "output_text")


class Source(Fields):
    """Of one of Anthropic's documents."""

    type: str = ""
    data: str = ""
    content: "str | Items[Part]" = ""


class Part(Fields):
    type: str = "text"
    text: str | None = None
    refusal: str = ""
    thinking: str = ""
    # Of a reference to a tool, as SGLang and as Anthropic call it.
    name: str = ""
    tool_name: str = ""
    # Of a document, a search result or a summary.
    title: str = ""
    context: str = ""
    source: "str | Source" = ""
    content: "str | Items[Part]" = ""
    tabs: Any = None

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, data: Any) -> Any:
        """A client's own keys on a text may have the names of those above."""
        is_text = isinstance(data, dict) and data.get("type") in _TEXT
        return {"type": data["type"], "text": data.get("text")} if is_text else data

    def to_text(self, place: str) -> str:
        match self.type:
            case kind if kind in _TEXT:
                if self.text is None:
                    raise InvalidRequestError(f"{place}.text is missing", field=place.partition(".")[0])
                return self.text
            case "refusal":
                return self.refusal
            case "tool_reference":
                # The model sees every tool of a request, deferred or not.
                return f"The tool {self.tool_name or self.name} is available."
            case "browser_state":
                return json.dumps({"tabs": self.tabs}, ensure_ascii=False)
            case "compaction":
                return text_of(self.content, f"{place}.content", PARAGRAPH)
            case "search_result" if isinstance(self.source, str):
                return self._titled(self.source, text_of(self.content, f"{place}.content", PARAGRAPH))
            case "document" if isinstance(self.source, Source):
                if self.source.type not in ("text", "content"):
                    raise unsupported(f"{place}.source.type", f"a {self.source.type} document")
                inner = text_of(self.source.content, f"{place}.source.content", PARAGRAPH)
                return self._titled(self.context, self.source.data or inner)
        raise unsupported(f"{place}.type", self.type)

    def _titled(self, *lines: str) -> str:
        return "\n".join(filter(None, [self.title, *lines]))


def text_of(content: str | list[Part], place: str, separator: str = "") -> str:
    if isinstance(content, str):
        return content
    return separator.join(part.to_text(f"{place}.{index}") for index, part in enumerate(content))
