"""Recurrent states go through Redis and between pods, and answers move with them unchanged."""

import pytest

from foredraft_common.model_files import tokenizer_hash
from foredraft_router.inputs.prompts import PromptEncoder
from foredraft_verifier.spec_decode.remote_proposer import RemoteProposer
from support.hybrid_models import ANCHORS, EOS, THINK, TOOL_CALL, save_hybrid_model
from support.moved_answers import PARAMS, Plain, blocks_received, move_an_answer
from support.processes import wait_until
from support.rig import PatientController, Rig, draft_model, random_tokens

DOCUMENT = random_tokens(700)
QUIET = {"ignore_eos": True, "logit_bias": {THINK: -99, TOOL_CALL: -99}, **PARAMS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_hybrid_model(tmp_path_factory.mktemp("hybrid"))


def hit_blocks(rig, tokens):
    return -(-tokens // 16) + rig.runner.config.cache.state_parts


def test_the_router_knows_the_anchors_of_the_template(folder):
    assert PromptEncoder(folder).anchors == ANCHORS


def test_chats_share_their_system_prompt_and_choices_their_whole_prompt(servers, folder):
    verifier = servers.verifier(Rig(folder, step_tokens=64))
    client, system = servers.router(folder, [verifier]), {"role": "system", "content": "Be brief. " * 15}
    first, second = ([system, {"role": "user", "content": one * 40}] for one in ("Why? ", "How? "))
    choices = client.generate(first, n=4, max_tokens=5, **QUIET)
    assert servers.metrics(verifier)("prefill_tokens_total") < choices.usage.prompt_tokens + 3 * 48
    assert client.generate(second, max_tokens=5, **QUIET).usage.cached_tokens == 144


@pytest.mark.parametrize("tier", ["redis", "peer"])
@pytest.mark.parametrize("asked", ["another question", "the next turn", "a changed tool call"])
def test_a_hit_elsewhere_moves_the_full_blocks_and_one_state(servers, folder, redis, tier, asked):
    settings, first_rig = redis.settings() if tier == "redis" else None, Rig(folder, blocks=1024).slowed(0)
    first = servers.verifier(first_rig, settings)
    client, opening = servers.router(folder, [first]), DOCUMENT + random_tokens(20, seed=1)
    calling = {"logit_bias": {THINK: -99, TOOL_CALL: 3}} if asked == "a changed tool call" else {}
    tokens = opening + client.generate(opening, max_tokens=120, **QUIET | calling).token_ids
    wait_until(
        lambda: not first_rig.scheduler.pool.used and not servers.metrics(first)("redis_backlog_blocks")
    )
    if asked == "another question":
        shared, cached = DOCUMENT, 672
    elif asked == "the next turn":
        shared, cached = [*tokens, EOS], len(tokens) - 1
    else:
        cached = tokens.index(TOOL_CALL, len(opening))
        shared = tokens[: cached + 20]
    plain = Plain(folder, shared + random_tokens(40, seed=2), 40)
    second = servers.verifier(rig := plain.rig(), settings)
    if tier == "peer":
        # Busy, so that the prefix has to move.
        busy = client.stream([5], n=16, max_tokens=900, ignore_eos=True)
        first_rig.slowed(0.05)
        next(busy)
    client = servers.router(folder, [first, second] if tier == "peer" else [second])
    answer = client.generate(plain.prompt, **plain.settings)
    assert (answer.token_ids, answer.usage.cached_tokens) == (plain.tokens, cached)
    assert answer.speculation.accepted
    assert blocks_received(servers, second, rig, tier) == hit_blocks(rig, cached)
    plain.assert_ended_on(rig)


def test_the_router_sends_the_next_turn_to_the_pod_that_has_the_answer(servers, folder):
    rigs = [Rig(folder) for _ in range(3)]
    addresses, prompt = [servers.verifier(rig) for rig in rigs], DOCUMENT[:10]
    answer = servers.router(folder, addresses[1:2]).generate(prompt, max_tokens=300, **QUIET).token_ids
    client = servers.router(folder, addresses)
    for question in range(3, 8):
        assert client.generate([*prompt, *answer, EOS, question], max_tokens=1).usage.cached_tokens == 309
    assert [bool(rig.runner.logits) for rig in rigs] == [False, True, False]


@pytest.mark.parametrize("cause", ["drain in prefill", "drain"])
def test_a_hand_over_recomputes_nothing(servers, folder, cause):
    metrics = move_an_answer(servers, folder, cause)
    assert (metrics("handovers_total", direction="in"), metrics("recomputed_tokens_total")) == (1, 0)


def test_a_failover_finds_the_prompt_in_redis(servers, folder, redis):
    metrics = move_an_answer(servers, folder, "death", redis.settings())
    assert metrics("prefix_tokens_total", tier="redis") >= 592


@pytest.mark.parametrize("length", [688, 700])
def test_a_prefill_verifier_passes_on_one_state(servers, folder, length):
    plain = Plain(folder, DOCUMENT[:length], 30)
    reader, decoder = servers.verifier(Rig(folder), prefill_only=True), servers.verifier(rig := plain.rig())
    answer = servers.router(folder, [reader, decoder]).generate(plain.prompt, **plain.settings)
    assert answer.token_ids == plain.tokens
    assert servers.metrics(decoder)("prefill_tokens_total") == 0
    assert blocks_received(servers, decoder, rig, "peer") == hit_blocks(rig, length)
    plain.assert_ended_on(rig)


def test_a_fresh_drafter_gets_its_state_from_redis(servers, folder, redis):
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
    assert servers.metrics(drafter)("prefix_tokens_total", tier="redis") >= 640
