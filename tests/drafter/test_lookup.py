from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.proposer import DraftBudget, DraftRequest
from foredraft_engine.sampling import SequenceData


def request(tokens, number=0, scope=b"", prompt_length=1):
    return DraftRequest(
        number, SequenceData(list(tokens), prompt_length, SamplingParams(), scope), max_depth=5
    )


def propose(asked, lookup=None):
    return (lookup or LookupProposer()).propose([asked], DraftBudget(1, 0, []))[0]


def test_the_longest_match_wins_then_the_latest():
    assert bytes(propose(request(b"xabc11111 abc22222 xabc")).tokens) == b"11111"
    assert bytes(propose(request(b"-abc11111 +abc22222 *abc")).tokens) == b"22222"


def test_no_match_gives_no_draft():
    assert [len(propose(request(text))) for text in (b"a", b"abcdefg")] == [0, 0]


def test_a_loop_goes_round_again():
    assert bytes(propose(request(b"xababab")).tokens) == b"ababa"


def test_a_longer_match_is_believed_more():
    short, long = (propose(request(text)).confidences[0] for text in (b"ab123 -ab", b"abcdefgh123 abcdefgh"))
    assert short < 0.5 < long


def test_the_index_follows_new_tokens():
    lookup, asked = LookupProposer(), request(b"start ")
    assert not propose(asked, lookup)
    asked.seq_data.tokens += b"hello world, hel"
    assert bytes(propose(asked, lookup).tokens) == b"lo wo"


def test_earlier_answers_serve_their_own_scope_only_and_prompts_nobody():
    lookup = LookupProposer()
    propose(request(b"secret prompt|public answer", 1, b"ours", prompt_length=14), lookup)
    lookup.release(1)
    assert bytes(propose(request(b"a pub", 2, b"ours"), lookup).tokens) == b"lic a"
    assert not propose(request(b"a pub", 3, b"theirs"), lookup)
    assert not propose(request(b"a sec", 4, b"ours"), lookup)


def test_old_answers_are_forgotten():
    lookup = LookupProposer()
    for number in range(30):
        propose(request(range(5000 * number, 5000 * (number + 1)), number), lookup)
        lookup.release(number)
    assert not propose(request([10, 11, 12], 100), lookup)
    assert propose(request([140_010, 140_011, 140_012], 101), lookup).tokens[0] == 140_013


def test_a_long_prompt_is_indexed_over_several_steps_and_holds_up_no_other_request():
    lookup, long = LookupProposer(), request([*range(100_000), 99_000, 99_001], 1)
    assert not propose(long, lookup)
    assert bytes(propose(request(b"abcdef ab", 2), lookup).tokens) == b"cdef "
    for _ in range(7):
        lookup.prefetch([long])
    assert propose(long, lookup).tokens[0] == 99_002
