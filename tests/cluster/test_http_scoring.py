"""Scoring prompts over HTTP, as evaluation harnesses do, and with the Python client."""

import json

import httpx
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from foredraft.progress import Progress
from foredraft.requests import build_request
from foredraft.routers import Routers
from foredraft_proto.v1 import generation_pb2
from foredraft_router.entrypoints.http.logprobs import TextCursor
from foredraft_router.outputs.token_text import TokenText
from support.logits import their_logits

TEXTS = [
    "The sky is blue",
    "Grüße <|start|>aus Köln",
    "x",
    "A text that is longer than one block of the cache",
]
CHAT = [{"role": "user", "content": "Hello there"}]


@pytest.fixture
def post(cluster):
    def send(route="completions", **body):
        response = http.post(f"/v1/{route}", json=body)
        assert response.status_code == 200, response.text
        if not body.get("stream"):
            return response.json()
        return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]

    with httpx.Client(base_url=cluster.url, timeout=60, trust_env=False) as http:
        yield send


def test_lm_evaluation_harnesss_request_gets_transformers_logprobs(post, client, endless):
    prompts = [client.tokenize(text) for text in TEXTS]
    asked = {"model": "tiny", "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    answer = post(prompt=prompts, **asked)
    assert answer["choices"] == post(prompt=TEXTS, **asked)["choices"]
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (
        sum(map(len, prompts)),
        4,
    )
    for index, (prompt, choice) in enumerate(zip(prompts, answer["choices"], strict=True)):
        exact, ours = their_logits(endless, prompt, torch.float32).log_softmax(-1), choice["logprobs"]
        assert choice["index"] == index and choice["text"].startswith(TEXTS[index])
        assert ours["token_logprobs"][0] is ours["top_logprobs"][0] is None
        expected = [*exact[range(len(prompt) - 1), prompt[1:]].tolist(), float(exact[-1].max())]
        assert ours["token_logprobs"][1:] == pytest.approx(expected, abs=0.05)
        best = [max(top.values()) for top in ours["top_logprobs"][1:]]
        assert best == pytest.approx(exact.max(-1).values.tolist(), abs=0.05)


def test_an_echo_without_generation_places_each_token_in_the_text(post):
    (choice,) = post(prompt="aü<|start|>b", echo=True, max_tokens=0, logprobs=0)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("aü<|start|>b", "length")
    assert choice["logprobs"]["tokens"] == ["a", r"bytes:\xc3", r"bytes:\xbc", "<|start|>", "b"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 2, 11]
    assert choice["logprobs"]["top_logprobs"] == [None, {}, {}, {}, {}]
    for changes, text in [
        ({}, ""),
        ({"echo": True}, "abc"),
        ({"echo": True, "truncate_prompt_tokens": 2}, "bc"),
    ]:
        (choice,) = post(prompt="abc", max_tokens=0, **changes)["choices"]
        assert choice == {"index": 0, "text": text, "logprobs": None, "finish_reason": "length"}
    warmed = post("messages", messages=CHAT, max_tokens=0)
    assert (warmed["stop_reason"], warmed["usage"]["output_tokens"]) == ("max_tokens", 0)


def test_offsets_leave_out_what_the_tokenizer_added():
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "▁a": 1, "▁cat": 2}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    cursor = TextCursor(TokenText(tokenizer))
    assert cursor.read_prompt([0, 1, 2], "a cat") == ("a cat", [0, 0, 1])
    assert cursor.read_answer([2, 0, 1], controls=False) == [5, 9, 9]


def test_a_list_of_prompts_gives_each_ones_own_answers_whole_and_streamed(post):
    asked = {"n": 2, "seed": 5, "max_tokens": 6, "echo": True, "logprobs": 2, "prompt_logprobs": 1}
    whole = post(prompt=TEXTS[:2], **asked)["choices"]
    alone = [choice for text in TEXTS[:2] for choice in post(prompt=text, **asked)["choices"]]
    assert whole == [choice | {"index": index} for index, choice in enumerate(alone)]
    chunks = [event["choices"][0] for event in post(prompt=TEXTS[:2], stream=True, **asked)]
    for choice in whole:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        assert own[0]["prompt_logprobs"] == choice["prompt_logprobs"]
        for name, values in choice["logprobs"].items():
            assert [value for chunk in own for value in chunk["logprobs"][name]] == values


def test_vllms_prompt_logprobs_equal_the_python_clients(post, client):
    scored = client.generate(CHAT, max_tokens=0, prompt_logprobs=2)
    assert (scored.text, scored.token_ids, scored.finish_reason) == ("", [], "length")
    assert [at.chosen.token_id for at in scored.prompt_logprobs] == client.tokenize(CHAT)[1:]
    first, *rest = post("chat/completions", messages=CHAT, max_tokens=1, prompt_logprobs=2)["prompt_logprobs"]
    assert first is None
    for at, entries in zip(scored.prompt_logprobs, rest, strict=True):
        ranked = [(at.chosen, None), (at.top[0], 1), (at.top[1], 2)]
        assert entries == {
            str(one.token_id): {"logprob": one.logprob, "rank": rank, "decoded_token": one.text}
            for one, rank in ranked
        }
    streamed = post("chat/completions", messages=CHAT, max_tokens=3, prompt_logprobs=2, stream=True)
    assert [one["prompt_logprobs"] for one in streamed if "prompt_logprobs" in one] == [[None, *rest]]


def test_a_resumed_stream_keeps_its_scores_and_ends_each_choice_once():
    event = generation_pb2.GenerateStreamResponse
    start, scores = event(start={}), event(prompt_logprobs={"logprobs": [{"chosen": {"logprob": -1}}]})
    ends = [event(chunk={"index": index, "finish_reason": "FINISH_REASON_LENGTH"}) for index in range(2)]
    request = build_request("ab", {"max_tokens": 0, "prompt_logprobs": 0, "n": 2})
    progress = Progress(request, Routers("127.0.0.1:1"), (), 60, 60)
    chunks = map(progress.take, [start, scores, ends[0], start, scores, *ends, event(end={})])
    assert [chunk.index for chunk in chunks if chunk] == [0, 1]
    assert [at.chosen.logprob for at in progress.completion.prompt_logprobs] == [-1]


def test_model_info_has_the_names_and_the_default_sampling(client):
    info = client.model_info()
    assert (info.names, info.default_sampling["temperature"]) == (["tiny"], 1)
