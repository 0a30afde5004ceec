"""Under a KV budget, answers that are longer than the pool move between verifiers unchanged."""

import pytest

from support.budgets import calibrated_budget
from support.rig import Rig, random_tokens

PARAMS = {"temperature": 1, "seed": 3}


@pytest.fixture(scope="module")
def rig(target, tmp_path_factory):
    budget = calibrated_budget(target, tmp_path_factory.mktemp("statistics") / "target.safetensors")
    return lambda blocks=12: Rig(target, k=0, blocks=blocks, budget=budget)


@pytest.mark.parametrize("cause", ["failover", "handover"])
def test_an_answer_moves_after_two_compactions(servers, target, rig, cause):
    prompt, rigs = random_tokens(300), [rig().slowed(0.1), rig().slowed(0.1)]
    addresses = [servers.verifier(one) for one in rigs]
    stream = servers.router(target, addresses).stream(prompt, max_tokens=130, ignore_eos=True, **PARAMS)
    next(stream)
    at = bool(rigs[1].scheduler.running)
    busy = addresses[at]
    # The busy one stays slow, so that the answer cannot end before it moves.
    rigs[not at].slowed(0)
    if cause == "handover":
        servers.drain(busy).result(60)
    servers.stop(busy)
    assert stream.result().token_ids == rig().generate(prompt, 130, **PARAMS).tokens
    addresses.remove(busy)
    metrics = servers.metrics(addresses[0])
    assert metrics("compactions_total") == 3
    assert metrics("recomputed_tokens_total", cause=cause) >= 300 - 144


def test_a_prompt_that_will_be_compacted_is_read_only_once(servers, target, rig):
    reader, decoder = servers.verifier(rig(40), prefill_only=True), servers.verifier(rig())
    client, prompt = servers.router(target, [reader, decoder]), random_tokens(333)
    answer = client.generate(prompt, max_tokens=9, ignore_eos=True, **PARAMS)
    assert answer.token_ids == rig().generate(prompt, 9, **PARAMS).tokens
    assert [servers.metrics(one)("prefill_tokens_total") for one in (reader, decoder)] == [0, 333]
