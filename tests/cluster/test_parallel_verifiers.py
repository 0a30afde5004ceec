"""Tensor-parallel verifiers as members of a cluster."""

import os
import signal

import psutil
import pytest

from foredraft import Client
from support.health import is_serving
from support.metrics import scrape
from support.processes import Role, is_alive, wait_until
from support.rig import Rig, random_tokens
from support.tiny_models import save_model

SETTINGS = {"temperature": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Wide enough for a fetch to be quicker than recomputing."""
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "max_position_embeddings": 8000}
    return save_model(tmp_path_factory.mktemp("wide"), initializer_range=0.05, **sizes)


def ranks_of(verifier):
    family = psutil.Process(verifier.popen.pid).children(recursive=True)
    return [one for one in family if "RankActor" in " ".join(one.cmdline())]


def test_ranks_share_prefixes_whole_and_a_dead_rank_moves_its_streams(servers, model, redis):
    flags = ("--tp=2", "--port=0", "--threads=2", "--redis", redis.url)
    with Role("verifier", model, *flags) as first, Role("verifier", model, *flags) as second:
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
