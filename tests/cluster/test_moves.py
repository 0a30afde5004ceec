"""Answers go on at another verifier: after a death, in a drain, and after a prefill."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from foredraft import Client, FingerprintMismatchError, ForedraftError, UnavailableError
from foredraft_router.execution.sequence_run import MAX_FAILOVERS
from support.health import is_serving
from support.processes import wait_until
from support.rig import Rig, random_tokens
from support.tiny_models import save_model, save_reciter

PARAMS = {"temperature": 1, "seed": 3, "frequency_penalty": 0.5, "repetition_penalty": 1.2}


def busy(client):
    return next(one.address for one in client.status().members[1:] if one.running)


def pace(rigs, seconds):
    """Slow until the harm is done, so that the answer cannot end before it."""
    for rig in rigs:
        rig.slowed(seconds)


def test_a_death_changes_no_choice_of_a_sampled_and_penalised_answer(servers, target):
    rigs = [Rig(target, step_tokens=40).slowed(0) for _ in range(2)]
    client = servers.router(target, [servers.verifier(rig) for rig in rigs])
    settings = {"max_tokens": 80, "ignore_eos": True, "n": 2, "logprobs": 2, **PARAMS}
    undisturbed = client.generate("abc", **settings)
    pace(rigs, 0.1)
    stream = client.stream("abc", **settings)
    for _ in range(20):
        next(stream)
    servers.stop(busy(client))
    pace(rigs, 0)
    assert stream.result().choices == undisturbed.choices
    assert servers.metrics(servers.address)("moves_total", cause="failover") == 2


def test_a_half_matched_stop_string_survives_a_death(servers, tmp_path):
    folder = save_reciter(tmp_path, ">xEND!yz")
    rigs = [Rig(folder, k=0).slowed(1) for _ in range(2)]
    client = servers.router(folder, [servers.verifier(rig) for rig in rigs])
    stream = client.stream(">", stop=["END!"], temperature=0)
    assert [next(stream).text for _ in range(2)] == ["x", ""]
    servers.stop(busy(client))
    pace(rigs, 0)
    answer = stream.result()
    assert (answer.text, len(answer.token_ids), answer.finish_reason) == ("x", 5, "stop")
    assert all(rig.runner.logits for rig in rigs)


@pytest.mark.parametrize("left", ["nobody", "another fingerprint"])
def test_without_a_verifier_that_would_give_the_same_text_a_stream_ends(servers, target, tmp_path, left):
    addresses = [servers.verifier(Rig(target).slowed())]
    if left != "nobody":
        addresses.append(servers.verifier(Rig(save_model(tmp_path, seed=1)).slowed()))
    client = servers.router(target, addresses, failover_seconds=1)
    stream = client.stream("abc", ignore_eos=True)
    next(stream)
    stopped_at = time.monotonic()
    servers.stop(busy(client))
    with pytest.raises(UnavailableError if left == "nobody" else FingerprintMismatchError):
        stream.result()
    assert 1 <= time.monotonic() - stopped_at < 10


def test_an_answer_without_a_limit_goes_on_in_a_smaller_pool_until_that_is_full(servers, target, plain):
    large, small = (
        servers.verifier(Rig(target, blocks=size).slowed(seconds)) for size, seconds in ((12, 0.2), (10, 0))
    )
    servers.router(target, [large]).generate(prompt := random_tokens(100), max_tokens=1)
    stream = servers.router(target, [large, small]).stream(prompt, ignore_eos=True, **PARAMS)
    next(stream)
    servers.stop(large)
    answer = stream.result()
    assert (answer.token_ids, answer.finish_reason) == (plain(prompt, 60, **PARAMS), "length")


def test_a_drain_does_not_bounce_requests_off_a_full_verifier(servers, target):
    rigs = Rig(target).slowed(0.02), Rig(target).slowed(0.05)
    old, full = servers.verifier(rigs[0]), servers.verifier(rigs[1], max_requests=1)
    client = servers.router(target, [old, full])
    streams = [client.stream([seed], max_tokens=150, ignore_eos=True) for seed in range(5, 10)]
    for stream in streams:
        next(stream)
    started = time.monotonic()
    servers.drain(old).result(60)
    pace(rigs, 0)
    assert [len(stream.result().token_ids) for stream in streams] == [150] * 5
    assert 4 <= servers.metrics(servers.address)("moves_total") <= 4 * (2 + (time.monotonic() - started) / 3)


def test_a_request_that_is_cancelled_while_its_prefix_is_pulled_leaves_nothing(servers, target, plain):
    source, rig, reading, go_on = Rig(target), Rig(target).slowed(0), threading.Event(), threading.Event()
    read = source.runner.storage.read_blocks
    source.runner.storage.read_blocks = lambda blocks: (reading.set(), go_on.wait(30), read(blocks))[-1]
    client = servers.router(target, [servers.verifier(source, prefill_only=True), servers.verifier(rig)])
    with client.stream(prompt := random_tokens(300), max_tokens=50, ignore_eos=True) as stream:
        next(stream)
        assert reading.wait(30)
    wait_until(lambda: not any(one.running or one.kv_blocks_used for one in client.status().members))
    # The blocks arrive late, when another request has the receiver.
    other = client.stream([5, 6], max_tokens=400, ignore_eos=True, **PARAMS)
    next(other)
    go_on.set()
    assert other.result().token_ids == plain([5, 6], 400, **PARAMS)
    assert client.generate(prompt, max_tokens=9, ignore_eos=True, **PARAMS).token_ids == plain(
        prompt, 9, **PARAMS
    )


def test_a_stream_waits_for_the_last_verifier_to_come_back(servers, target, plain):
    address = servers.verifier(Rig(target).slowed())
    stream = servers.router(target, [address]).stream([5, 6], max_tokens=100, ignore_eos=True, **PARAMS)
    next(stream)
    servers.stop(address)
    servers.verifier(Rig(target), port=int(address.rpartition(":")[2]))
    assert stream.result().token_ids == plain([5, 6], 100, **PARAMS)


@pytest.mark.parametrize("choices", [1, 8])
def test_a_poisonous_request_cannot_take_down_the_fleet(servers, target, choices):
    poisoned, addresses = queue.SimpleQueue(), []
    for index in range(MAX_FAILOVERS + 3):
        rig = Rig(target)
        add = rig.verifier.add
        rig.verifier.add = lambda request, index=index, add=add: (
            poisoned.put(index) if request.seq_data.tokens == [66] else add(request)
        )
        addresses.append(servers.verifier(rig))
    servers.router(target, addresses)
    # One that resumes whatever it may.
    with Client(servers.address, timeout=60) as client:
        with pytest.raises(ForedraftError) as end, client.stream([66], n=choices) as stream:
            reading = ThreadPoolExecutor(1).submit(stream.result)
            for _ in range(MAX_FAILOVERS + 1):
                (victim,) = {poisoned.get(timeout=30) for _ in range(choices)}
                servers.stop(addresses[victim])
            reading.result(30)
        assert (type(end.value), end.value.reason) == (ForedraftError, "FAILOVER_LIMIT")
        assert poisoned.empty()
        assert client.generate([5], max_tokens=3, ignore_eos=True).usage.completion_tokens == 3


@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_a_drained_verifier_s_requests_go_on_with_nothing_recomputed(servers, target, plain, stage):
    old, new = Rig(target, step_tokens=7).slowed(0.12), Rig(target).slowed(0)
    addresses = [servers.verifier(old), servers.verifier(new, max_requests=1)]
    # The second is full of other work, so the request starts on the first.
    gate = servers.router(target, addresses[1:]).stream([9], ignore_eos=True, max_tokens=500)
    new.slowed(0.02)
    next(gate)
    client = servers.router(target, addresses)
    prompt = random_tokens(400 if stage == "prefill" else 37)
    stream = client.stream(prompt, max_tokens=100, ignore_eos=True, **PARAMS)
    reading = ThreadPoolExecutor(1).submit(stream.result)
    wait_until(lambda: any(request.computed > 40 for request in old.scheduler.running))
    servers.drain(addresses[0]).result(60)
    assert not is_serving(addresses[0]) and is_serving(addresses[0], "liveness")
    read_by_old = servers.metrics(addresses[0])("prefill_tokens_total")
    servers.stop(addresses[0])
    new.slowed(0)

    assert reading.result(60).token_ids == plain(prompt, 100, **PARAMS)
    metrics = servers.metrics(addresses[1])
    assert metrics("handovers_total", direction="in") == 1
    assert metrics("recomputed_tokens_total") == 0
    assert metrics("prefill_tokens_total") - 1 == len(prompt) - read_by_old
    assert (read_by_old < len(prompt)) == (stage == "prefill")
    assert old.scheduler.pool.used == 0


def test_a_draining_verifier_with_nobody_to_hand_over_to_finishes_its_work(servers, target, plain):
    address = servers.verifier(Rig(target).slowed(0.02))
    client = servers.router(target, [address])
    stream = client.stream([5, 6], max_tokens=100, ignore_eos=True, **PARAMS)
    next(stream)
    draining = servers.drain(address)
    wait_until(lambda: not is_serving(address))
    with pytest.raises(UnavailableError, match="draining"):
        client.generate("abc")
    draining.result(60)
    servers.stop(address)
    assert stream.result().token_ids == plain([5, 6], 100, **PARAMS)


def test_a_prefill_verifier_reads_long_prompts_and_passes_them_on(servers, target, plain):
    reader, decoder = servers.verifier(Rig(target), prefill_only=True), servers.verifier(Rig(target))
    client = servers.router(target, [reader, decoder])
    for prompt in (random_tokens(333), random_tokens(20, seed=1)):
        answer = client.generate(prompt, max_tokens=30, n=3, ignore_eos=True, **PARAMS)
        assert (answer.token_ids, answer.usage.cached_tokens) == (plain(prompt, 30, **PARAMS), 0)
    counts = [
        [servers.metrics(address)(f"{name}_tokens_total") for name in ("prefill", "generated", "recomputed")]
        for address in (reader, decoder)
    ]
    assert counts[0][0] >= 333 and counts[0][1:] == [3, 0]
    assert counts[1][0] <= 3 * 20 and counts[1][1:] == [3 * 59, 0]
    wait_until(lambda: not any(one.running or one.kv_blocks_used for one in client.status().members))
    servers.stop(decoder)
    assert not client.status().ready
