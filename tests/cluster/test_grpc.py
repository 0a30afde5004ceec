import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from foredraft import AsyncClient, Client, InvalidRequestError
from foredraft.requests import build_request
from foredraft_proto.v1 import generation_pb2, generation_pb2_grpc
from support.rig import Rig

CHAT = [{"role": "user", "content": "Hello there"}]
SETTINGS = {"max_tokens": 60, "ignore_eos": True}


@pytest.fixture
def stub(cluster):
    with grpc.insecure_channel(cluster.address) as channel:
        yield generation_pb2_grpc.GenerationServiceStub(channel)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 0.8, "seed": 2**64 - 1, "top_k": 40, "top_p": 0.9, "min_p": 0.02},
        {"temperature": 1, "seed": 0, "repetition_penalty": 1.3, "logit_bias": {50: 4}},
        {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.5},
    ],
)
def test_every_setting_reaches_verifier_and_drafter(client, endless, params):
    expected = Rig(endless, k=0).generate(client.tokenize(CHAT), 60, **params).tokens
    answers = [
        client.generate(CHAT, speculation=mode, **SETTINGS, **params) for mode in ("auto", "lookup", "off")
    ]
    assert [answer.token_ids for answer in answers] == [expected] * 3
    assert answers[0].speculation.accepted > 35
    assert answers[2].speculation.drafted == 0


def test_text_chat_and_ids_are_one_prompt_unary_or_streamed(client, stub):
    text = "<|start|>user\nHello there<|end|>\n<|start|>assistant\n"
    streamed = client.generate(CHAT, seed=1, logprobs=2, **SETTINGS)
    for prompt in (text, CHAT, client.tokenize(text)):
        whole = stub.Generate(build_request(prompt, {"seed": 1, "logprobs": 2, **SETTINGS}), timeout=60)
        (choice,) = whole.choices
        assert (choice.text, list(choice.token_ids)) == (streamed.text, streamed.token_ids)
        assert [(at.chosen.token_id, len(at.top)) for at in choice.logprobs] == [
            (t, 2) for t in choice.token_ids
        ]
        assert (whole.model, whole.seed, whole.usage.completion_tokens) == ("tiny", 1, 60)
        assert [whole.fingerprint] == client.model_info().fingerprints


def test_a_seed_holds_among_other_traffic_and_unseeded_requests_differ(client):
    alone = client.generate(CHAT, seed=7, **SETTINGS)
    with ThreadPoolExecutor(8) as pool:
        seeds = [None, None, 7, None, None, 7, None, None]
        busy = list(pool.map(lambda seed: client.generate(CHAT, seed=seed, **SETTINGS), seeds))
    assert busy[2].token_ids == busy[5].token_ids == alone.token_ids

    unseeded = [client.generate(CHAT, **SETTINGS) for _ in range(20)]
    assert len({tuple(answer.token_ids) for answer in unseeded}) == 20
    assert client.generate(CHAT, seed=unseeded[0].seed, **SETTINGS).token_ids == unseeded[0].token_ids


def test_choices_have_seeds_of_their_own(client):
    three, again, one = (client.generate(CHAT, seed=3, n=n, **SETTINGS) for n in (3, 3, 1))
    assert three.choices == again.choices
    assert three.choices[0] == one.choices[0]
    assert len({choice.text for choice in three.choices}) == 3
    assert three.usage.completion_tokens == 180


def test_a_salt_narrows_the_cache(client):
    cached = [client.generate("y" * 40, max_tokens=1, cache_salt=salt).usage.cached_tokens for salt in "aba"]
    assert cached == [0, 0, 32]


def test_a_stream_resumes_exactly_after_any_event(stub):
    settings = {"seed": 5, "n": 2, "max_tokens": 25, "frequency_penalty": 1, "stop": ["ab", "zz!"]}
    request = build_request(CHAT, settings)
    start, *events, end = stub.GenerateStream(request, timeout=60)

    def joined(chunks, index):
        own = [event.chunk for event in chunks if event.chunk.index == index]
        return "".join(chunk.text for chunk in own), [token for chunk in own for token in chunk.token_ids]

    for cut in range(len(events) + 1):
        held = [{"index": index, "token_ids": joined(events[:cut], index)[1]} for index in (0, 1)]
        request.resume.CopyFrom(generation_pb2.Resume(fingerprint=start.start.fingerprint, choices=held))
        _, *rest, last = stub.GenerateStream(request, timeout=60)
        assert [joined(events[:cut] + rest, index) for index in (0, 1)] == [
            joined(events, 0),
            joined(events, 1),
        ]
        assert last.end.usage.completion_tokens == end.end.usage.completion_tokens

    request.resume.fingerprint = "another"
    with pytest.raises(grpc.RpcError) as refusal:
        stub.Generate(request, timeout=60)
    assert refusal.value.code() == grpc.StatusCode.ABORTED


def test_the_asyncio_client_does_what_the_blocking_one_does(cluster, client):
    async def call():
        async with AsyncClient(cluster.address) as ours:
            assert await ours.tokenize(CHAT) == client.tokenize(CHAT)
            assert await ours.model_info() == client.model_info()
            assert (await ours.status()).ready
            with pytest.raises(InvalidRequestError, match="top_p"):
                await ours.generate(CHAT, top_p=2)
            async with ours.stream(CHAT, seed=1, **SETTINGS) as stream:
                streamed = "".join([chunk.text async for chunk in stream])
            return streamed, (await ours.generate(CHAT, seed=1, **SETTINGS)).text

    assert asyncio.run(call()) == (client.generate(CHAT, seed=1, **SETTINGS).text,) * 2


def test_every_role_serves_standard_health(cluster):
    for member in cluster.members():
        with grpc.insecure_channel(member.address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
        assert health.status == health.SERVING


def test_grpcurl_calls_the_service_by_reflection(cluster, client, program):
    body = json.dumps({"text": "abc", "sampling": {"seed": 4}, "stopping": {"max_tokens": 9}})
    method = "foredraft.v1.GenerationService/Generate"
    output = subprocess.check_output(
        [program("grpcurl"), "-plaintext", "-d", body, cluster.address, method], timeout=60
    )
    assert (
        json.loads(output)["choices"][0]["token_ids"]
        == client.generate("abc", seed=4, max_tokens=9).token_ids
    )


def test_a_request_with_many_choices_shuts_nobody_out(cluster, client):
    with client.stream("abc", n=64, ignore_eos=True) as crowd, Client(cluster.address, timeout=20) as other:
        next(crowd)
        assert other.generate("abc", max_tokens=1).usage.completion_tokens == 1
    assert len(client.generate("abc", n=64, max_tokens=3).choices) == 64
