"""An 8-bit KV cache stays at 8 bits between pods."""

import pytest

from support.processes import wait_until
from support.rig import Rig, random_tokens
from support.tiny_models import save_model

DOCUMENT = random_tokens(200)
SETTINGS = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), head_dim=64)


def test_redis_holds_them_at_8_bits_and_for_no_16_bit_verifier(servers, model, redis):
    def ask(**setting):
        rig, known = Rig(model, **setting).slowed(0), set(redis.blocks())
        address = servers.verifier(rig, redis.settings())
        cached = servers.router(model, [address]).generate(DOCUMENT, **SETTINGS).usage.cached_tokens
        wait_until(lambda: cached or len(set(redis.blocks()) - known) == 12)
        return cached, rig.runner.logits, sum(map(redis.client.strlen, set(redis.blocks()) - known))

    (_, cold, narrow), (cached, warm, _) = ask(kv_int8=True), ask(kv_int8=True)
    assert (cached, warm) == (192, cold)
    cached, _, wide = ask()
    assert cached == 0
    assert wide > 1.8 * narrow


def test_a_peer_gets_the_very_bytes(servers, model):
    first, second = rigs = [Rig(model, kv_int8=True).slowed(0) for _ in range(2)]
    addresses = [servers.verifier(rig) for rig in rigs]
    direct, both = servers.router(model, addresses[:1]), servers.router(model, addresses)
    direct.generate(DOCUMENT, **SETTINGS)
    cold = dict(first.runner.logits)
    # Busy, so that the prefix has to move.
    with direct.stream([5], n=8, **SETTINGS | {"max_tokens": 500}) as busy:
        first.slowed(0.05)
        next(busy)
        both.status()
        assert both.generate(DOCUMENT, **SETTINGS).usage.cached_tokens == 192
    assert second.runner.logits == cold
    moved = servers.metrics(addresses[1])("kv_bytes_total", tier="peer", direction="in")
    assert 0 < 1.8 * moved < 192 * second.runner.config.kv_bytes_per_token
