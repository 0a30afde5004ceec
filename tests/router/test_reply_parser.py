import json
import random

import pytest

from foredraft_router.outputs.formats import CLOSER, HERMES, LLAMA3, MISTRAL, OPENER, Reasoning, ReplyStyle
from foredraft_router.outputs.parser import ReplyParser

NAMES = frozenset(["get", "put"])
TRICKY = json.dumps({"text": 'a "} </tool_call> \\', "name": "x", "list": [{"a": []}]})
GET, PUT = f'{{"name": "get", "arguments": {TRICKY}}}', '{"arguments": {"b": 2}, "name": "put"}'
BOTH = [("get", TRICKY), ("put", '{"b": 2}')]


def style(tools=None, reasoning=Reasoning.NONE, **more):
    return ReplyStyle(reasoning, tools, NAMES, **more)


def parse(expected_style, pieces):
    parser = ReplyParser(expected_style, b"ids")
    deltas = [parser.feed(piece) for piece in pieces] + [parser.feed("", final=True)]
    calls = {}
    for piece in (piece for delta in deltas for piece in delta.tool_calls):
        assert bool(piece.id) == bool(piece.name) == (piece.index not in calls)
        name, arguments = calls.get(piece.index, (piece.name, ""))
        calls[piece.index] = name, arguments + piece.arguments
    return "".join(one.reasoning for one in deltas), "".join(one.text for one in deltas), list(calls.values())


CASES = [
    (
        style(HERMES),
        f"Let me see.\n<tool_call>\n{GET}\n</tool_call>\n<tool_call>\n{PUT}\n</tool_call>",
        "",
        "Let me see.",
        BOTH,
    ),
    (style(HERMES), f"{OPENER}[{GET}, {PUT}]{CLOSER}\nDone <tool", "", "Done <tool", BOTH),
    (style(HERMES, max_calls=1), f"<tool_call>{GET}</tool_call><tool_call>{PUT}", "", "", BOTH[:1]),
    (style(HERMES), '<tool_call>{"name": "other"}</tool_call>', "", "", [("other", "{}")]),
    (style(HERMES), r'<tool_call>{"name": "get", "arguments": "{\"a\": 1}"}', "", "", [("get", '{"a": 1}')]),
    (style(HERMES), '<tool_call>{"name": "get", "arguments": {"cut', "", "", [("get", '{"cut')]),
    (style(HERMES), 'Write <tool_call> {"a": 1} or <tool_call> x\n', "", None, []),
    (style(HERMES), " 1 << 2 <tool_c ", "", None, []),
    (style(HERMES, constrained_text=True), f'"<tool_call>{GET}"', "", None, []),
    (style(MISTRAL), f"{OPENER} [{GET}, {PUT}]", "", "", BOTH),
    (style(LLAMA3), f"{OPENER}{GET.replace('arguments', 'parameters')}; {PUT}", "", "", BOTH),
    (style(LLAMA3), '\n{"type": "function", "name": "get", "parameters": {}}', "", "", [("get", "{}")]),
    (style(LLAMA3), '{"name": "Ada", "age": 36} is her record', "", None, []),
    (style(LLAMA3), f"For example {GET}", "", None, []),
    (
        style(None, Reasoning.POSSIBLE),
        "<think>\nA <b>\n\nC\n</think>\n\n  D </think>",
        "A <b>\n\nC",
        "  D </think>",
        [],
    ),
    (style(None, Reasoning.POSSIBLE), " <thin air> <think>", "", None, []),
    (style(None, Reasoning.BEGUN), "cut short </thi", "cut short </thi", "", []),
    (
        style(HERMES, Reasoning.BEGUN),
        f"<tool_call>{PUT}</think><tool_call>{GET}",
        f"<tool_call>{PUT}",
        "",
        BOTH[:1],
    ),
]


@pytest.mark.parametrize(
    ("expected_style", "reply", "reasoning", "text", "calls"), CASES, ids=range(len(CASES))
)
def test_a_reply_reads_the_same_at_every_chunk_size(expected_style, reply, reasoning, text, calls):
    for size in range(1, len(reply) + 1):
        pieces = [reply[at : at + size] for at in range(0, len(reply), size)]
        assert parse(expected_style, pieces) == (reasoning, reply if text is None else text, calls)


def test_arguments_stream_before_their_call_is_whole():
    delta = ReplyParser(style(HERMES), b"").feed('<tool_call>{"name": "get", "arguments": {"a": "lo')
    assert [(call.name, call.arguments) for call in delta.tool_calls] == [("get", '{"a": "lo')]


def test_random_replies_never_fail_depend_on_cuts_or_lose_plain_text():
    words = [GET, PUT, "<tool_call>", "</tool_call>", "<think>", "</think>", '"name"', '"get"', '"arguments"']
    words += [OPENER, CLOSER, r'"\ud800"', "[TOOL_CALLS]", *'{}[]:,;"\\< \né']
    generator, with_calls = random.Random(0), 0
    for _ in range(3000):
        expected_style = style(generator.choice([HERMES, LLAMA3, MISTRAL]), generator.choice(list(Reasoning)))
        reply = "".join(generator.choices(words, k=generator.randrange(14)))
        cuts = sorted(generator.choices(range(len(reply) + 1), k=4))
        reasoning, text, calls = whole = parse(expected_style, [reply])
        assert whole == parse(expected_style, map(reply.__getitem__, map(slice, [0, *cuts], [*cuts, None])))
        assert not {OPENER, CLOSER} & set(reasoning + text)
        with_calls += bool(calls)
        if not calls and expected_style.reasoning == Reasoning.NONE:
            assert text == reply.replace(OPENER, "").replace(CLOSER, "")
    assert with_calls > 100
