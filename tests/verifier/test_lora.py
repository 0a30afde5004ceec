"""A verifier with adapters: the promise, the slots, and reading the files."""

import asyncio
import shutil
import threading

import pytest
import torch

from foredraft.errors import ForedraftError, OverloadedError
from foredraft_common import rpc
from foredraft_common.adapters import BaseShape, read_adapter
from foredraft_common.sampling_params import SamplingParams
from foredraft_common.sampling_params_wire import pack_params
from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.lora_limits import LoraLimits
from foredraft_verifier.serving import adapter_cache
from foredraft_verifier.serving.adapter_cache import AdapterCache
from support.adapters import save_adapter
from support.decode import decode
from support.hidden_state_drafters import KINDS, save_wheel_drafter, save_wheel_target, wheel
from support.hidden_state_pods import Pair
from support.local_cluster import Servers
from support.processes import wait_until
from support.rig import Rig, draft_model, hostile_drafter, random_tokens

PROMPT = random_tokens(40)
SAMPLED = {"temperature": 0.8, "seed": 5, "logprobs": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, target):
    """They are weak enough for the base model to be a useful drafter."""
    return [save_adapter(tmp_path_factory.mktemp("adapter"), target, seed, 0.01) for seed in range(3)]


def with_slots(target, count, **options):
    return Rig(target, lora=LoraLimits(count, 4), **options)


@pytest.fixture(scope="module")
def alone(target, folders):
    """The base model's answer comes last."""
    rig = with_slots(target, 1, k=0)
    results = [rig.generate(PROMPT, 30, adapter=one, **SAMPLED) for one in folders]
    results.append(Rig(target, k=0).generate(PROMPT, 30, **SAMPLED))
    assert len({tuple(one.tokens) for one in results}) == 4
    return results


@pytest.mark.parametrize("slots", [1, 2, 3])
@pytest.mark.parametrize("drafter", ["none", "model", "hostile"])
def test_the_bits_are_the_same_among_other_adapters_and_with_drafts(target, folders, alone, drafter, slots):
    model = {
        "none": lambda: None,
        "model": lambda: draft_model(target),
        "hostile": lambda: hostile_drafter(*(PROMPT + one.tokens for one in alone)),
    }[drafter]()
    rig = with_slots(
        target, slots, model=model, lookup=model and LookupProposer(), step_tokens=48, overlap=slots == 2
    )
    results = [rig.submit(PROMPT, 30, adapter=one, **SAMPLED) for one in [*folders, None] * 2]
    rig.finish()
    for ours, theirs in zip(results, alone * 2, strict=True):
        assert ours.samples == theirs.samples
        assert torch.equal(ours.kv, theirs.kv)
        assert ours.accepted >= (3 if model else 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_of_hidden_states_is_accepted_under_an_adapter(tmp_path, kind):
    base = save_wheel_target(tmp_path / "target")
    pair = Pair(base, save_wheel_drafter(tmp_path / "drafter", base, kind))
    adapter, prompt = save_adapter(tmp_path / "adapter", base, strength=0.002), wheel(5, 20)
    settings = {"adapter": adapter, "logprobs": 2}
    rig = with_slots(base, 1, model=pair.proposer(), hidden_states=pair.spec)
    unadapted, drafted = rig.generate(prompt, 30, logprobs=2), rig.generate(prompt, 30, **settings)
    assert (
        drafted.samples
        == with_slots(base, 1, k=0).generate(prompt, 30, **settings).samples
        != unadapted.samples
    )
    assert drafted.accepted > 10


def test_a_busy_adapter_does_not_starve_another_or_hold_up_the_base_model(target, folders):
    rig = with_slots(target, 1, k=0)
    rig.submit(PROMPT, 10, adapter=folders[0])
    rig.verifier.step()
    waiting, base = rig.submit(PROMPT, 5, adapter=folders[1]), rig.submit(PROMPT, 5)
    cancelled = rig.submit(PROMPT, 5, adapter=folders[2])
    assert rig.scheduler.queued == 3
    rig.verifier.remove(cancelled.request)
    for step in range(15):
        rig.submit(PROMPT, 10, adapter=folders[0])
        rig.verifier.step()
        assert len(base.tokens) == min(step + 1, 5)
    assert len(waiting.tokens) == 5
    rig.finish()
    assert not cancelled.tokens


@pytest.mark.parametrize("holder", [{"batch": True}, {"tenant": "greedy"}])
def test_batch_work_and_a_tenant_with_every_slot_give_one_up(target, folders, alone, holder):
    rig = with_slots(target, 2, k=0)
    holders = [rig.submit(PROMPT, 30, adapter=one, **holder, **SAMPLED) for one in folders[:2]]
    for _ in range(3):
        rig.verifier.step()
    urgent = rig.submit(PROMPT, 30, adapter=folders[2], **SAMPLED)
    rig.verifier.step()
    assert urgent.tokens
    rig.finish()
    assert rig.scheduler.preemptions == 1
    assert [one.samples for one in (*holders, urgent)] == [one.samples for one in alone[:3]]


def test_the_least_recently_used_adapter_leaves_its_slot(target, folders):
    rig = with_slots(target, 2, k=0)
    slots = [rig.generate(PROMPT, 1, adapter=folders[at]).request.adapter_slot for at in (0, 1, 0, 2, 0)]
    assert slots == [1, 2, 1, 2, 1]


def ask(address, adapter):
    """Returns the tokens, and how much of the prompt was cached."""
    request = {
        "versions": rpc.VERSIONS,
        "prompt_token_ids": PROMPT,
        "params": pack_params(SamplingParams(temperature=0.8, seed=5)),
        "max_tokens": 30,
        "adapter": adapter and {"source": adapter.source, "digest": adapter.digest},
    }
    responses = decode(address, request)
    return [token for one in responses for token in one.token_ids], responses[-1].cached_tokens


def refusal(address, adapter):
    with pytest.raises(ForedraftError) as caught:
        ask(address, adapter)
    return caught.value


def test_replaced_files_never_serve_other_weights_or_the_old_cache(target, folders, alone, tmp_path):
    def publish(folder):
        return read_adapter(
            str(shutil.copytree(folder, tmp_path, dirs_exist_ok=True)), BaseShape.read(target)
        )

    with Servers() as servers:
        address = servers.verifier(with_slots(target, 2))
        assert ask(address, None) == (alone[3].tokens, 0)
        first = publish(folders[0])
        assert ask(address, first) == (alone[0].tokens, 0)
        never_read, last = publish(folders[1]), publish(folders[2])
        assert ask(address, last) == (alone[2].tokens, 0)
        assert refusal(address, never_read).reason == "ADAPTER_CHANGED"
        assert ask(address, first) == (alone[0].tokens, 32)
        assert servers.metrics(address)("adapters_loaded") == 2
        # Only as many stay as the slots hold.
        assert ask(address, publish(folders[1])) == (alone[1].tokens, 0)
        wait_until(lambda: servers.metrics(address)("adapters_loaded") == 2, 5)
        assert refusal(address, last).reason == "ADAPTER_CHANGED"


def test_an_adapter_that_cannot_be_served_fails_alone(target, folders, alone, monkeypatch):
    adapter, arrived = read_adapter(str(folders[0]), BaseShape.read(target)), threading.Event()
    with Servers() as servers:
        off, low = (servers.verifier(Rig(target, lora=one)) for one in (None, LoraLimits(1, 3)))
        assert "--max-loras" in str(refusal(off, adapter))
        assert servers.metrics(off)("adapters_loaded") == 0
        assert "--max-lora-rank is 3" in str(refusal(low, adapter))

        slow = servers.verifier(rig := with_slots(target, 1))
        pack = rig.runner.pack_adapter
        rig.runner.pack_adapter = lambda weights: arrived.wait(30) and pack(weights)
        with monkeypatch.context() as patch:
            patch.setattr(AdapterCache, "LOAD_SECONDS", 0.01)
            assert refusal(slow, adapter).reason == "ADAPTER_LOADING"
        assert ask(slow, None)[0] == alone[3].tokens
        arrived.set()
        assert ask(slow, adapter)[0] == alone[0].tokens


def test_queued_requests_cannot_fill_the_memory_with_adapters(target, folders, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_cache, "memory_bytes", lambda: 0)
    cache, shape = AdapterCache(with_slots(target, 1).runner), BaseShape.read(target)

    def get(folder):
        return asyncio.run(cache.get(str(folder), read_adapter(str(folder), shape).digest))

    held, another = list(map(get, folders)), save_adapter(tmp_path, target, 9)
    with pytest.raises(OverloadedError):
        get(another)
    assert get(folders[0]) is held[0]
    held.clear()
    assert get(another).digest in cache.digests
