"""Each kind of point at which a recurrent state is saved gives a later prompt its hit."""

import itertools

import pytest

from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.backends.factory import count_blocks
from foredraft_engine.config import ModelConfig
from foredraft_kv.keys import short_key
from foredraft_kv.saving_points import MAX_SAVES_IN_ANSWER, lengths_to_save
from support.hybrid_models import ANCHORS, EOS, START, THINK, TOOL_CALL, save_hybrid_model
from support.rig import Rig, assert_identical, perfect_drafter, random_tokens

PARAMS = {"temperature": 1, "seed": 5, "anchors": ANCHORS}
QUIET = PARAMS | {"logit_bias": {THINK: -99.0, TOOL_CALL: -99.0}}


def text(count, seed):
    return random_tokens(count, seed)


def turn(*parts):
    return [START, *itertools.chain(*parts), EOS]


# Its tools quote an opener.
SYSTEM = turn(text(60, 1), [TOOL_CALL], text(70, 2))
OPENING = [*SYSTEM, *turn(text(100, 3))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_hybrid_model(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture
def rig(folder):
    return Rig(folder, blocks=1024)


def hit(rig, prompt):
    """Also checks that the hit changes nothing."""
    result = rig.generate(prompt, 3, **QUIET)
    assert_identical(rig, result, rig, rig.generate(prompt, 3, scope=repr(prompt).encode(), **QUIET))
    return result.steps[0].cached_tokens


def whole_blocks(tokens):
    return len(tokens) // 16 * 16


@pytest.mark.parametrize("step_tokens", [16, 50, 1024])
@pytest.mark.parametrize("changed", range(5))
def test_in_the_prompt(folder, changed, step_tokens):
    """The system prompt's end, a turn, reasoning, a tool call, and the prompt's end."""
    parts = [SYSTEM[:-1], [EOS, *turn(text(100, 3))[:-1]], [EOS, START, *text(60, 4)], [THINK, *text(90, 5)]]
    parts += [[TOOL_CALL, *text(70, 6)]]
    rig = Rig(folder, blocks=1024, step_tokens=step_tokens)
    rig.generate([*itertools.chain(*parts)], 1, **QUIET)
    kept = [*itertools.chain(*parts[: changed + 1])]
    assert hit(rig, kept + text(30, 7)) == whole_blocks(kept)


def test_at_the_end_of_the_answer(rig):
    answer = rig.generate(OPENING, 75, **QUIET).tokens
    assert hit(rig, [*OPENING, *answer, EOS, *turn(text(60, 4))]) == len(OPENING) + 74
    # By now whole blocks cover that point.
    assert hit(rig, [*OPENING, *answer, EOS, *turn(text(30, 4), text(30, 5))]) == len(OPENING) + 74


@pytest.mark.parametrize("drafted", [False, True])
def test_before_a_tool_call_that_is_generated_and_comes_back_changed(folder, drafted):
    settings = QUIET | {"logit_bias": {THINK: -99.0, TOOL_CALL: 3.0}}
    tokens = OPENING + Rig(folder).generate(OPENING, 300, **settings).tokens
    calls = [at for at, token in enumerate(tokens) if token == TOOL_CALL and at >= whole_blocks(OPENING) + 48]
    second = next(at for at in calls if at >= calls[0] + 48)
    third = next(at for at in calls if at >= second + 48)
    rig = Rig(folder, model=perfect_drafter(tokens) if drafted else None, k=20, blocks=1024)
    assert bool(rig.generate(OPENING, 300, **settings).accepted) == drafted
    assert MAX_SAVES_IN_ANSWER == 2
    for call, expected in ((calls[0], calls[0]), (second, second), (third, second)):
        assert hit(rig, tokens[: call + 20] + text(9, call)) == expected


def test_where_a_request_parted_from_cached_blocks_that_had_no_state(rig):
    shared = text(200, 1)
    assert [hit(rig, shared + text(150, seed)) for seed in (2, 3, 4)] == [0, 0, 192]


@pytest.mark.parametrize(("question", "most"), [(20, 60), (70, 120)])
def test_near_the_end_of_a_long_prompt(rig, question, most):
    first, second = (
        [*SYSTEM, *turn(text(4000, 3), text(question, seed)), START, *text(4, 6), THINK] for seed in (4, 5)
    )
    rig.generate(first, 1, **QUIET)
    assert question < len(second) - rig.generate(second, 1, **QUIET).steps[0].cached_tokens <= most


def test_a_prompt_of_many_turns_saves_a_bounded_number_of_states():
    prompt = [token for seed in range(100) for token in turn(text(100, seed))] + text(60, 0)
    lengths = lengths_to_save(prompt, len(prompt), ANCHORS, 0, 1600)
    assert lengths[:2] == [96, 1600] and lengths[2] > len(prompt) - 500 and len(lengths) <= 9


def test_a_state_goes_before_the_blocks_that_lead_to_it_and_routers_hear_of_that_at_once(rig):
    table, pool = rig.submit(OPENING, 1, **QUIET).request.table, rig.scheduler.pool
    rig.finish()
    system, end = (table.keys.at(OPENING, whole_blocks(one)) for one in (SYSTEM, OPENING))
    gone, watched = [], {"end state": table.state.group.keys(end)[0], "end block": end}
    watched |= {"system state": table.state.group.keys(system)[0], "system block": system}
    while pool.available:
        pool.allocate()
        reported = pool.journal.news(0).added
        gone += [name for name, key in watched.items() if short_key(key) not in reported and name not in gone]
        assert table.state.is_cached(end) == ("end state" not in gone)
    assert gone == list(watched)


def test_only_states_that_are_far_apart_go_to_redis(tmp_path):
    rig, offered = Rig(save_hybrid_model(tmp_path, linear_num_value_heads=32), blocks=1024), []
    rig.scheduler.pool.on_offload = offered.extend
    prompt = [token for seed in range(5) for token in turn(text(62, seed))]
    table = rig.submit(prompt, 1, **QUIET).request.table
    rig.finish()
    saved = [key for key in table.keys.places if table.state.is_cached(key)]
    assert len(saved) >= 4
    assert len([key for key in saved if set(table.state.group.keys(key)) <= set(offered)]) == 1


@pytest.mark.parametrize("kv_int8", [False, True])
def test_a_cache_of_so_many_tokens_holds_them_in_one_request_or_in_several(folder, kv_int8):
    choice = BackendChoice("cpu", "cpu", 1, kv_int8=kv_int8)
    rig = Rig(folder, blocks=count_blocks(ModelConfig.read(folder), choice, 200), kv_int8=kv_int8)
    assert rig.runner.context_length >= 200
    for seed in range(4):
        rig.submit(text(20, seed), 20)
    rig.verifier.step()
    assert len(rig.scheduler.running) == 4
    assert sum(map(rig.scheduler.blocks_wanted, rig.scheduler.running)) == rig.scheduler.pool.used
    rig.finish()
    assert not rig.scheduler.preemptions
