"""Processes die in the middle of an answer."""

import asyncio
import os
import signal

import pytest

from foredraft import AsyncClient, Client, UnavailableError
from support.processes import Cluster, wait_until
from support.rig import Rig

PARAMS = {"temperature": 1, "seed": 11, "frequency_penalty": 0.01}


@pytest.fixture(scope="module")
def mortal(endless):
    with Cluster(
        endless, "--draft", endless, "--draft-tokens=4", "--threads=1", "--failover-timeout=0"
    ) as cluster:
        yield cluster


@pytest.fixture
def client(mortal):
    wait_until(mortal.is_idle)
    with Client(mortal.address, timeout=200) as connected:
        yield connected


def read_until(stream, tokens, condition):
    """Reads until a chunk meets the condition."""
    for chunk in stream:
        assert chunk.token_offset == len(tokens)
        tokens += chunk.token_ids
        if condition(chunk):
            return
    pytest.fail("the answer ended first")


def read_until_undrafted(stream, tokens):
    recent = []
    read_until(stream, tokens, lambda chunk: recent.append(chunk.accepted) or recent[-50:] == [0] * 50)


def assert_plain(endless, tokens):
    assert tokens == Rig(endless, k=0, blocks=6300).generate([5, 6], len(tokens), **PARAMS).tokens


def test_killing_the_drafter_changes_only_the_speed_and_drafting_resumes(mortal, client, endless):
    tokens, drafter, verifier = [], mortal.member("drafter"), mortal.member("verifier")
    with client.stream([5, 6], ignore_eos=True, **PARAMS) as stream:
        read_until(stream, tokens, lambda chunk: chunk.accepted == 4)
        os.kill(drafter.pid, signal.SIGKILL)
        read_until_undrafted(stream, tokens)
        # Paused, or the answer would grow very long while the drafter restarts.
        os.kill(verifier.pid, signal.SIGSTOP)
        try:
            mortal.expect("the drafter at .* is back")
        finally:
            os.kill(verifier.pid, signal.SIGCONT)
        read_until(stream, tokens, lambda chunk: chunk.accepted == 4 and mortal.member("drafter").running)
        resumed_at = len(tokens)
        steps = []
        read_until(stream, tokens, lambda chunk: steps.append(chunk) or len(steps) == 50)
    assert len(tokens) - resumed_at > 150
    assert mortal.member("drafter").pid != drafter.pid
    assert_plain(endless, tokens)


def test_a_frozen_drafter_is_skipped_but_not_for_good(mortal, client, endless):
    tokens, drafter = [], mortal.member("drafter")
    with client.stream([5, 6], ignore_eos=True, **PARAMS) as stream:
        read_until(stream, tokens, lambda chunk: chunk.accepted == 4)
        os.kill(drafter.pid, signal.SIGSTOP)
        try:
            read_until_undrafted(stream, tokens)
        finally:
            os.kill(drafter.pid, signal.SIGCONT)
        read_until(stream, tokens, lambda chunk: chunk.accepted == 4)
    assert_plain(endless, tokens)


@pytest.mark.parametrize("role", [pytest.param("router", marks=pytest.mark.full), "verifier"])
def test_the_client_resumes_when_a_process_comes_back(mortal, client, endless, role):
    victim = mortal.member(role).pid
    stream = client.stream([5, 6], ignore_eos=True, max_tokens=2000, **PARAMS)
    next(stream)
    os.kill(victim, signal.SIGKILL)
    answer = stream.result()
    assert mortal.member(role).pid != victim
    assert len(answer.token_ids) == 2000
    assert_plain(endless, answer.token_ids)


def test_the_asyncio_client_resumes_an_unseeded_answer(mortal, client):
    async def interrupted(victim):
        async with AsyncClient(mortal.address) as ours:
            stream = ours.stream("abc", ignore_eos=True, max_tokens=1200, n=2)
            await anext(stream)
            os.kill(victim, signal.SIGINT)
            return await stream.result()

    answer = asyncio.run(interrupted(victim := mortal.member("router").pid))
    assert mortal.member("router").pid != victim
    assert (
        answer.choices
        == client.generate("abc", ignore_eos=True, max_tokens=1200, n=2, seed=answer.seed).choices
    )


def test_without_resuming_a_lost_verifier_is_an_error_that_says_so(mortal, client):
    with Client(mortal.address, resume_timeout=0) as strict:
        stream = strict.stream("abc", ignore_eos=True)
        next(stream)
        os.kill(mortal.member("verifier").pid, signal.SIGKILL)
        with pytest.raises(UnavailableError, match="lost the verifier"):
            stream.result()
