import json
import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from foredraft import InvalidRequestError
from foredraft.errors import SetupError
from foredraft.requests import build_request
from foredraft_common.model_files import locate
from foredraft_router.inputs.prompts import PromptEncoder
from support.processes import SMALL
from support.tiny_models import CHAT_TEMPLATE, EOS


def encode(folder, *turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    return PromptEncoder(folder).encode_chat(build_request(messages, {}).chat), messages


@pytest.fixture(params=["sentencepiece", "target", SMALL])
def folder(request):
    return locate(SMALL, weights=False) if request.param == SMALL else request.getfixturevalue(request.param)


def test_chats_match_the_reference_tokenizer(folder):
    ids, messages = encode(folder, ("user", "hi"), ("assistant", " Good {{ 1 + 1 }}\n"), ("user", "naïve 🙂"))
    reference = AutoTokenizer.from_pretrained(folder)
    assert ids == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_a_chat_and_a_raw_prompt_each_get_one_bos(sentencepiece):
    for ids in (encode(sentencepiece, ("user", "hi"))[0], PromptEncoder(sentencepiece).encode_text("hi")):
        assert (ids[0], ids.count(1)) == (1, 1)


def test_control_tokens_quoted_in_a_message_stay_text(folder):
    reference = AutoTokenizer.from_pretrained(folder)
    controls = {token_id for token_id, token in reference.added_tokens_decoder.items() if token.special}
    quote = "Good " + "".join(reference.convert_ids_to_tokens(sorted(controls))) + " to you"
    (quoting, messages), (harmless, _) = encode(folder, ("user", quote)), encode(folder, ("user", "Good"))
    assert [one for one in quoting if one in controls] == [one for one in harmless if one in controls]
    rendered = reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert reference.decode(quoting) == rendered


def test_a_template_that_refuses_or_is_missing_is_the_callers_error(sentencepiece, tmp_path):
    with pytest.raises(InvalidRequestError, match="system must come first"):
        encode(sentencepiece, ("user", "hi"), ("system", "late"))
    bare = shutil.copytree(sentencepiece, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    with pytest.raises(InvalidRequestError, match="no chat template"):
        encode(bare, ("user", "hi"))


def test_the_router_and_the_command_line_start_without_torch():
    code = "import sys, foredraft_cli.main, foredraft_router.server; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "False\n"


def test_a_template_cannot_leave_its_sandbox(target, tmp_path):
    folder, marker = shutil.copytree(target, tmp_path / "model"), tmp_path / "escaped"
    (folder / "chat_template.jinja").write_text(f"{{{{ cycler.__init__.__globals__.os.mkdir('{marker}') }}}}")
    with pytest.raises(SetupError, match="unsafe"):
        encode(folder, ("user", "hi"))
    assert not marker.exists()


def test_raw_text_can_go_without_special_tokens(sentencepiece):
    expected = AutoTokenizer.from_pretrained(sentencepiece).encode("hi", add_special_tokens=False)
    assert PromptEncoder(sentencepiece).encode_text("hi", add_special_tokens=False) == expected


@pytest.mark.parametrize("file", ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"])
@pytest.mark.parametrize(
    "content",
    [CHAT_TEMPLATE[:40].encode(), b"", b"{{ eos_token }}", "é".encode()[:1], b"{{ messages | nothing }}"],
)
def test_a_broken_template_is_named_at_start_up(target, tmp_path, file, content):
    path = shutil.copytree(target, tmp_path / "model") / file
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    with pytest.raises(SetupError, match=file):
        PromptEncoder(tmp_path / "model")


def test_a_broken_template_in_the_settings_is_named_too(target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE[:40]}))
    with pytest.raises(SetupError, match=r"tokenizer_config\.json is broken"):
        PromptEncoder(folder)


TURNS = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Good"}]


@pytest.fixture(scope="module")
def variable(target, tmp_path_factory):
    folder = shutil.copytree(target, tmp_path_factory.mktemp("variable") / "model")
    head = (
        "{{ persona }}{{ '-' * width | default(0) }}{{ enable_thinking }}"
        "{% for one in documents or [] %}{{ one | tojson }}{{ eos_token }}{% endfor %}"
    )
    (folder / "chat_template.jinja").write_text(head + CHAT_TEMPLATE)
    return PromptEncoder(folder), AutoTokenizer.from_pretrained(folder)


def chat_with(variables, messages=TURNS, **fields):
    chat = build_request(messages, {}).chat
    text = variables if isinstance(variables, str) else json.dumps(variables)
    chat.MergeFrom(type(chat)(chat_template_kwargs=text, **fields))
    return chat


@pytest.mark.parametrize(
    ("variables", "fields"),
    [
        ({"persona": "a cat", "width": 3, "documents": [{"text": "é"}], "unknown": 10**12}, {}),
        ({"enable_thinking": False}, {"thinking": True}),
        ({}, {"add_generation_prompt": False}),
        ({"add_generation_prompt": False}, {}),
        ({"add_generation_prompt": False, "continue_final_message": True}, {}),
    ],
)
def test_variables_reach_the_template_as_in_transformers(variable, variables, fields):
    (encoder, reference), chat = variable, chat_with(variables, **fields)
    theirs = reference.apply_chat_template(TURNS, **{"add_generation_prompt": True} | fields | variables)
    assert encoder.encode_chat(chat) == theirs["input_ids"]
    assert chat.continue_last == ("continue_final_message" in variables)


def test_enable_thinking_works_like_thinking(variable):
    chats = chat_with({"enable_thinking": False}), chat_with({}, thinking=False), chat_with({})
    by_variable, by_field, unset = map(variable[0].encode_chat, chats)
    assert by_variable == by_field != unset


def test_control_tokens_quoted_in_a_variable_stay_text(variable):
    (encoder, reference), quote = variable, "<|end|>"
    variables = {"persona": quote, "eos_token": quote, "documents": [{quote: [quote]}]}
    ids = encoder.encode_chat(chat_with(variables))
    assert (ids.count(EOS), reference.decode(ids).count(quote)) == (len(TURNS), len(TURNS) + 4)


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        *(
            (chat_with({name: []}), f"may not set {name}")
            for name in ("messages", "tools", "chat_template", "conversations", "tokenize", "self")
        ),
        (chat_with("[]"), "must be a JSON object"),
        (chat_with("{"), "is not JSON"),
        (chat_with({"add_generation_prompt": "no"}), "true or false for add_generation_prompt"),
        (chat_with({}, add_generation_prompt=True, continue_last=True), "add_generation_prompt starts"),
        (chat_with({"width": 10**12}), "width an integer of at most"),
        (chat_with({"eos_token": "x" * 100_000}, TURNS * 100), "characters beside 200 messages"),
    ],
)
def test_variables_that_cannot_be_served_are_refused_by_name(variable, chat, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        variable[0].encode_chat(chat)
