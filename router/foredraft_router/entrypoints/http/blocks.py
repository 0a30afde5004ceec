"""An answer as blocks that open, grow and close in turn, which is how Anthropic and Responses send one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from foredraft_proto.v1 import generation_pb2

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def content(self) -> str:
        return "".join(self.pieces)


# What happens, to which block, and what it gains.
Change = tuple[Literal["open", "grow", "close"], Block, str]


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []

    def take(self, chunk: generation_pb2.Chunk) -> Iterator[Change]:
        for call in chunk.tool_calls:
            if not call.id:
                yield self._grow(call.arguments)
        texts: dict[Kind, str] = {"reasoning": chunk.reasoning, "text": chunk.text}
        for kind, text in texts.items():
            if text:
                if not self.all or self.all[-1].kind != kind:
                    yield from self._open(kind)
                yield self._grow(text)
        for call in chunk.tool_calls:
            if call.id:
                yield from self._open("call", call.id, call.name)
                yield self._grow(call.arguments)
        if chunk.finish_reason:
            if not self.all:
                yield from self._open("text")
            yield "close", self.all[-1], ""

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Change]:
        if self.all:
            yield "close", self.all[-1], ""
        self.all.append(Block(kind, len(self.all), call_id, name))
        yield "open", self.all[-1], ""

    def _grow(self, text: str) -> Change:
        self.all[-1].pieces.append(text)
        return "grow", self.all[-1], text


def blocks_of(choice: generation_pb2.Choice) -> list[Block]:
    calls = (
        generation_pb2.ToolCallDelta(id=call.id, name=call.name, arguments=call.arguments)
        for call in choice.tool_calls
    )
    whole = generation_pb2.Chunk(
        reasoning=choice.reasoning, text=choice.text, tool_calls=calls, finish_reason=choice.finish_reason
    )
    return [block for change, block, _ in Blocks().take(whole) if change == "close"]
