"""How tokens get from a verifier's step to a client."""

import itertools
import json
import socket
from urllib.parse import urlsplit

import httpx
import pytest

from foredraft import InvalidRequestError
from foredraft.status import unpack_error
from foredraft_common.lifecycle import until
from foredraft_common.rpc import VERSIONS
from foredraft_common.sampling_params import SamplingParams
from foredraft_common.sampling_params_wire import pack_params
from foredraft_engine.proposer import Draft
from foredraft_router.execution.generation import Generation
from foredraft_verifier.serving.router_stream import RouterStream
from support.decode import decode_stream
from support.metrics import scrape
from support.processes import wait_until
from support.rig import Double, Rig, perfect_drafter

GOOD = {"versions": VERSIONS, "max_tokens": 20, "params": pack_params(SamplingParams(temperature=0))}


def test_a_step_is_one_message_and_a_bad_request_harms_no_other(servers, target, plain):
    address = servers.verifier(Rig(target, k=0).slowed(0.005))
    requests = [GOOD | {"prompt_token_ids": [token]} for token in (5, 6, 9999, 7)]
    tokens, messages_with_tokens, errors = [[] for _ in requests], 0, {}
    with decode_stream(address, *requests) as messages:
        while sum(map(len, tokens)) < 60:
            responses = next(messages).responses
            messages_with_tokens += any(one.token_ids for one in responses)
            for one in responses:
                tokens[one.call_id] += one.token_ids
                errors |= {one.call_id: unpack_error(one.error).field} if one.error else {}
    assert tokens == [plain([5], 20), plain([6], 20), [], plain([7], 20)] and errors == {2: "token_ids"}
    # One more for each sequence that missed the first step.
    assert messages_with_tokens <= 22


def test_steps_wait_for_a_router_that_is_behind_and_then_go_together(servers, target):
    rig = Rig(target, k=0).slowed(0.005)
    with decode_stream(servers.verifier(rig), *[GOOD | {"prompt_token_ids": [5]}] * 8) as messages:
        while not next(messages).wants_ack:
            pass
        wait_until(lambda: rig.metrics.generated_tokens._value.get() == 160 and not len(rig.scheduler))
        second = next(messages)
    assert len(second.responses) > 80


def test_the_sequences_of_a_router_end_with_its_stream(servers, endless):
    rig = Rig(endless, k=0).slowed()
    with decode_stream(servers.verifier(rig), GOOD | {"prompt_token_ids": [5], "max_tokens": 4000}):
        wait_until(lambda: rig.scheduler.running)
    wait_until(lambda: not len(rig.scheduler) and not rig.scheduler.pool.used, 10)


@pytest.fixture
def late_reader(monkeypatch):
    """The router starts to send only when the answer is whole."""
    outputs = Generation.outputs

    async def late(self):
        await until(lambda: self.is_finished, 0.01)
        async for output in outputs(self):
            yield output

    monkeypatch.setattr(Generation, "outputs", late)


def test_a_late_reader_gets_merged_chunks_that_still_mark_the_drafts(servers, target, plain, late_reader):
    expected = plain([5], 40)
    perfect = perfect_drafter([5, *expected])
    once = Double(lambda request: perfect.draft(request) if request.seq_data.output_length == 10 else Draft())
    client = servers.router(target, [servers.verifier(Rig(target, model=once))])
    settings = {"max_tokens": 40, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    with client.stream([5], **settings) as stream:
        chunks, whole = list(stream), stream.result()
    assert [(one.token_offset, len(one.logprobs), one.accepted) for one in chunks] == [
        (0, 10, 0),
        (10, 30, 4),
    ]
    assert whole.token_ids == expected and whole.speculation.steps == 36
    body = settings | {"prompt": [5], "stream": True}
    first, done = httpx.post(f"{servers.url}/v1/completions", json=body, trust_env=False).text.split("\n\n")[
        :-1
    ]
    assert (
        json.loads(first.removeprefix("data: "))["choices"][0]["text"] == whole.text
        and done == "data: [DONE]"
    )
    wait_until(lambda: scrape(f"{servers.url}/metrics")("inter_token_seconds_count") == 2 * 39)


def test_an_endless_header_is_cut_off_and_many_ordinary_ones_are_not(servers, target):
    servers.router(target, [])
    with httpx.Client(trust_env=False, headers={"x-padding": "a" * 30_000}) as client:
        assert {client.get(f"{servers.url}/v1/models").status_code for _ in range(5)} == {200}
    address = urlsplit(servers.url)
    trailers = b"POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\n"
    for start in (b"GET /health HTTP/1.1\r\n", trailers):
        with (
            socket.create_connection((address.hostname, address.port), 30) as connection,
            pytest.raises(ConnectionError),
        ):
            connection.sendall(start + b"x-padding: " + b"a" * 50_000_000)


def test_a_request_too_large_for_the_stream_is_refused_alone(servers, endless, monkeypatch):
    monkeypatch.setattr("foredraft_router.routing.decode_stream._MAX_REQUEST_BYTES", 1000)
    client = servers.router(endless, [servers.verifier(Rig(endless, k=0).slowed(0.001))])
    with client.stream([5], ignore_eos=True) as bystander:
        with pytest.raises(InvalidRequestError, match="exceed 1000 bytes"):
            client.generate([5] * 2000)
        assert next(bystander).token_ids
    assert servers.metrics(servers.address)("moves_total") == 0


def test_a_stream_whose_writer_fails_ends_and_its_sequences_go_on(servers, target, plain, monkeypatch):
    next_message, count = RouterStream._next_message, itertools.count()
    monkeypatch.setattr(
        RouterStream, "_next_message", lambda self: next_message(self) if next(count) != 3 else 1 / 0
    )
    client = servers.router(target, [servers.verifier(Rig(target, k=0).slowed())])
    assert client.generate([5], max_tokens=20, temperature=0, ignore_eos=True).token_ids == plain([5], 20)
    assert servers.metrics(servers.address)("moves_total", cause="failover") == 1
