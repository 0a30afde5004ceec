"""Moves answers and prefixes between verifiers in this process, and compares them with plain decoding."""

from concurrent.futures import ThreadPoolExecutor

import torch

from support.processes import wait_until
from support.rig import Rig, hostile_drafter, random_tokens

DOCUMENT = random_tokens(600)
PARAMS = {"temperature": 1, "seed": 3}


class Plain:
    """Undisturbed decoding of one prompt."""

    def __init__(self, folder, prompt, count):
        self._folder, self.prompt = folder, prompt
        self._rig = Rig(folder, k=0)
        self._result = self._rig.generate(prompt, count, **PARAMS)
        self.tokens = self._result.tokens
        self.settings = {"max_tokens": count, "ignore_eos": True, **PARAMS}

    def rig(self, **options):
        """One that verifies trees."""
        return Rig(self._folder, model=hostile_drafter(self.prompt + self.tokens), k=7, **options).slowed(0)

    def assert_ended_on(self, rig):
        """Every logit that it computed on the way is the same, and so is the cache at the end."""
        wait_until(lambda: not rig.scheduler.pool.used)
        expected = self._rig.runner.logits
        assert (*self.prompt, *self.tokens[:-1]) in rig.runner.logits
        assert all(bits == expected.get(tokens, bits) for tokens, bits in rig.runner.logits.items())
        assert not rig.runner.config.cache.window or torch.equal(rig.last_kv, self._result.kv)
        assert not rig.runner.config.recurrent or torch.equal(rig.last_state, self._result.state)


def blocks_received(servers, address, rig, tier):
    received = servers.metrics(address)("kv_bytes_total", tier=tier, direction="in")
    return received / rig.runner.storage.block_bytes


def move_an_answer(servers, folder, cause, redis=None, prompt=DOCUMENT):
    """Returns the metrics of the verifier on which it ended."""
    plain = Plain(folder, prompt, 150)
    rigs = [plain.rig(step_tokens=24 if cause == "drain in prefill" else 256) for _ in range(2)]
    addresses = [servers.verifier(rig.slowed(0.1), redis) for rig in rigs]
    stream = servers.router(folder, addresses).stream(prompt, **plain.settings)
    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(stream.result)
        reached = 100 if cause == "drain in prefill" else len(prompt) + 20
        wait_until(lambda: any(one.computed > reached for rig in rigs for one in rig.scheduler.running))
        at = bool(rigs[1].scheduler.running)
        # The busy one stays slow, so that the answer cannot end before it moves.
        rigs[not at].slowed(0)
        if cause != "death":
            servers.drain(addresses[at]).result(60)
            assert rigs[at].scheduler.pool.used == 0
        elif redis:
            wait_until(lambda: not servers.metrics(addresses[at])("redis_backlog_blocks"))
        servers.stop(addresses[at])
        answer = reading.result(60)
    assert answer.token_ids == plain.tokens and answer.speculation.accepted
    plain.assert_ended_on(rigs[not at])
    return servers.metrics(addresses[not at])
