"""Lists of prompts, and requests that need more room than there is."""

import httpx
import pytest

from support.rig import Rig


@pytest.fixture
def post(servers, endless):
    client = servers.router(endless, [servers.verifier(Rig(endless, k=0).slowed(0.001), max_requests=8)])

    def post(route="completions", **body):
        answer = httpx.post(f"{servers.url}/v1/{route}", json=body, trust_env=False, timeout=60)
        return answer.raise_for_status().json()

    post.client = client
    return post


def test_the_reported_seed_repeats_every_answer_and_equal_prompts_get_other_samples(post):
    body = {"prompt": ["ab", "cd", "ab"], "max_tokens": 12, "ignore_eos": True}
    first = post(**body)
    texts = [one["text"] for one in first["choices"]]
    assert post(**body, seed=first["seed"])["choices"] == first["choices"] and texts[0] != texts[2]
    assert post(**body | {"prompt": "cd"}, seed=first["seed"])["choices"][0]["text"] == texts[1]


def test_every_choice_echoes_the_scores_when_nothing_is_generated(post):
    one, other = post(prompt="abc", n=2, max_tokens=0, echo=True, logprobs=1)["choices"]
    assert one == other | {"index": 0} and one["text"] == "abc" and one["logprobs"]["token_logprobs"][1] < 0


@pytest.mark.parametrize("priority", [0, 1])
def test_a_list_longer_than_the_queue_runs_a_part_at_a_time(post, priority):
    answer = post(prompt=[[5 + at] for at in range(20)], max_tokens=3, ignore_eos=True, priority=priority)
    assert answer["usage"]["completion_tokens"] == 60


def test_tokens_are_counted_while_the_verifiers_are_full(post):
    with post.client.stream("abc", n=8, ignore_eos=True) as stream:
        next(stream)
        assert post.client.tokenize("abc")
        assert post("messages/count_tokens", messages=[{"role": "user", "content": "Hi"}])["input_tokens"]
