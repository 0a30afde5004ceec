import random

import pytest

from foredraft.requests import build_request
from foredraft_common.model_files import locate, read_tokenizer
from foredraft_proto.internal.member_pb2 import DescribeResponse
from foredraft_proto.v1.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from foredraft_router.inputs.validation import validate_request
from foredraft_router.outputs.sequence_output import SequenceOutput
from foredraft_router.outputs.token_text import TokenText
from support.processes import SMALL

EOS = 2
MODEL = DescribeResponse(vocab_size=50_000, context_length=1000, eos_token_ids=[EOS])


def stream(tokenizer, prompt, tokens, **options):
    """Returns the text of each token up to the answer's end, and why it ended."""
    validated = validate_request(build_request(prompt, {"max_tokens": len(tokens)} | options), prompt, MODEL)
    answer, pieces = SequenceOutput(validated, TokenText(tokenizer)), []
    while not answer.finish_reason:
        pieces.append(answer.add(tokens[len(pieces)]).text)
    return pieces, answer.finish_reason


def ids(tokenizer, *texts):
    return [token for text in texts for token in tokenizer.encode(text, add_special_tokens=False).ids]


@pytest.fixture(scope="module")
def real():
    return read_tokenizer(locate(SMALL, weights=False))


@pytest.fixture(params=["target", "sentencepiece"])
def bytewise(request):
    return read_tokenizer(request.getfixturevalue(request.param))


@pytest.mark.parametrize("cut", range(4))
def test_a_character_may_straddle_the_end_of_the_prompt(bytewise, cut):
    tokens = ids(bytewise, "hi🙂!")
    pieces, _ = stream(bytewise, tokens[: cut - 5], tokens[cut - 5 :])
    assert pieces == [""] * (3 - cut) + ["🙂", "!"]


@pytest.mark.parametrize("kept", range(1, 4))
def test_a_character_cut_off_by_max_tokens_is_replaced(bytewise, kept):
    pieces, reason = stream(bytewise, [9], ids(bytewise, "a🙂")[-5:], max_tokens=1 + kept)
    assert (pieces, reason) == (["a"] + [""] * (kept - 1) + ["\ufffd"], FINISH_REASON_LENGTH)


def test_an_invalid_byte_is_replaced_at_once(bytewise):
    lone = bytewise.token_to_id("<0xFF>") or bytewise.token_to_id("ÿ")
    assert stream(bytewise, [9], [lone, ids(bytewise, "a")[-1]])[0] == ["\ufffd", "a"]


def test_any_tokens_stream_as_the_tokenizer_decodes_them(real):
    generator = random.Random(0)
    for _ in range(200):
        # Low ids are control tokens and single bytes; the last ones are padding.
        tokens = [generator.randrange(3, generator.choice([300, 50_000])) for _ in range(30)]
        assert "".join(stream(real, ids(real, "x"), tokens)[0]) == real.decode(tokens)


def test_spaces_survive_between_prompt_and_answer(sentencepiece):
    tokenizer = read_tokenizer(sentencepiece)
    tokens = tokenizer.encode("Good morning to you").ids
    assert stream(tokenizer, tokens[:2], tokens[2:])[0] == [" morning", " to", " you"]


def test_no_piece_of_a_stop_string_leaks_and_nothing_held_is_lost(real):
    start = ids(real, "x", "EN")
    stopped = stream(real, [9], start + ids(real, "D", "!", "more"), stop="END!")
    assert stopped == (["x", "", "", ""], FINISH_REASON_STOP)
    assert stream(real, [9], [*start, EOS, 99], stop="END!") == (["x", "", "EN"], FINISH_REASON_STOP)
    assert stream(real, [9], start + ids(real, "E"), stop="END!") == (["x", "", "ENE"], FINISH_REASON_LENGTH)


def test_the_stop_string_that_ends_first_wins_even_inside_a_token(real):
    assert stream(real, [9], ids(real, " morning"), stop=["morning", "rn"]) == ([" mo"], FINISH_REASON_STOP)


def test_stop_strings_wait_for_min_tokens(real):
    pieces, _ = stream(real, [9], ids(real, *"a;b;c"), stop=";", min_tokens=2)
    assert pieces == ["a", ";", "b", ""]


def test_ignore_eos_leaves_stop_tokens_in_force(real):
    a, b = ids(real, "a", "b")
    pieces, reason = stream(real, [9], [a, EOS, a, b, a], ignore_eos=True, stop_token_ids=[b])
    assert (pieces, reason) == (["a", "", "a", ""], FINISH_REASON_STOP)


def test_a_stop_string_may_spell_a_control_token(real):
    tokens = ids(real, "a", "\n", "<|im_start|>", "user", "b")
    assert stream(real, [9], tokens, stop="<|im_start|>") == (["a", "\n", ""], FINISH_REASON_STOP)
    assert stream(real, [9], tokens, stop="\n<|im_start|>user") == (["a", "", "", ""], FINISH_REASON_STOP)
    for missed in ("<|im_start|>system", "start"):
        assert "".join(stream(real, [9], tokens, stop=missed)[0]) == "a\nuserb"
    assert "".join(stream(real, [9], ids(real, "a", "<|im_", "start|>", "b"), stop="<|im_start|>")[0]) == "a"


def test_control_tokens_and_the_stop_string_can_be_kept(real):
    tokens = ids(real, "a", "<|im_start|>", "b", ";", "<|im_end|>")
    assert "".join(stream(real, [9], tokens, skip_special_tokens=False)[0]) == "a<|im_start|>b;"
    for stop, text in (("b", "ab"), ("<|im_start|>", "a<|im_start|>")):
        assert "".join(stream(real, [9], tokens, stop=stop, include_stop_string=True)[0]) == text
