"""What a worker process needs to write and check one grammar, and what it answers."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple, Self

from llguidance import LLTokenizer

from foredraft.errors import ForedraftError, InvalidRequestError, grammar_error
from foredraft_common.grammars import compile_grammar
from foredraft_proto.v1 import generation_pb2
from foredraft_router.outputs.formats import Reasoning, ReplyStyle, ToolFormat
from foredraft_router.structured_output.grammar import format_rule, write_grammar
from foredraft_router.structured_output.schemas import NOTHING_FITS

TOO_COSTLY = "it is too costly to compile"
# Messages of llguidance that speak of its internals, and ours for them.
_CAUSES = {
    r"Unsatisfiable schema: (min\w+ \([^)]*\) is greater than max\w+ \([^)]*\))": rf"{NOTHING_FITS}: \1",
    r"Unsatisfiable schema|^NoExtension": NOTHING_FITS,
    r"too many expressions|too many states|too big|too large|[Tt]oo many items|items; max is|fuel|"
    r"Unable to determine if regex is empty|exceeded the maximum": TOO_COSTLY,
    r"oneOf constraints": "a value may fit several options of its oneOf. Use anyOf",
    r"'multipleOf' has too many digits": "its multipleOf has too many digits",
    r"Failed to generate regex for \w+ range": "the numbers in its range cannot be written",
}


class Verdict(NamedTuple):
    """A grammar, or the parts of the error that refuses it."""

    text: str
    reason: str | None = None
    field: str | None = None

    @classmethod
    def refusal(cls, error: ForedraftError) -> Self:
        return cls(str(error), error.reason, error.field)

    def grammar(self) -> str:
        if self.reason == "INTERNAL":
            raise ForedraftError(self.text)
        if self.reason:
            raise InvalidRequestError(self.text, reason=self.reason, field=self.field)
        return self.text


@dataclass(frozen=True)
class GrammarTask:
    """`field` is the one that constrains the answer, and `markers` has the id of each that is one token."""

    field: str
    style: ReplyStyle
    markers: dict[str, int | None]
    output: generation_pb2.OutputFormat
    tools: Sequence[generation_pb2.Tool]

    def encode(self) -> bytes:
        style = self.style
        form = style.tools and asdict(style.tools)
        header = json.dumps([self.field, self.markers, style.reasoning.name, form, style.max_calls])
        request = generation_pb2.GenerateRequest(output_format=self.output)
        request.chat.tools.extend(
            generation_pb2.Tool(name=tool.name, parameters=tool.parameters) for tool in self.tools
        )
        return b"%b\n%b" % (header.encode(), request.SerializeToString(deterministic=True))

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        header, _, body = encoded.partition(b"\n")
        field, markers, reasoning, form, max_calls = json.loads(header)
        style = ReplyStyle(Reasoning[reasoning], form and ToolFormat(**form), max_calls=max_calls)
        request = generation_pb2.GenerateRequest.FromString(body)
        return cls(field, style, markers, request.output_format, request.chat.tools)

    def run(self, tokenizer: LLTokenizer) -> str:
        """Returns the grammar, after compiling it and its first mask. That can take any time and memory."""

        def control(spelling: str) -> int | None:
            token = self.markers.get(spelling)
            return token if token is not None and tokenizer.is_special_token(token) else None

        text_rule = format_rule(self.output)
        grammar = write_grammar(self.style, None if self.field == "tools" else text_rule, self.tools, control)
        matcher = compile_grammar(tokenizer, grammar)
        if not matcher.compute_bitmask().strip(b"\0") or matcher.is_error():
            raise grammar_error(_explain(matcher.get_error() or NOTHING_FITS), self.field)
        return grammar


def _explain(message: str) -> str:
    # Later lines quote the caller's text.
    first_line = message.partition("\n")[0]
    for pattern, cause in _CAUSES.items():
        if found := re.search(pattern, first_line):
            return found.expand(cause)
    return message.replace("failed to compile JSON schema: ", "").replace("<non-verbose/>", "")
