"""Defaults, names, scoring and control tokens, over gRPC."""

import json
import shutil

import grpc
import httpx
import pytest

from foredraft_proto.v1 import generation_pb2, generation_pb2_grpc
from support.processes import wait_until
from support.rig import Rig, random_tokens

PROMPT = random_tokens(90)


@pytest.fixture
def connect(servers):
    channels = []

    def connect(folder, verifiers, **options):
        servers.router(folder, verifiers, **options)
        channels.append(grpc.insecure_channel(servers.address))
        return generation_pb2_grpc.GenerationServiceStub(channels[-1])

    yield connect
    for channel in channels:
        channel.close()


def ask(stub, ids=PROMPT, **fields):
    return stub.Generate(generation_pb2.GenerateRequest(token_ids={"ids": ids}, **fields), timeout=60)


def test_the_generation_config_sets_the_defaults_unless_it_is_turned_off(
    connect, servers, target, tmp_path, caplog
):
    caplog.set_level("INFO")
    folder = shutil.copytree(target, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    verifiers = [servers.verifier(Rig(folder))]

    def distinct(stub, **sampling):
        answers = (
            ask(stub, sampling={"seed": seed, **sampling}, stopping={"max_tokens": 12}) for seed in range(5)
        )
        return len({tuple(one.choices[0].token_ids) for one in answers})

    stub, neutral = connect(folder, verifiers), connect(folder, verifiers, generation_config=False)
    assert [distinct(stub), distinct(stub, top_k=0), distinct(neutral)] == [1, 5, 5]
    shown = [
        one.GetModelInfo(generation_pb2.GetModelInfoRequest()).default_sampling for one in (stub, neutral)
    ]
    assert [(one.top_k, one.temperature) for one in shown] == [(1, 1), (0, 1)]
    assert caplog.text.count("generation_config.json: top_k 1") == 1


def test_every_served_name_is_served_and_listed(connect, servers, target):
    stub = connect(target, [servers.verifier(Rig(target))], names=["new", "old"])
    assert [ask(stub, model=name, stopping={"max_tokens": 1}).model for name in ("", "old")] == ["new", "old"]
    listed = httpx.get(f"{servers.url}/v1/models", trust_env=False).json()["data"]
    assert [one["id"] for one in listed] == ["new", "old"]


def test_scores_come_once_before_any_chunk_and_survive_a_failover(connect, servers, target):
    rigs = [Rig(target, step_tokens=4).slowed(0.02) for _ in range(2)]
    addresses = [servers.verifier(rig) for rig in rigs]
    stub = connect(target, addresses)
    request = generation_pb2.GenerateRequest(
        token_ids={"ids": PROMPT}, prompt_logprobs=2, n=2, stopping={"max_tokens": 3}
    )
    stream = stub.GenerateStream(request, timeout=60)

    def scoring():
        return [
            at for at, rig in enumerate(rigs) if any(one.scored > 20 for one in rig.scheduler.running.copy())
        ]

    wait_until(scoring)
    servers.stop(addresses[scoring()[0]])
    for rig in rigs:
        rig.slowed(0)
    events = list(stream)
    kinds = [event.WhichOneof("event") for event in events]
    assert kinds[:2] == ["start", "prompt_logprobs"] and set(kinds[2:-1]) == {"chunk"}
    assert servers.metrics(servers.address)("moves_total", cause="failover")
    warm = ask(stub, prompt_logprobs=2, stopping={"max_tokens": 0})
    assert list(warm.prompt_logprobs) == list(events[1].prompt_logprobs.logprobs)
    assert [one.chosen.token_id for one in warm.prompt_logprobs] == PROMPT[1:]
    assert (warm.choices[0].finish_reason, warm.usage.completion_tokens) == (
        generation_pb2.FINISH_REASON_LENGTH,
        0,
    )


def test_scoring_takes_one_token_or_a_whole_context_and_a_prompt_can_be_truncated(connect, servers, target):
    stub = connect(target, [servers.verifier(Rig(target, blocks=4))])
    room = stub.GetModelInfo(generation_pb2.GetModelInfoRequest()).context_length
    for length in (1, room):
        assert (
            len(ask(stub, PROMPT[:length], prompt_logprobs=0, stopping={"max_tokens": 0}).prompt_logprobs)
            == length - 1
        )
    for asked, kept in ((10, 10), (-1, room - 4)):
        answer = ask(stub, prompt_logprobs=0, truncate_prompt_tokens=asked, stopping={"max_tokens": 4})
        assert [one.chosen.token_id for one in answer.prompt_logprobs] == PROMPT[1 - kept :]


def test_a_list_of_more_prompts_than_run_at_once_gives_each_its_own_answer(connect, servers, target):
    connect(target, [servers.verifier(Rig(target, k=0)) for _ in range(2)])
    prompts = [[3 + at, 9] for at in range(150)]
    body = {"prompt": prompts, "max_tokens": 2, "temperature": 0, "ignore_eos": True, "logprobs": 0}

    def post(**changes):
        return httpx.post(
            f"{servers.url}/v1/completions", json=body | changes, trust_env=False, timeout=60
        ).json()

    answer = post()
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (300, 300)
    for at in (0, 77, 149):
        assert answer["choices"][at] == post(prompt=prompts[at])["choices"][0] | {"index": at}
