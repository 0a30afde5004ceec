import gc
import json
import math

import grpc
import pytest

from foredraft import (
    Client,
    DeadlineExceededError,
    ForedraftError,
    InvalidRequestError,
    ModelNotFoundError,
    OverloadedError,
    UnavailableError,
)
from foredraft.requests import build_request
from foredraft_common.rpc import VERSIONS
from foredraft_common.sampling_params import SamplingParams
from foredraft_common.sampling_params_wire import pack_params
from foredraft_proto.internal import member_pb2
from foredraft_proto.v1.generation_pb2 import GenerateRequest
from foredraft_proto.v1.generation_pb2_grpc import GenerationServiceStub
from support.decode import decode
from support.processes import refusing_port, wait_until
from support.rig import Rig

FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
BAD_SETTINGS = [
    *((name, value) for name in FLOATS for value in (math.nan, math.inf, -3, 101)),
    *(("logit_bias", {token: 1}) for token in (-1, 259)),
    *(("stop_token_ids", [5, token]) for token in (-1, 259)),
    *(("logit_bias", {5: bias}) for bias in (math.nan, 101)),
    *((name, -1) for name in ("top_k", "seed", "max_tokens", "min_tokens", "n", "logprobs")),
    *((name, 0) for name in ("top_p", "max_tokens", "n", "repetition_penalty")),
    *((name, 100_000) for name in ("max_tokens", "min_tokens", "n", "logprobs")),
    *(("stop", value) for value in ("", "x" * 257, ["x"] * 33)),
    ("top_k", 2**31),
    ("temperature", "hot"),
    ("speculation", "always"),
    ("cache_salt", "x" * 1025),
]
BAD_PROMPTS = [
    ("", "empty"),
    ([], "empty"),
    ([{"role": "user", "content": ""}], "empty"),
    ([5] * 100_000, "too long: it has .*100000 tokens"),
    ("x" * 4_000_001, "too long"),
    ([5, -1], "token id -1"),
    ([259], "token id 259"),
    ([{"role": "wizard", "content": "hi"}], "wizard"),
    ([{"role": "user"}], "role and a content"),
    ("\ud800", "prompt cannot be sent"),
]


def test_bad_requests_name_their_cause_and_disturb_no_other(cluster, client):
    bystander = client.stream("abc", seed=1, ignore_eos=True)
    tokens = next(bystander).token_ids
    for name, value in BAD_SETTINGS:
        with pytest.raises(InvalidRequestError, match=name) as refusal:
            client.generate("abc", **{name: value})
        assert (refusal.value.code, refusal.value.field) == (grpc.StatusCode.INVALID_ARGUMENT, name)
    for prompt, cause in BAD_PROMPTS:
        with pytest.raises(InvalidRequestError, match=cause):
            client.generate(prompt)
    with pytest.raises(ModelNotFoundError, match="'other': this cluster serves 'tiny'") as refusal:
        client.generate("abc", model="other")
    assert (refusal.value.code, refusal.value.reason) == (grpc.StatusCode.NOT_FOUND, "MODEL_NOT_FOUND")

    assert cluster.member("verifier").running == 1
    with bystander:
        while len(tokens) < 1000:
            tokens = tokens + next(bystander).token_ids
    assert tokens == client.generate("abc", seed=1, ignore_eos=True, max_tokens=len(tokens)).token_ids


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"prompt_token_ids": [259]}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"output_token_ids": [-1]}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"max_tokens": 100_000}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"fingerprint": "another"}, grpc.StatusCode.ABORTED),
        ({"versions": member_pb2.Versions(oldest=90, newest=99)}, grpc.StatusCode.FAILED_PRECONDITION),
    ],
)
def test_the_verifier_does_not_trust_its_router(cluster, changes, code):
    good = {
        "versions": VERSIONS,
        "prompt_token_ids": [5],
        "max_tokens": 2,
        "params": pack_params(SamplingParams()),
    }
    address = cluster.member("verifier").address
    with pytest.raises(ForedraftError) as refusal:
        decode(address, good | changes)
    assert refusal.value.code == code
    assert len(decode(address, good)) == 3


def test_what_can_never_fit_the_pool_is_refused(servers, target):
    client = servers.router(target, [servers.verifier(Rig(target, blocks=8))])
    with pytest.raises(InvalidRequestError, match="a context of 128"):
        client.generate([5] * 10, max_tokens=9 * 16 - 10)
    assert client.generate([5] * 10, ignore_eos=True).usage.completion_tokens == 118


def test_overload_is_refused_at_once_with_a_retry_hint(servers, target):
    rig = Rig(target).slowed(0.05)
    address = servers.verifier(rig, max_requests=2)
    client = servers.router(target, [address])
    with pytest.raises(OverloadedError) as refusal:
        client.generate("abc", n=3, ignore_eos=True)
    assert refusal.value.retry_after == 1
    # A choice holds its place before it reaches the scheduler.
    wait_until(lambda: not servers.metrics(address)("kv_blocks_wanted") and not len(rig.scheduler), 10)
    assert len(client.generate("abc", n=2, max_tokens=2).choices) == 2


def test_the_router_bounds_a_request_that_has_no_deadline_of_its_own(servers, endless):
    rig = Rig(endless, blocks=6000)
    client = servers.router(endless, [servers.verifier(rig)], request_seconds=0.3)
    with pytest.raises(DeadlineExceededError):
        client.generate("abc", ignore_eos=True)
    wait_until(lambda: not len(rig.scheduler), 10)


def test_an_absent_router_or_verifier_is_named(servers, target):
    with refusing_port() as port:
        nobody = f"127.0.0.1:{port}"
        with pytest.raises(UnavailableError, match=f"cannot reach a Foredraft router at {nobody}"):
            Client(nobody).generate("abc")
        client = servers.router(target, [nobody])
        with pytest.raises(UnavailableError, match=f"no verifier is ready .{nobody}"):
            client.generate("abc")
        assert not client.status().ready


def test_a_refused_request_is_freed_without_the_garbage_collector(servers, target):
    def held():
        return [one for one in gc.get_objects() if type(one) is GenerateRequest and one.cache_salt == "held"]

    servers.router(target, [servers.verifier(Rig(target))])
    with grpc.insecure_channel(servers.address) as channel:
        gc.disable()
        try:
            for prompt in ("word " * 900_000, [5] * 100_000):
                request = build_request(prompt, {"cache_salt": "held"}).SerializeToString()
                with pytest.raises(grpc.RpcError, match="too long"):
                    channel.unary_unary("/foredraft.v1.GenerationService/Generate")(request, timeout=60)
            wait_until(lambda: not held(), 5)
        finally:
            gc.enable()


def test_a_generated_clients_retry_policy_applies(servers, target):
    servers.router(target, [])
    backoff = {"initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1}
    policy = {"maxAttempts": 3, "retryableStatusCodes": ["UNAVAILABLE"], **backoff}
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
    channel = grpc.insecure_channel(servers.address, [("grpc.service_config", config)])
    with channel, pytest.raises(grpc.RpcError, match="no verifier"):
        GenerationServiceStub(channel).Generate(build_request("abc", {}), timeout=60)
    assert servers.metrics(servers.address)("requests_total", outcome="no_verifier") == 3
