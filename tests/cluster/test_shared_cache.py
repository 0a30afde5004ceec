"""A prefix computed on one pod is used on another, through Redis or from the peer."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from foredraft_common.model_files import tokenizer_hash
from foredraft_common.secret import ClusterSecret
from foredraft_kv.keys import cache_scope, chain_keys, root_key
from foredraft_kv.redis_tier import EXPIRY_SECONDS, FORMAT_VERSION
from foredraft_verifier.spec_decode.remote_proposer import RemoteProposer
from support.processes import wait_until
from support.redis_server import SECRET
from support.rig import PatientController, Rig, draft_model, random_tokens
from support.tiny_models import save_model

DOCUMENT = random_tokens(200)
SETTINGS = {"max_tokens": 10, "temperature": 0, "ignore_eos": True}


class Pod:
    """A verifier with a router of its own, so that it shares nothing but Redis."""

    def __init__(self, servers, folder, redis, **rig):
        self.rig = Rig(folder, **rig).slowed(0)
        self.address = servers.verifier(self.rig, redis)
        self.client = servers.router(folder, [self.address])
        self.metrics = lambda *name, **labels: servers.metrics(self.address)(*name, **labels)

    def ask(self, prompt=DOCUMENT, **settings):
        answer = self.client.generate(prompt, **SETTINGS | settings)
        wait_until(lambda: not self.rig.scheduler.pool.used and not self.metrics("redis_backlog_blocks"))
        return answer


def block_names(rig, tokens):
    keys = chain_keys(root_key(rig.runner.fingerprint, cache_scope("", "")), tokens)
    return [f"foredraft:kv:{FORMAT_VERSION}:{ClusterSecret(SECRET.encode()).disguise(key)}" for key in keys]


def test_a_fresh_verifier_gets_the_very_bits_from_redis(servers, target, redis):
    first, second = (Pod(servers, target, redis.settings()) for _ in range(2))
    cold, warm = first.ask(), second.ask()
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 192)
    assert second.rig.runner.logits == first.rig.runner.logits
    assert second.metrics("prefix_tokens_total", tier="redis") == 192
    assert second.metrics("prefill_tokens_total") == 8
    # The answer's blocks are there too, for the next turn.
    assert len(redis.blocks()) == 13
    assert all(0 < redis.client.ttl(name) <= EXPIRY_SECONDS for name in redis.blocks())
    assert not any(SECRET.encode() in name + redis.client.get(name) for name in redis.blocks())


def test_no_tier_crosses_a_salt_a_fingerprint_or_a_secret(servers, target, redis, tmp_path):
    first = Pod(servers, target, redis.settings())
    first.ask(cache_salt="A")
    other_weights = Pod(servers, save_model(tmp_path, seed=1), redis.settings())
    other_secret = Pod(servers, target, redis.settings(secret="another cluster's secret"))
    second = Pod(servers, target, redis.settings())
    asked = [(second, "B"), (other_weights, "A"), (other_secret, "A"), (second, "A")]
    assert [pod.ask(cache_salt=salt).usage.cached_tokens for pod, salt in asked] == [0, 0, 0, 192]


@pytest.mark.parametrize("tier", ["local", "redis", "peer"])
def test_a_wholly_cached_prompt_leaves_its_last_token_to_compute(servers, target, redis, plain, tier):
    first, second = (Pod(servers, target, redis.settings() if tier == "redis" else None) for _ in range(2))
    prompts = [random_tokens(length, seed=length) for length in (15, 16, 17, 32)]
    for prompt in prompts:
        first.ask(prompt)
    asked = first if tier == "local" else second
    if tier == "peer":
        second.client = servers.router(target, [first.address, second.address])
        # Busy, so that the prefix has to move.
        busy = first.client.stream([5], n=8, **SETTINGS | {"max_tokens": 500})
        first.rig.slowed(0.05)
        next(busy)
        second.client.status()
    answers = [asked.ask(prompt) for prompt in prompts]
    assert [answer.usage.cached_tokens for answer in answers] == [0, 0, 16, 16]
    assert [answer.token_ids for answer in answers] == [plain(prompt, 10) for prompt in prompts]
    assert asked.metrics("prefix_tokens_total", tier=tier) == 32


@pytest.mark.parametrize("harm", ["evicted", "flipped", "cut", "another key's", "another version", "a list"])
def test_a_bad_value_ends_the_hit_and_is_replaced(servers, target, redis, harm):
    first, second, third = (Pod(servers, target, redis.settings()) for _ in range(3))
    cold, names = first.ask(), block_names(first.rig, DOCUMENT)
    value, secret = redis.client.getdel(names[5]), ClusterSecret(SECRET.encode())
    forged = {
        "flipped": value[:-1] + bytes([value[-1] ^ 1]),
        "cut": value[:20],
        "another key's": redis.client.get(names[4]),
        "another version": secret.seal(names[5], 99, secret.unseal(names[5], FORMAT_VERSION, value)),
    }
    if harm in forged:
        redis.client.set(names[5], forged[harm])
    elif harm == "a list":
        redis.client.rpush(names[5], value)
    warm = second.ask()
    assert (warm.usage.cached_tokens, warm.token_ids) == (80, cold.token_ids)
    assert second.metrics("redis_faults_total", kind="bad_value") == (harm in forged)
    # Redis hides a value of another type, which then stays until it expires.
    assert third.ask().usage.cached_tokens == (80 if harm == "a list" else 192)


@pytest.mark.parametrize("fault", ["paused", "killed", "full"])
def test_a_redis_in_trouble_is_a_miss_until_it_recovers(servers, target, redis, plain, fault):
    first, second = (Pod(servers, target, redis.settings()) for _ in range(2))
    harm, heal = {
        "paused": (redis.pause, redis.resume),
        "killed": (redis.kill, redis.start),
        "full": (
            lambda: redis.client.config_set("maxmemory", 1),
            lambda: redis.client.config_set("maxmemory", 0),
        ),
    }[fault]
    harm()
    started = time.monotonic()
    answers = [pod.ask(DOCUMENT) for pod in (first, second)]
    # The pods would wait two minutes for a prefix, since recomputing is made to look so slow.
    assert time.monotonic() - started < 20
    assert [(one.usage.cached_tokens, one.token_ids) for one in answers] == [(0, plain(DOCUMENT, 10))] * 2
    assert first.metrics("redis_faults_total") > 0
    assert first.metrics("redis_up") == (fault == "full")
    heal()
    wait_until(lambda: first.metrics("redis_up") and second.metrics("redis_up"))
    prompt = random_tokens(100, seed=1)
    assert [pod.ask(prompt).usage.cached_tokens for pod in (first, second)] == [0, 96]


def test_a_prefix_in_use_is_written_again_after_redis_lost_it(servers, target, redis):
    first, second = (Pod(servers, target, redis.settings()) for _ in range(2))
    first.ask()
    redis.client.flushall()
    assert [pod.ask().usage.cached_tokens for pod in (first, second)] == [192, 192]


def hold_during_fetches(rig, proposer):
    """A drafter proposes nothing until its prefix is there, so a slow fetch would cost many drafts."""
    fetched, forward = threading.Event(), rig.runner.forward
    await_prefix, resume = proposer.await_prefix, proposer.resume
    fetched.set()
    proposer.await_prefix = lambda request: (fetched.clear(), await_prefix(request))
    proposer.resume = lambda request_id: (resume(request_id), fetched.set())
    rig.runner.forward = lambda segments: (fetched.wait(30), forward(segments))[-1]


def test_a_fresh_drafter_gets_its_prefix_from_redis_and_is_accepted_as_often(servers, target, redis):
    answers = []
    for _ in range(2):
        proposer = draft_model(target)
        proposer.prefill_cost.record(1, 1e9)
        drafter = servers.drafter(proposer, redis.settings())
        rig = Rig(
            target, model=RemoteProposer(tokenizer_hash(target)), controller=PatientController(4)
        ).slowed(0.05)
        hold_during_fetches(rig, proposer)
        client = servers.router(target, [servers.verifier(rig, redis.settings())], [drafter])
        answers.append(client.generate(DOCUMENT, **SETTINGS | {"max_tokens": 100}))
        wait_until(lambda: len(redis.blocks()) >= 36)
    assert servers.metrics(drafter)("prefix_tokens_total", tier="redis") == 192
    cold, warm = answers
    assert (warm.usage.cached_tokens, warm.token_ids) == (192, cold.token_ids)
    assert warm.speculation.accepted / warm.speculation.drafted > 0.85
    assert warm.speculation.accepted >= cold.speculation.accepted - 4


def test_a_value_of_format_1_opens_in_another_process():
    stored = (Path(__file__).parent / "sealed_format_1.hex").read_text()
    code = f"""
from foredraft_common.secret import ClusterSecret
secret = ClusterSecret(b"0123456789abcdef")
print(bytes(secret.unseal(secret.disguise(b"key"), 1, bytes.fromhex({stored!r}))).decode())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "payload\n"
