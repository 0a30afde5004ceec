"""Tensor-parallel verifiers as members of a cluster."""

import os
import signal
from contextlib import contextmanager

import psutil
import pytest

from foredraft import Client
from foredraft_common import rpc
from foredraft_common.sampling_params import SamplingParams
from foredraft_common.sampling_params_wire import pack_params
from support.decode import decode
from support.health import is_serving
from support.hybrid_models import save_hybrid_model
from support.metrics import scrape
from support.processes import Role, is_alive, wait_until
from support.rig import Rig, random_tokens
from support.tiny_models import save_model
from support.window_models import save_window_model

SETTINGS = {"temperature": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Wide enough for a fetch to be quicker than recomputing."""
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "max_position_embeddings": 8000}
    return save_model(tmp_path_factory.mktemp("wide"), initializer_range=0.05, **sizes)


def ranks_of(verifier):
    family = psutil.Process(verifier.popen.pid).children(recursive=True)
    return [one for one in family if "RankActor" in " ".join(one.cmdline())]


@contextmanager
def two_verifiers(model, *flags):
    flags = ("--tp=2", "--port=0", "--threads=2", *flags)
    # Addresses that their private Rays do not have, as in pods.
    with (
        Role("verifier", model, "--host=127.0.0.2", *flags) as first,
        Role("verifier", model, "--host=127.0.0.3", *flags) as second,
    ):
        yield first, second


def connected(one, other):
    ours, theirs = ({(link.laddr, link.raddr) for link in end.net_connections()} for end in (one, other))
    return any((remote, local) in theirs for local, remote in ours)


def assert_hands_over_from_rank_to_rank(first, second):
    params = pack_params(SamplingParams(seed=5))
    # Its last block is not full.
    asked = {
        "versions": rpc.VERSIONS,
        "prompt_token_ids": random_tokens(203, 7),
        "max_tokens": 9,
        "params": params,
    }

    def run(verifier, **fields):
        responses = decode(verifier.address, asked | fields | {"logprobs": 0})
        return [one.chosen for response in responses for one in response.logprobs], responses[-1].handover

    begun, handover = run(first, prefill_only=True)
    output = [one.token_id for one in begun]
    rest, _ = run(second, output_token_ids=output, handover=handover, kv_source=first.address)
    assert begun + rest == run(first, cache_scope=b"cold")[0]
    taker = scrape(f"{second.url}/metrics")
    assert taker("prefix_tokens_total", tier="peer") >= 203
    assert taker("recomputed_tokens_total") == 0
    for verifier, rank in ((one, rank) for one in (first, second) for rank in ranks_of(one)):
        listening = {one.laddr.ip for one in rank.net_connections() if one.status == psutil.CONN_LISTEN}
        assert verifier.address.partition(":")[0] in listening
    pairs = [[connected(one, other) for other in ranks_of(second)] for one in ranks_of(first)]
    assert pairs in ([[True, False], [False, True]], [[False, True], [True, False]])


def test_ranks_hand_over_share_prefixes_whole_and_a_dead_rank_moves_its_streams(servers, model, redis):
    with two_verifiers(model, "--redis", redis.url) as (first, second):
        clients = [servers.router(model, [verifier.address]) for verifier in (first, second)]
        document, other = random_tokens(200), random_tokens(200, seed=1)
        cold = clients[0].generate(document, max_tokens=5, seed=1, **SETTINGS)
        wait_until(lambda: len(redis.blocks()) == 12)
        whole = set(redis.blocks())
        warm = clients[1].generate(document, max_tokens=5, seed=1, **SETTINGS)
        assert (warm.usage.cached_tokens, warm.token_ids) == (192, cold.token_ids)

        # A value holds every rank's share, so an eviction cannot make the ranks disagree.
        cold = clients[0].generate(other, max_tokens=5, seed=1, **SETTINGS)
        wait_until(lambda: len(redis.blocks()) == 24)
        redis.client.delete(min(set(redis.blocks()) - whole))
        warm = clients[1].generate(other, max_tokens=5, seed=1, **SETTINGS)
        assert warm.usage.cached_tokens < 192 and warm.token_ids == cold.token_ids

        # Another size has another layout.
        alone = servers.router(model, [servers.verifier(Rig(model).slowed(0), redis.settings())])
        assert alone.generate(document, max_tokens=1).usage.cached_tokens == 0

        redis.pause()
        assert_hands_over_from_rank_to_rank(first, second)
        servers.router(model, [first.address, second.address])
        with Client(servers.address, resume_timeout=0) as client:
            stream, tokens = client.stream(document, seed=2, **SETTINGS), []
            tokens += next(stream).token_ids
            busy = next(one.pid for one in client.status().members[1:] if one.running)
            victim, survivor = (first, second) if busy == first.popen.pid else (second, first)
            ranks, before = ranks_of(victim), scrape(f"{survivor.url}/metrics")("generated_tokens_total")
            # No more than this can have come from the victim, give or take the steps under way.
            at_death = scrape(f"{victim.url}/metrics")("generated_tokens_total") + 100
            os.kill(ranks[1].pid, signal.SIGKILL)
            assert victim.popen.wait(60) == 1
            wait_until(lambda: not any(is_alive(rank.pid) for rank in ranks))
            wait_until(lambda: scrape(f"{survivor.url}/metrics")("generated_tokens_total") > before + 20)
            while len(tokens) < at_death:
                tokens += next(stream).token_ids
            stream.close()
            assert tokens == client.generate(document, max_tokens=len(tokens), seed=2, **SETTINGS).token_ids


@pytest.mark.full
@pytest.mark.parametrize("kept", ["windows", "state"])
def test_ranks_hand_over_windows_and_recurrent_state(tmp_path, kept):
    folder = save_window_model(tmp_path, "gemma 3") if kept == "windows" else save_hybrid_model(tmp_path)
    with two_verifiers(folder, "--kv-cache-tokens=1024") as (first, second):
        assert_hands_over_from_rank_to_rank(first, second)


@pytest.mark.full
def test_a_draining_verifiers_ranks_hand_a_stream_to_anothers(servers, model):
    with two_verifiers(model) as (first, second):
        client = servers.router(model, [first.address, second.address])
        stream, tokens = client.stream(random_tokens(200), seed=2, **SETTINGS), []
        tokens += next(stream).token_ids
        busy = next(one.pid for one in client.status().members[1:] if one.running)
        leaving, staying = (first, second) if busy == first.popen.pid else (second, first)
        leaving.popen.terminate()
        wait_until(lambda: scrape(f"{staying.url}/metrics")("generated_tokens_total") > 20)
        taker = scrape(f"{staying.url}/metrics")
        assert (
            taker("handovers_total"),
            taker("recomputed_tokens_total"),
            taker("prefill_tokens_total"),
        ) == (1, 0, 0)
        while len(tokens) < taker("prefix_tokens_total", tier="peer") - 180:
            tokens += next(stream).token_ids
        stream.close()
        assert (
            tokens
            == client.generate(random_tokens(200), max_tokens=len(tokens), seed=2, **SETTINGS).token_ids
        )
        assert leaving.popen.wait(60) == 0


@pytest.mark.full
def test_a_rank_that_dies_while_idle_fails_the_probes_and_ends_the_verifier(target):
    with Role("verifier", target, "--tp=2", "--port=0") as verifier:
        assert is_serving(verifier.address)
        ranks = ranks_of(verifier)
        ranks[1].kill()
        wait_until(lambda: not is_serving(verifier.address, "liveness"))
        assert not is_serving(verifier.address)
        assert verifier.popen.wait(30) == 1
        assert "died" in verifier.records[-1]["message"]
        wait_until(lambda: not any(is_alive(rank.pid) for rank in ranks))
