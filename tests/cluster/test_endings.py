"""Endings as a client sees them, on a model whose text is known."""

import json

import pytest

from support.rig import Rig, draft_model
from support.tiny_models import save_reciter


@pytest.fixture
def serve(servers, tmp_path):
    def start(text, k=8, eos=None, **config):
        folder = save_reciter(tmp_path, text, **config)
        if eos:
            (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
        return servers.router(folder, [servers.verifier(Rig(folder, k=k, model=draft_model(folder)))])

    return start


def test_a_stop_string_early_in_a_long_block_ends_text_ids_logprobs_and_usage_together(serve):
    answer = serve(">xa;bcdefghijk").generate(".>", stop=";", logprobs=1, temperature=0)
    assert (answer.text, answer.finish_reason) == ("xa", "stop")
    assert [position.chosen.text for position in answer.choices[0].logprobs] == ["x", "a", ";"]
    assert len(answer.token_ids) == answer.usage.completion_tokens == 3
    assert (answer.speculation.steps, answer.speculation.drafted, answer.speculation.accepted) == (2, 8, 2)


@pytest.mark.parametrize(
    ("max_tokens", "stop", "text", "reason"),
    [(4, "b", "a", "stop"), (4, "e", "abcd", "length"), (1, "b", "a", "length"), (9, "de", "abc", "stop")],
)
def test_the_earliest_ending_wins(serve, max_tokens, stop, text, reason):
    client = serve(">abcdef<|end|>gh", k=6)
    fast, plain = (
        client.generate(".>", max_tokens=max_tokens, stop=stop, temperature=0, speculation=mode)
        for mode in ("auto", "off")
    )
    assert (fast.text, fast.finish_reason) == (text, reason)
    assert fast.choices == plain.choices
    assert (fast.speculation.accepted > 0) == (max_tokens > 1)


@pytest.mark.parametrize("k", [1, 2, 3, 8])
def test_chunks_never_split_a_character_or_leak_a_stop_string(serve, k):
    stream = serve(">a🙂xEND!z", k=k).stream(">", stop="END!", temperature=0)
    chunks = list(stream)
    assert "".join(chunk.text for chunk in chunks) == stream.result().text == "a🙂x"
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert chunks[-1].token_offset + len(chunks[-1].token_ids) == 10


def test_the_second_of_two_end_tokens_ends_the_turn_unless_ignored(serve):
    client = serve(">ab<|start|>cd<|end|>ef", eos=[2, 1])
    assert client.generate(">", temperature=0).text == "ab"
    ignoring = client.generate(">", temperature=0, ignore_eos=True, stop_token_ids=client.tokenize("f"))
    assert (ignoring.text, ignoring.finish_reason) == ("abcde", "stop")


def test_without_max_tokens_the_answer_fills_the_context(serve):
    answer = serve(">abcdefgh", k=5, max_position_embeddings=64).generate("." * 61 + ">", temperature=0)
    assert (answer.text, answer.finish_reason) == ("ab", "length")
