"""Windows go through Redis and between pods, and answers move with them unchanged."""

import pytest

from foredraft_common.model_files import tokenizer_hash
from foredraft_verifier.spec_decode.remote_proposer import RemoteProposer
from support.moved_answers import DOCUMENT, PARAMS, Plain, blocks_received, move_an_answer
from support.processes import wait_until
from support.rig import PatientController, Rig, draft_model, random_tokens
from support.window_models import WINDOW_FAMILIES, save_window_model


@pytest.fixture(scope="module", params=WINDOW_FAMILIES)
def folder(request, tmp_path_factory):
    return save_window_model(tmp_path_factory.mktemp("windows"), request.param)


def hit_blocks(rig, places, tail=0):
    return sum(group.parts * (len(group.needed(places)) + tail) for group in rig.scheduler.pool.groups)


@pytest.mark.parametrize("tier", ["redis", "peer"])
@pytest.mark.parametrize("asked", ["another question", "the next turn"])
def test_a_hit_elsewhere_moves_the_full_blocks_and_one_window(servers, folder, redis, tier, asked):
    settings, first_rig = redis.settings() if tier == "redis" else None, Rig(folder, blocks=1024).slowed(0)
    first = servers.verifier(first_rig, settings)
    client, opening = servers.router(folder, [first]), DOCUMENT + random_tokens(50, seed=1)
    answer = client.generate(opening, max_tokens=100, ignore_eos=True, **PARAMS)
    wait_until(
        lambda: not first_rig.scheduler.pool.used and not servers.metrics(first)("redis_backlog_blocks")
    )
    shared = DOCUMENT if asked == "another question" else opening + answer.token_ids
    plain = Plain(folder, shared + random_tokens(40, seed=2), 40)
    second = servers.verifier(rig := plain.rig(), settings)
    if tier == "peer":
        # Busy, so that the prefix has to move.
        busy = client.stream([5], n=16, max_tokens=900, ignore_eos=True)
        first_rig.slowed(0.05)
        next(busy)
    client = servers.router(folder, [first, second] if tier == "peer" else [second])
    answer = client.generate(plain.prompt, **plain.settings)
    assert (answer.token_ids, answer.usage.cached_tokens) == (plain.tokens, len(shared) // 16 * 16)
    assert answer.speculation.accepted
    assert blocks_received(servers, second, rig, tier) == hit_blocks(rig, len(shared) // 16)
    assert servers.metrics(second)("prefix_tokens_total", tier=tier) == answer.usage.cached_tokens
    plain.assert_ended_on(rig)


def test_the_router_sends_a_second_question_to_the_pod_that_has_the_document(servers, folder):
    rigs = [Rig(folder) for _ in range(3)]
    addresses = [servers.verifier(rig) for rig in rigs]
    servers.router(folder, addresses[1:2]).generate(DOCUMENT, max_tokens=1)
    client = servers.router(folder, addresses)
    for question in range(3, 8):
        assert client.generate(DOCUMENT + [question] * 20, max_tokens=1).usage.cached_tokens == 592
    assert [bool(rig.runner.logits) for rig in rigs] == [False, True, False]


@pytest.mark.parametrize("cause", ["drain in prefill", "drain"])
def test_a_hand_over_recomputes_nothing(servers, folder, cause):
    metrics = move_an_answer(servers, folder, cause)
    assert (metrics("handovers_total", direction="in"), metrics("recomputed_tokens_total")) == (1, 0)


def test_a_failover_finds_the_prompt_in_redis(servers, folder, redis):
    metrics = move_an_answer(servers, folder, "death", redis.settings())
    assert metrics("prefix_tokens_total", tier="redis") >= 592


@pytest.mark.parametrize("family", ["granite", "gpt-oss"])
def test_a_mixture_of_experts_fails_over(servers, tmp_path, family):
    metrics = move_an_answer(servers, save_window_model(tmp_path, family), "death", prompt=DOCUMENT[:50])
    assert metrics("recomputed_tokens_total", cause="failover") >= 50


def test_a_prefill_verifier_passes_on_one_window(servers, folder):
    plain = Plain(folder, DOCUMENT, 30)
    reader, decoder = servers.verifier(Rig(folder), prefill_only=True), servers.verifier(rig := plain.rig())
    assert (
        servers.router(folder, [reader, decoder]).generate(DOCUMENT, **plain.settings).token_ids
        == plain.tokens
    )
    assert servers.metrics(decoder)("prefill_tokens_total") == 0
    assert blocks_received(servers, decoder, rig, "peer") == hit_blocks(rig, 600 // 16, tail=1)
    plain.assert_ended_on(rig)


def test_a_fresh_drafter_gets_its_window_from_redis(servers, folder, redis):
    plain = Plain(folder, DOCUMENT, 100)
    for _ in range(2):
        proposer = draft_model(folder)
        proposer.prefill_cost.record(1, 1e9)
        drafter = servers.drafter(proposer, redis.settings())
        rig = Rig(folder, model=RemoteProposer(tokenizer_hash(folder)), controller=PatientController(4))
        client = servers.router(folder, [servers.verifier(rig.slowed(0.02))], [drafter])
        answer = client.generate(DOCUMENT, **plain.settings)
        assert answer.token_ids == plain.tokens
        assert answer.speculation.accepted > answer.speculation.drafted / 2
        wait_until(
            lambda one=drafter: not any(map(servers.metrics(one), ["kv_blocks_used", "redis_backlog_blocks"]))
        )
    assert servers.metrics(drafter)("prefix_tokens_total", tier="redis") == 592
