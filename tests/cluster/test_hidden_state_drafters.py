"""Drafters that read the target's hidden states: wherever they run, and whatever is cached or fails."""

import itertools
from dataclasses import replace

import pytest

from foredraft import Client
from foredraft_verifier.spec_decode.controller import AdaptiveController
from support.hidden_state_drafters import KINDS, save_wheel_drafter, save_wheel_target, wheel
from support.hidden_state_pods import Pair
from support.local_cluster import Servers
from support.metrics import scrape
from support.processes import Cluster, wait_until
from support.rig import Rig, SteadyCosts
from support.trained_drafter import PROMPTS, save_trained_pair

# Long enough for the link to carry their hidden states.
DOCUMENTS = ["".join(PROMPTS[at:])[:110] for at in (0, 6)]
GREEDY = {"max_tokens": 60, "temperature": 0, "ignore_eos": True}
SAMPLED = GREEDY | {"temperature": 0.7, "seed": 3, "frequency_penalty": 0.1}
CONSTRAINED = GREEDY | {"regex": "[a-m]{25}-[n-z]{25}", "ignore_eos": False}
LONG_PROMPT, LONG = DOCUMENTS[0][:96], GREEDY | {"max_tokens": 200}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(*save_trained_pair(tmp_path_factory.mktemp("trained")))


def ask(client, prompts=DOCUMENTS, settings=GREEDY):
    return [client.generate(prompt, **settings) for prompt in prompts]


def tokens_a_step(answers):
    return sum(len(one.token_ids) for one in answers) / sum(one.speculation.steps for one in answers)


def assert_alike(answers, expected, above=1.5):
    assert [one.token_ids for one in answers] == [one.token_ids for one in expected]
    assert tokens_a_step(answers) == pytest.approx(tokens_a_step(expected), rel=0.02)
    assert tokens_a_step(answers) > above


def assert_same_hidden_states(proposer, reference):
    """A toy drafter does well on wrong hidden states too, so they are compared bit for bit."""
    shared = proposer.seen.keys() & reference.seen.keys()
    # Where an answer's last step begins depends on the drafts before it.
    assert len(shared) > 0.9 * len(proposer.seen) > 0
    assert all(set(proposer.seen[key]) == set(reference.seen[key]) for key in shared)


def colocated(servers, pair):
    """Returns a proposer, and a client of a verifier with a cold cache that holds it."""
    proposer = pair.proposer()
    return proposer, servers.router(pair.target, [pair.serve_verifier(servers, proposer=proposer).address])


def test_remote_is_accepted_as_often_as_colocated_and_the_text_is_that_of_plain_decoding(servers, pair):
    inside, nearby = colocated(servers, pair)
    drafter, verifier = pair.serve_drafter(servers), pair.serve_verifier(servers, step_tokens=80)
    remote = servers.router(pair.target, [verifier.address], [drafter.address])
    plain = servers.router(pair.target, [servers.verifier(Rig(pair.target, k=0))])
    for salt, settings in enumerate((GREEDY, SAMPLED, CONSTRAINED)):
        settings = settings | {"cache_salt": str(salt)}
        answers = ask(remote, settings=settings)
        assert_alike(answers, ask(nearby, settings=settings), above=1.5 if salt == 0 else 1.1)
        assert [one.token_ids for one in answers] == [one.token_ids for one in ask(plain, settings=settings)]
    # Nothing was sent twice.
    assert drafter.seen == inside.seen
    # A prompt's first chunk went over the link. The first prompt goes whole if the drafter greets after that.
    linked = verifier.count("kv_bytes_total", tier="features") / pair.spec.bytes_per_token
    assert linked in (6 * 80, 110 + 5 * 80)
    wait_until(lambda: drafter.pool.used == inside.pool.used == 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_remote_drafter_that_needs_every_hidden_state_in_its_place_is_never_wrong(servers, tmp_path, kind):
    target = save_wheel_target(tmp_path / "target", max_position_embeddings=1024)
    pair = Pair(target, save_wheel_drafter(tmp_path / "drafter", target, kind, speculators=kind == "eagle3"))
    drafter, verifier = pair.serve_drafter(servers), pair.serve_verifier(servers)
    client = servers.router(target, [verifier.address], [drafter.address])
    # Warm, the prompt takes two runs.
    for cached in (0, 544):
        answer = client.generate(wheel(40, 550), **GREEDY | {"max_tokens": 41})
        assert (answer.token_ids, answer.usage.cached_tokens) == (wheel(40, 591)[550:], cached)
        assert answer.speculation.accepted == answer.speculation.drafted == 30


@pytest.mark.parametrize("paused", [False, True])
def test_a_drafter_that_the_controller_left_alone_for_a_while_catches_up(servers, tmp_path, paused):
    target = save_wheel_target(tmp_path / "target")
    pair = Pair(target, save_wheel_drafter(tmp_path / "drafter", target))
    # Steps so dear that no wait for the drafter counts.
    controller = AdaptiveController(SteadyCosts({1: 10, 24: 10, 48: 20}))
    drafter, verifier = pair.serve_drafter(servers), pair.serve_verifier(servers, controller=controller)
    wants_model, asked = controller.wants_model, itertools.count()
    controller.wants_model = lambda *given: not 10 <= next(asked) < 110 and wants_model(*given)
    draft_budget = controller.draft_budget
    controller.draft_budget = lambda *given: replace(draft_budget(*given), background_prefill=not paused)
    client = servers.router(target, [verifier.address], [drafter.address])
    answer = client.generate(wheel(40, 20), **GREEDY | {"max_tokens": 301})
    assert answer.token_ids == wheel(40, 321)[20:]
    assert answer.speculation.steps <= 1 + 100 + 200 / 4
    # Unless it is paused, it is fed a little at a time during the steps, and so needs no transfer.
    pulled = verifier.count("kv_bytes_total", tier="features") / pair.spec.bytes_per_token
    assert 100 <= pulled <= 105 if paused else pulled == 0


@pytest.mark.parametrize("tier", ["local", "redis", "peer"])
def test_a_cached_prefix_brings_its_hidden_states_along(servers, pair, request, tier):
    redis = request.getfixturevalue("redis").settings() if tier == "redis" else None
    inside = pair.proposer()
    first = pair.serve_verifier(servers, redis, proposer=inside)
    cold = ask(first_client := servers.router(pair.target, [first.address]))
    wait_until(lambda: not first.scheduler.pool.used and not first.count("redis_backlog_blocks"))
    second, drafter = pair.serve_verifier(servers, redis), pair.serve_drafter(servers)
    if tier == "local":
        ask(servers.router(pair.target, [second.address]))
    if tier == "peer":
        # Busy, so that the prefix has to move.
        first.slowed(0.05)
        busy = first_client.stream([70], n=8, **GREEDY | {"max_tokens": 500})
        next(busy)
    verifiers = [second.address, *[first.address] * (tier == "peer")]
    warm = ask(servers.router(pair.target, verifiers, [drafter.address]))
    assert [one.usage.cached_tokens for one in warm] == [96, 96]
    assert second.count("prefix_tokens_total", tier=tier) == 192
    assert_alike(warm, cold)
    assert_same_hidden_states(drafter, inside)


@pytest.fixture(scope="module")
def long_answer(pair):
    """A colocated proposer, and the undisturbed answer that it drafted for."""
    with Servers() as servers:
        inside, nearby = colocated(servers, pair)
        return inside, nearby.generate(LONG_PROMPT, **LONG)


@pytest.mark.parametrize("event", ["the drafter dies", "failover", "handover"])
def test_acceptance_returns_and_the_prompt_is_not_read_again(servers, pair, long_answer, request, event):
    redis = request.getfixturevalue("redis").settings() if event == "failover" else None
    inside, undisturbed = long_answer
    verifiers = [pair.serve_verifier(servers, redis).slowed(0.1) for _ in range(2)]
    drafters = [pair.serve_drafter(servers) for _ in range(2)]
    client = servers.router(pair.target, *([one.address for one in pool] for pool in (verifiers, drafters)))
    stream = client.stream(LONG_PROMPT, **LONG)
    for _ in range(5):
        next(stream)
    verifiers.sort(key=lambda one: not one.scheduler.running)
    drafters.sort(key=lambda one: not one.seen)
    survivor = verifiers[event != "the drafter dies"]
    if event == "the drafter dies":
        servers.stop(drafters[0].address)
        wait_until(lambda: drafters[1].seen)
    else:
        wait_until(lambda: not verifiers[0].count("redis_backlog_blocks"))
        if event == "handover":
            servers.drain(verifiers[0].address)
        else:
            servers.stop(verifiers[0].address)
        wait_until(lambda: survivor.scheduler.running)
    (moved,) = survivor.scheduler.running
    steps, emit = [], moved.emit
    moved.emit = lambda step: (steps.append(len(step.tokens)), emit(step))
    survivor.slowed(0)

    assert stream.result().token_ids == undisturbed.token_ids
    assert len(steps) > 10 and sum(steps) / len(steps) > 0.85 * tokens_a_step([undisturbed]) > 1.3
    assert survivor.count("prefill_tokens_total") == (len(LONG_PROMPT) if event == "the drafter dies" else 0)
    if event != "failover":
        assert survivor.count("recomputed_tokens_total") == 0
    for drafter in filter(lambda one: one.seen, drafters):
        assert_same_hidden_states(drafter, inside)


def test_a_prefill_verifier_passes_the_hidden_states_on(servers, pair):
    inside, nearby = colocated(servers, pair)
    reader, decoder = pair.serve_verifier(servers, prefill_only=True), pair.serve_verifier(servers)
    drafter, prompts = pair.serve_drafter(servers), [DOCUMENTS[0] * 3]
    answers = ask(servers.router(pair.target, [reader.address, decoder.address], [drafter.address]), prompts)
    assert_alike(answers, ask(nearby, prompts), above=1.2)
    assert (reader.count("prefill_tokens_total"), decoder.count("prefill_tokens_total")) == (330, 0)
    assert_same_hidden_states(drafter, inside)


def test_a_batch_is_drafted_for_across_preemptions(servers, pair):
    drafter, inside = pair.serve_drafter(servers), pair.proposer()
    rigs = [pair.rig(inside), pair.rig(blocks=12).slowed(0.004)]
    prompts = [[67 + (seed * at) % 26 for at in range(20)] for seed in range(1, 5)]
    runs = [[rig.submit(prompt, 70, drafter=drafter.address) for prompt in prompts] for rig in rigs]
    for rig in rigs:
        rig.finish()
    assert [one.tokens for one in runs[0]] == [one.tokens for one in runs[1]]
    steps = [sum(len(one.steps) for one in run) for run in runs]
    assert steps[1] < 1.1 * steps[0] < 4 * 70 / 1.3
    assert rigs[1].scheduler.preemptions
    assert_same_hidden_states(drafter, inside)
    # Only the first token, which the prompts share, came more than once: lost blocks cause no resending.
    assert sum(len(bits) - 1 for bits in drafter.seen.values()) == 3


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [("--tp=2",), ("--placement=colocated", "--prefill-verifiers=1")],
    ids=" ".join,
)
def test_serve_gets_the_same_acceptance_on_two_ranks_and_behind_a_prefill_verifier(servers, pair, flags):
    prompts = [*PROMPTS, *DOCUMENTS, DOCUMENTS[0][::-1] * 3]
    expected = tokens_a_step(ask(colocated(servers, pair)[1], prompts))
    common = ("--draft", pair.drafter, "--draft-tokens=3", "--no-lookup", "--redis=off")
    with Cluster(pair.target, *common, *flags) as cluster, Client(cluster.address) as client:
        cold, warm = ask(client, prompts), ask(client, prompts)
        assert tokens_a_step(cold) == pytest.approx(expected, rel=0.02) and expected > 1.5
        assert_alike(warm, cold)
        assert warm[-1].usage.cached_tokens == 320
        unaided = ask(client, prompts[-3:], GREEDY | {"speculation": "off"})
        assert [one.token_ids for one in unaided] == [one.token_ids for one in cold[-3:]]
        assert len({one.fingerprint for one in cluster.members() if one.role == "verifier"}) == 1
        count = scrape(cluster.member("verifier").metrics_url)
        assert count("draft_tokens_total") == count("draft_tokens_total", proposer="model") > 0
