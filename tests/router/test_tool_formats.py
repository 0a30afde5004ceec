import json
import random

import pytest
from huggingface_hub import snapshot_download

from foredraft.errors import InvalidRequestError
from foredraft_proto.v1 import generation_pb2
from foredraft_router.inputs.histories import REWRITERS
from foredraft_router.inputs.prompts import PromptEncoder
from foredraft_router.outputs.formats import (
    CLOSER,
    FUNCTION_TAGS,
    GEMMA4,
    GRANITE,
    HARMONY,
    OPENER,
    QUOTE,
    Reasoning,
    ReplyStyle,
    knows_tools,
)
from foredraft_router.outputs.harmony import HarmonyParser
from foredraft_router.outputs.parser import ReplyParser
from support.scripts import FAMILIES
from support.tiny_models import save_tokenizer

PROPERTIES = {"s": {"type": "string"}, "n": {"$ref": "#/$defs/N"}, "o": {"type": ["string", "null"]}}
SCHEMAS = (("get", json.dumps({"properties": PROPERTIES, "$defs": {"N": {"type": "integer"}}})),)


def parse(form, reply, step=1):
    style = ReplyStyle(Reasoning.POSSIBLE, form, frozenset(["get"]), thinking=form.thinking, schemas=SCHEMAS)
    parser = (HarmonyParser if form == HARMONY else ReplyParser)(style, b"")
    for spelling, marker in parser.markers.items() if form != FUNCTION_TAGS else ():
        reply = reply.replace(spelling, marker) if spelling else reply
    deltas = [parser.feed(reply[at : at + step]) for at in range(0, len(reply), step)]
    deltas.append(parser.feed("", final=True))
    calls = [""] * parser.calls
    for call in (call for delta in deltas for call in delta.tool_calls):
        calls[call.index] += call.name + call.arguments
    return "".join(one.reasoning for one in deltas), "".join(one.text for one in deltas), calls


def tags(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=get>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("form", "reply", "expected"),
    [
        (GRANITE, '<|tool_call|>[{"name": "get"}, {"name": "put"}]', ("", "", ["get{}", "put{}"])),
        (GRANITE, '<tool_call>[{"arguments": {"n": 1}, "name": "get"}]', ("", "", ['get{"n": 1}'])),
        (GRANITE, '[{"name": "get"}]', ("", "", ["get{}"])),
        (GRANITE, '[{"name": "Ada"}]', ("", '[{"name": "Ada"}]', [])),
        (FUNCTION_TAGS, "So.\n" + tags(s=1, n=2) + tags(), ("", "So.", ['get{"s": "1", "n": 2}', "get{}"])),
        (FUNCTION_TAGS, tags(s=' "<a>\n', o=None), ("", "", [r'get{"s": " \"<a>\n", "o": null}'])),
        (FUNCTION_TAGS, tags(n="NaN", o=3, x=[1]), ("", "", ['get{"n": "NaN", "o": "3", "x": [1]}'])),
        (FUNCTION_TAGS, "<tool_call><function=a b>", ("", "<tool_call><function=a b>", [])),
        (
            GEMMA4,
            '<|tool_call>call:get{a:[{b:-1.5},<|"|>x:"},<|"|>],1:None}<tool_call|>calm',
            ("", "calm", [r'get{"a": [{"b": -1.5}, "x:\"},"], "1": null}']),
        ),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait"
            "<|end|><|start|>assistant to=functions.get<|channel|>commentary json<|message|>{}<|call|>x",
            ("Hm", "Wait", ["get{}"]),
        ),
        (HARMONY, "<|channel|>analysis to=python<|message|>1+1<|call|>x", ("1+1", "", [])),
    ],
)
def test_replies(form, reply, expected):
    assert parse(form, reply) == parse(form, reply, step=1000) == expected


@pytest.mark.parametrize("form", [GRANITE, FUNCTION_TAGS, GEMMA4, HARMONY])
def test_random_replies_never_fail_or_depend_on_cuts(form):
    words = [form.opener, form.closer, form.quote, *'{}[]:,"\\\n é', "<parameter=s>", "</parameter>"]
    words += [f"{form.opener}{call}" for call in ("call:get{", "<function=get>", '[{"name": "get"}')]
    words += ["</function>", " to=functions.get<|message|>", "<|end|>"]
    generator, with_calls = random.Random(0), 0
    for _ in range(500):
        reply = "".join(generator.choices(words, k=12))
        reasoning, text, calls = whole = parse(form, reply, step=1000)
        assert whole == parse(form, reply, step=generator.randint(1, 5))
        assert not {OPENER, CLOSER, QUOTE} & set(reasoning + text)
        with_calls += bool(calls)
    assert with_calls > 30


def chat(*messages, **fields):
    user = {"role": "user", "content": [{"text": "Hi <|tool_call|>"}]}
    return generation_pb2.Chat(messages=[user, *messages], **fields)


def test_tools_are_refused_only_where_the_template_has_a_format_of_its_own(tmp_path):
    save_tokenizer(tmp_path)
    encoder = PromptEncoder(tmp_path, FAMILIES["unknown"][0])
    with pytest.raises(InvalidRequestError, match="format that Foredraft cannot read"):
        encoder.encode_chat(chat(tools=[{"name": "get"}]))
    assert encoder.encode_chat(chat(tools=[{"name": "get"}], tool_mode=generation_pb2.TOOL_MODE_NONE))
    assert not knows_tools("You have no tools. {{ 'Use no tools.' + messages[0].content }}")


def test_harmony_gets_each_call_just_before_its_result():
    messages = [
        {"role": "assistant", "content": "So", "tool_calls": [{"id": "a"}, {"id": "b"}]},
        *({"role": "tool", "content": name, "tool_call_id": name} for name in "ba"),
    ]
    order = [one["content"] or one["tool_calls"][0]["id"].upper() for one in REWRITERS[HARMONY](messages, "")]
    assert order == ["B", "b", "A", "a"]


@pytest.mark.full
def test_granites_published_template_shows_earlier_calls_with_the_control_token(tmp_path):
    snapshot_download(
        "ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns="*.json", local_dir=tmp_path
    )
    encoder = PromptEncoder(tmp_path)
    call = {"role": "assistant", "tool_calls": [{"id": "a", "name": "get", "arguments": '{"n": 1}'}]}
    result = {"role": "tool", "tool_call_id": "a", "content": [{"text": "Cold"}]}
    ids = encoder.encode_chat(chat(call, result, tools=[{"name": "get"}]))
    assert encoder.tool_format == GRANITE
    assert (
        '<|tool_call|>[{"name": "get", "arguments": {"n": 1}}]<|end_of_text|>\n'
        "<|start_of_role|>tool<|end_of_role|>Cold"
    ) in encoder.tokenizer.decode(ids, skip_special_tokens=False)
    # The template's instruction and the call have it. The user's quotation stays text.
    assert ids.count(encoder.tokenizer.token_to_id(GRANITE.opener)) == 2
