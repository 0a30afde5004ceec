import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from foredraft import InvalidRequestError
from foredraft.model_files import locate
from foredraft.requests import build_request
from foredraft_router.prompts import PromptEncoder
from support.processes import SMALL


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
    with pytest.raises(InvalidRequestError, match="unsafe"):
        encode(folder, ("user", "hi"))
    assert not marker.exists()
