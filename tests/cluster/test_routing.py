"""Which pod gets a request, while pools grow and shrink."""

import time

import pytest

from foredraft import OverloadedError, UnavailableError
from foredraft_common.model_files import tokenizer_hash
from foredraft_verifier.spec_decode.remote_proposer import RemoteProposer
from support.processes import wait_until
from support.rig import Rig, draft_model, random_tokens

SETTINGS = {"temperature": 0, "ignore_eos": True}


def drafted_rig(target, seconds=0.02):
    return Rig(target, model=RemoteProposer(tokenizer_hash(target)), blocks=512).slowed(seconds)


def running(client, role):
    return {one.address: one.running for one in client.status().members if one.role == role and one.ready}


def start(client, prompts, max_tokens):
    streams = [client.stream(prompt, max_tokens=max_tokens, **SETTINGS) for prompt in prompts]
    for stream in streams:
        next(stream)
    return streams


def test_a_prefix_draws_requests_from_any_router_until_its_verifier_is_busy(servers, target):
    rigs = [Rig(target).slowed() for _ in range(3)]
    verifiers = [servers.verifier(rig) for rig in rigs]
    first, second = (servers.router(target, verifiers) for _ in range(2))
    document = random_tokens(300)
    first.generate(document, max_tokens=1)
    for question in range(5, 11):
        # An answer that begins and ends within one poll counts as load until the next.
        second.status()
        second.generate([*document, question], max_tokens=1)
    assert sorted(servers.metrics(one)("generated_tokens_total") for one in verifiers) == [0, 0, 7]

    # So that the first answer lasts until the last has begun.
    for rig in rigs:
        rig.slowed(0.1)
    streams = start(second, [[*document, question] for question in range(5, 14)], 120)
    assert min(running(second, "verifier").values()) >= 2
    for rig in rigs:
        rig.slowed(0)
    assert all(stream.result().usage.cached_tokens == 288 for stream in streams)
    pulled = sorted(servers.metrics(one)("prefix_tokens_total", tier="peer") for one in verifiers)
    assert pulled == [0, 288, 288]


def test_a_verifier_that_restarts_at_its_address_is_not_credited_with_its_old_blocks(servers, target):
    warm, partly_warm = (servers.verifier(Rig(target)) for _ in range(2))
    document = random_tokens(300)
    servers.router(target, [partly_warm]).generate(document[:100], max_tokens=1)
    servers.router(target, [warm]).generate(document, max_tokens=1)
    client = servers.router(target, [warm, partly_warm])
    assert client.generate(document, max_tokens=1).usage.cached_tokens == 288
    servers.stop(warm)
    assert servers.verifier(Rig(target), port=int(warm.rpartition(":")[2])) == warm
    wait_until(lambda: len(running(client, "verifier")) == 2)
    assert client.generate(document, max_tokens=1).usage.cached_tokens == 96
    assert servers.metrics(warm)("generated_tokens_total") == 0


def test_overload_is_refused_only_when_every_verifier_is_full(servers, target):
    rigs = [Rig(target).slowed(0.1) for _ in range(2)]
    client = servers.router(target, [servers.verifier(rig, max_requests=2) for rig in rigs])
    streams = start(client, [random_tokens(100)] * 4, 80)
    with pytest.raises(OverloadedError) as refusal:
        client.generate("abc")
    for rig in rigs:
        rig.slowed(0)
    assert refusal.value.retry_after > 0
    assert servers.metrics(servers.address)("requests_total", outcome="overloaded") == 1
    assert len({stream.result().text for stream in streams}) == 1


def test_a_long_request_goes_to_the_verifier_that_has_room_for_it(servers, target):
    client = servers.router(target, [servers.verifier(Rig(target, blocks=size)) for size in (4, 32)])
    for seed in range(6):
        assert len(client.generate(random_tokens(20, seed), max_tokens=100, **SETTINGS).token_ids) == 100


def test_one_drafter_serves_a_pool_of_verifiers_that_grows_and_shrinks(servers, target, redis, plain):
    settings = redis.settings("blue")
    drafter = servers.drafter(draft_model(target, blocks=512), settings)
    rigs = [drafted_rig(target, 0.1) for _ in range(3)]
    verifiers = [servers.verifier(rigs[0], settings)]
    client = servers.router(target, redis=settings)
    wait_until(lambda: running(client, "verifier") and running(client, "drafter"))
    prompts = [random_tokens(20, seed) for seed in range(6)]
    streams = start(client, prompts[:2], 400)

    verifiers += [servers.verifier(rig, settings) for rig in rigs[1:]]
    wait_until(lambda: len(running(client, "verifier")) == 3)
    streams += start(client, prompts[2:], 400)
    assert list(running(client, "verifier").values()) == [2, 2, 2]
    wait_until(lambda: servers.metrics(drafter)("verifiers_served") == 3)

    for draining in [servers.drain(address) for address in verifiers[:2]]:
        draining.result(60)
    servers.stop(*verifiers[:2])
    rigs[2].slowed(0)
    answers = [stream.result() for stream in streams]
    assert servers.metrics(verifiers[2])("handovers_total", direction="in") == 4
    assert [answer.token_ids for answer in answers] == [plain(prompt, 400) for prompt in prompts]
    assert all(answer.speculation.accepted > 250 for answer in answers)
    wait_until(lambda: len(client.status().members) == 3)


@pytest.mark.full
def test_running_requests_spread_over_a_pool_of_drafters_that_grows_and_shrinks(servers, endless, redis):
    # Slow steps, so that no answer ends before the last move.
    settings, rig = redis.settings("blue"), drafted_rig(endless, 0.3)
    servers.verifier(rig, settings)
    client = servers.router(endless, redis=settings, request_seconds=240)
    wait_until(lambda: client.status().ready)
    prompts = [random_tokens(40, seed) for seed in range(6)]
    proposers = {}

    def add_drafter():
        proposer = draft_model(endless, blocks=512)
        proposer.prefill_cost.record(1, 1e9)
        proposer.prefill_cost.record = lambda tokens, seconds: None
        proposers[address := servers.drafter(proposer, settings)] = proposer
        return address

    def with_prompt_read(address):
        return sum(one.computed >= 40 for one in list(proposers[address]._sessions.values()))

    def settle(counts):
        """A session counts as running before it has its prefix, and can pass that on only afterwards."""
        wait_until(lambda: running(client, "drafter") == counts)
        wait_until(lambda: all(with_prompt_read(address) == count for address, count in counts.items()))

    def pulled(address):
        return servers.metrics(address)("prefix_tokens_total", tier="peer")

    streams = start(client, prompts, 600)
    settle({(first := add_drafter()): 6})
    settle({first: 3, (second := add_drafter()): 3})
    settle({first: 2, second: 2, (third := add_drafter()): 2})
    assert (before := pulled(third)) >= 2 * 32

    servers.drain(first).result(60)
    settle({second: 3, third: 3})
    servers.drain(second).result(60)
    settle({third: 6})
    assert pulled(third) >= before + 4 * 32
    servers.stop(first, second)
    rig.slowed(0)
    for stream, prompt in zip(streams, prompts, strict=True):
        last_chunks = list(stream)[-20:]
        assert sum(chunk.accepted for chunk in last_chunks) > 50
        assert stream.result().token_ids == Rig(endless, k=0).generate(prompt, 600).tokens


def test_only_leases_of_this_deployment_and_secret_count(servers, target, redis):
    ours = redis.settings("blue")
    servers.verifier(Rig(target), redis.settings("green"))
    servers.verifier(Rig(target), redis.settings("blue", secret="not this cluster's secret"))
    client = servers.router(target, redis=ours)
    (green,) = wait_until(lambda: redis.client.keys("foredraft:lease:*green*:*"))
    # A genuine lease, but for another key.
    redis.client.set(green.replace(b"green", b"blue"), redis.client.get(green))
    redis.client.sadd("foredraft:lease:1:{blue}", green.rpartition(b":")[2])
    wait_until(lambda: servers.metrics(servers.address)("redis_faults_total", kind="bad_lease") >= 4)
    with pytest.raises(UnavailableError, match="none has announced itself"):
        client.generate("abc")
    genuine = servers.verifier(Rig(target), ours)
    wait_until(lambda: client.status().ready)
    assert [one.address for one in client.status().members[1:]] == [genuine]
    assert 0 < redis.client.ttl(green) <= 10


def test_members_outlast_redis_and_new_ones_appear_when_it_is_back(servers, target, redis):
    settings = redis.settings("blue")
    first = servers.verifier(Rig(target), settings)
    client = servers.router(target, redis=settings)
    wait_until(lambda: client.status().ready)
    redis.kill()
    second = servers.verifier(Rig(target), settings)
    wait_until(lambda: not servers.metrics(servers.address)("redis_up"))
    servers.stop(first)
    wait_until(lambda: not client.status().ready)
    time.sleep(1)
    servers.verifier(Rig(target), settings, port=int(first.rpartition(":")[2]))
    wait_until(lambda: client.status().ready)
    assert list(running(client, "verifier")) == [first]
    assert client.generate("abc", max_tokens=5, **SETTINGS).usage.completion_tokens == 5
    redis.start()
    wait_until(lambda: list(running(client, "verifier")) == [first, second])
