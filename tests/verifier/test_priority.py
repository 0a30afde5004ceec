import pytest

from foredraft import OverloadedError
from support.local_cluster import Servers
from support.processes import wait_until
from support.rig import Rig, random_tokens


@pytest.mark.parametrize("scarce", ["blocks", "places", "step tokens"])
def test_batch_requests_give_way_and_still_get_their_text(target, scarce):
    sizes = {"blocks": {"blocks": 12}, "places": {"step_tokens": 2}, "step tokens": {"step_tokens": 16}}[
        scarce
    ]
    rig, length = Rig(target, k=0, **sizes), {"blocks": 70, "places": 3, "step tokens": 400}[scarce]
    prompts = [random_tokens(length, seed) for seed in range(4)]
    batch = [rig.submit(prompt, 40, batch=True) for prompt in prompts]
    for _ in range(5):
        rig.verifier.step()
    urgent = rig.submit(question := random_tokens(min(length, 40), seed=9), 20)
    for _ in range(25):
        rig.verifier.step()
    assert urgent.tokens == Rig(target, k=0).generate(question, 20).tokens
    assert not any(one.steps and one.steps[-1].finish_reason for one in batch)
    rig.finish()
    assert [one.tokens for one in batch] == [Rig(target, k=0).generate(one, 40).tokens for one in prompts]


def test_batch_requests_leave_half_of_the_queue_to_others(target):
    with Servers() as servers:
        rig = Rig(target).slowed(0.05)
        client = servers.router(target, [servers.verifier(rig, max_requests=4)])
        stream = client.stream("abc", n=2, priority="batch", ignore_eos=True)
        next(stream)
        # One choice may speak before the other has reached the verifier.
        wait_until(lambda: len(rig.scheduler) == 2)
        with pytest.raises(OverloadedError):
            client.generate("abc", priority="batch", max_tokens=1)
        assert len(client.generate("abc", n=2, max_tokens=1).choices) == 2
