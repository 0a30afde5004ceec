"""The autoscaler on a real control plane, with pods whose steps take a fixed time."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.release import POD_FLAGS, Load, paced
from support.rig import random_tokens

LEASE = "leases/chat-autoscaler"
pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


def replicas(release, pool):
    return release.get(f"deployments/chat-{pool}")["spec"]["replicas"]


def events(release, pool, reason):
    selector = f"involvedObject.name=chat-{pool},reason={reason}"
    return [event["message"] for event in release.get("events", fieldSelector=selector)["items"]]


def ready(release, pool):
    return [pod for pod in release.pods(pool) if pod.ready and not pod.deleted]


def backlog(release):
    return sum(release.metrics(pod)("backlog_tokens") for pod in ready(release, "verifier"))


def install(release):
    """A verifier computes 320 tokens a second. For six drafts it waits about two steps on one drafter."""
    release.apply(
        draftModel={"name": "/models/first"},
        verifier={
            "maxReplicas": 8,
            "env": paced(0.1),
            "args": [*POD_FLAGS, "--step-tokens=32", "--draft-tokens=4"],
        },
        drafter={"maxReplicas": 2, "env": paced(0.008, each_request=True)},
        autoscaling={
            "mode": "builtin",
            "tokenSeconds": 5,
            "scaleDownSeconds": 10,
            "args": ["--window-seconds=4", "--loading-seconds=6"],
        },
    )
    release.wait(lambda: ready(release, "router") and not replicas(release, "drafter"))
    release.wait(lambda: not release.pods("drafter"))


def read_prompts_while_verifiers_grow(release, client):
    seeds = itertools.count()
    with ThreadPoolExecutor(256) as pool:

        def arrive():
            return pool.submit(
                client.generate, random_tokens(128, next(seeds)), max_tokens=4, ignore_eos=True
            )

        # 400 tokens a second, however slowly they are answered.
        with Load(arrive, threads=1, pause=0.32) as load:
            release.wait(lambda: replicas(release, "verifier") > 1)
            wanted = replicas(release, "verifier")
            # Each 1,900 tokens ask for another pod, but more Pending pods would not help.
            release.wait(lambda: backlog(release) > 1900 * (wanted - 1))
            assert replicas(release, "verifier") == wanted < 8
            release.kubelet.gpus = 2
            release.wait(lambda: len(ready(release, "verifier")) == 2)
            peak = backlog(release)
            release.wait(lambda: backlog(release) < peak / 2)
            # The requests decode, but full verifiers have no room for drafts.
            assert not events(release, "drafter", "ScaledUp")
        assert all(len(answer.result(240).token_ids) == 4 for answer in load.answers)


def keep_busy(release, client, verifier):
    """Returns the only stream, which runs on `verifier`."""

    def attempt():
        stream = client.stream([5, 6], max_tokens=50_000, ignore_eos=True, speculation="off")
        before = release.metrics(verifier)("generated_tokens_total")
        list(itertools.islice(stream, 4))
        return stream if release.metrics(verifier)("generated_tokens_total") >= before + 4 else stream.close()

    return release.wait(attempt)


def wait_for_each_draft(release, verifier):
    """The seconds that the verifier waits for the drafters, for each of its next 100 drafts."""

    def totals():
        read = release.metrics(verifier)
        return read("drafted_turns_total"), read("draft_wait_seconds_sum")

    drafts, seconds = totals()
    release.wait(lambda: totals()[0] >= drafts + 100)
    later_drafts, later_seconds = totals()
    return (later_seconds - seconds) / (later_drafts - drafts)


def test_each_pool_grows_with_its_own_load_and_shrinks_afterwards(release, kubelet):
    kubelet.gpus = 2
    install(release)
    kubelet.gpus = 1
    with release.client() as client:
        read_prompts_while_verifiers_grow(release, client)
        # Left to itself, Kubernetes would remove the newer pod.
        _, newer = ready(release, "verifier")
        with keep_busy(release, client, newer):
            release.wait(lambda: len(ready(release, "verifier")) == 1)
            assert ready(release, "verifier") == [newer] and replicas(release, "verifier") == 1
        growths = events(release, "verifier", "ScaledUp")
        assert any(message.startswith("From 1 to ") and "which needs" in message for message in growths)

        with Load(lambda: client.generate([5, 6], max_tokens=60, ignore_eos=True, temperature=1), 6) as load:
            release.wait(lambda: ready(release, "drafter"))
            with_one = wait_for_each_draft(release, newer)
            assert len(ready(release, "drafter")) == 1
            kubelet.gpus = 3
            release.wait(lambda: len(ready(release, "drafter")) == 2)
            second = ready(release, "drafter")[1]
            release.wait(lambda: release.metrics(second)("sessions") >= 2)
            assert wait_for_each_draft(release, newer) < 0.8 * with_one
        assert any(answer.speculation.accepted for answer in load.answers)
        assert events(release, "verifier", "ScaledUp") == growths
        assert any(message.startswith("From 0 to 1") for message in events(release, "drafter", "ScaledUp"))
    release.wait(lambda: not release.pods("drafter"))

    (leader,), holder = release.pods("autoscaler"), release.get(LEASE)["spec"]["holderIdentity"]
    kubelet.plane.call("DELETE", kubelet.namespace, f"pods/{leader.name}")
    release.wait(
        lambda: leader.ended and release.get(LEASE)["spec"].get("holderIdentity") not in (None, holder)
    )
    assert leader.exit_codes == [0] and "forbidden" not in leader.output
