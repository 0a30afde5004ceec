"""Half of the batch in flight, on a stand-in for a GPU that runs a step only when it is waited for."""

import random
from unittest import mock

import pytest
import torch

from foredraft_cli.wiring import can_overlap
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_verifier.scheduling.halves import MicroBatcher
from support.rig import Rig, SteadyCosts, hostile_drafter, random_tokens
from support.tiny_models import EOS

# With these costs a second pass over the weights is free.
ALWAYS = {1: 1e-9}


class Queue:
    """Checks that no block of a step that was started changes hands or contents before it is collected."""

    def __init__(self, rig):
        self.in_flight, self.overlapped = [], 0
        self._rig = rig
        rig.runner.start = self.start
        pool, execute = rig.scheduler.pool, rig.runner.execute
        release, self._execute = pool.release, execute

        def checked_release(block):
            release(block)
            assert pool._ref_counts[block] or not any(block in blocks for blocks in self.in_flight)

        def checked_execute(segments, sampler_inputs):
            assert not self.in_flight
            return execute(segments, sampler_inputs)

        pool.release, rig.runner.execute = checked_release, checked_execute

    def start(self, segments, sampler_inputs):
        self.overlapped += bool(self.in_flight)
        blocks = [block for segment in segments for block in segment.blocks]
        self.in_flight.append(blocks)

        def collect():
            assert self.in_flight.pop(0) is blocks
            return self._execute(segments, sampler_inputs)

        return collect


def halved_rig(target, **settings):
    rig = Rig(target, halves=MicroBatcher(SteadyCosts(ALWAYS)), **settings)
    return rig, Queue(rig)


@pytest.mark.parametrize(("seed", "blocks"), [(0, 256), (1, 14), (2, 17)])
def test_halves_change_no_bit_whatever_happens_between_steps(target, seed, blocks):
    generator, plain_rig = random.Random(seed), Rig(target, k=0)
    requests = [
        (random_tokens(generator.randrange(2, 40), at), 40, {"temperature": at % 2, "seed": at})
        for at in range(9)
    ]
    requests[2][2].update(grammar="start: /[a-z]{60}/", end_token_ids=frozenset([EOS]))
    plain = [plain_rig.generate(prompt, count, **params) for prompt, count, params in requests]
    drafter = hostile_drafter(*(one.request.seq_data.tokens for one in plain), seed=seed)
    rig, queue = halved_rig(target, model=drafter, k=7, blocks=blocks, step_tokens=24)
    local = LocalBlocks(rig.scheduler.pool, rig.runner.storage)
    junk = torch.full((3, local.storage.block_bytes), 255, dtype=torch.uint8)

    results = [rig.submit(prompt, count, **params) for prompt, count, params in requests]
    cancelled = None
    while rig.verifier.step():
        local.copy_in([generator.randbytes(32) for _ in junk], junk)
        if not cancelled and queue.in_flight and queue.overlapped > 3:
            cancelled = next(one for one in results if rig.verifier._is_in_flight(one.request))
            rig.verifier.remove(cancelled.request)
    assert (rig.scheduler.pool.used, queue.in_flight) == (0, [])
    assert queue.overlapped > 10 and cancelled
    assert bool(rig.scheduler.preemptions) == (blocks < 256)
    assert sum(one.accepted for one in results) > 50
    for result, expected in zip(results, plain, strict=True):
        if result is not cancelled:
            assert result.tokens == expected.tokens
            assert torch.equal(result.kv, expected.kv)
    for key, bits in rig.runner.logits.items():
        assert len(bits | plain_rig.runner.logits.get(key, set())) == 1


@pytest.mark.parametrize(("count", "computed"), [(9, 21), (2, None)])
def test_a_hand_over_waits_for_its_half_which_may_end_the_request(target, count, computed):
    rig, queue = halved_rig(target, k=0)
    first, _ = (rig.submit(random_tokens(20, at), count) for at in range(2))
    assert rig.verifier.step() and rig.verifier.step()
    assert (len(queue.in_flight), len(first.tokens)) == (1, 1)
    assert rig.verifier.hand_over(first.request) == computed
    assert (len(queue.in_flight), len(first.tokens)) == (0, 2)
    rig.finish()


@pytest.mark.parametrize(
    ("requests", "host_seconds_each", "pays"),
    [(1, 1.0, False), (16, 1e-4, False), (16, 1e-3, True), (200, 1e-4, True), (200, 1e-6, False)],
)
def test_halves_pay_when_the_host_takes_longer_than_a_second_pass(requests, host_seconds_each, pays):
    halves = MicroBatcher(SteadyCosts({1: 0.006, 64: 0.007, 512: 0.02}))
    for _ in range(50):
        halves.observe(requests, requests, 0.01, requests * host_seconds_each, half=False)
    assert halves.is_worthwhile(requests) == pays
    for _ in range(48):
        halves.observe(requests, requests, 0.01, requests * host_seconds_each, half=True)
    assert not halves.is_worthwhile(requests)


def test_only_a_gpu_that_the_draft_model_leaves_alone_runs_halves():
    cpu, first, second = (
        mock.Mock(on_gpu=name != "cpu", hidden_states=None, **{"storage.device": name})
        for name in ("cpu", "cuda:0", "cuda:1")
    )
    assert all(can_overlap(first, draft) for draft in (None, cpu, second))
    assert not can_overlap(first, first) and not can_overlap(cpu, None)
    assert not can_overlap(mock.Mock(on_gpu=True), None), "it keeps features"
