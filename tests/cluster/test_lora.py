"""LoRA adapters through a real router: their text, their versions, and where their requests go."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from foredraft import FingerprintMismatchError, ModelNotFoundError, UnavailableError
from foredraft.errors import SetupError
from foredraft_common.model_files import tokenizer_hash
from foredraft_verifier.spec_decode.remote_proposer import RemoteProposer
from support.local_cluster import Servers
from support.lora_cluster import get, lora_rig, post, resume
from support.processes import wait_until
from support.rig import PatientController, Rig, draft_model, random_tokens

pytestmark = pytest.mark.usefixtures("one_router")

PROMPT = random_tokens(70)
SETTINGS = {"max_tokens": 40, "temperature": 1, "seed": 3, "ignore_eos": True, "logprobs": 1}
CHAT = [{"role": "user", "content": "Hi"}]


def busy(client):
    return next(one.address for one in client.status().members[1:] if one.running)


def load(servers, name, path):
    body = {"lora_name": name, "lora_path": str(path), "load_inplace": True}
    post(servers.url, "/v1/load_lora_adapter", body).raise_for_status()


@pytest.fixture(scope="module")
def alone(target, adapters):
    """Each model's answer from a cold verifier, without company or drafts."""
    with Servers() as servers:
        client = servers.router(target, [servers.verifier(lora_rig(target, k=0))], loras=adapters.paths)
        return {name: client.generate(PROMPT, model=name, **SETTINGS) for name in ("tiny", "a", "b", "c")}


def test_each_adapter_has_its_own_text_cache_and_fingerprint_and_the_base_is_unchanged(
    servers, target, alone
):
    assert len({tuple(one.token_ids) for one in alone.values()}) == 4
    assert len({one.fingerprint for one in alone.values()}) == 4
    assert [(one.model, one.usage.cached_tokens) for one in alone.values()] == [(name, 0) for name in alone]
    without = servers.router(target, [servers.verifier(Rig(target, k=0))]).generate(PROMPT, **SETTINGS)
    assert (without.choices, without.fingerprint) == (alone["tiny"].choices, alone["tiny"].fingerprint)


def test_the_text_is_the_same_among_more_adapters_than_slots_and_with_drafts(
    servers, target, adapters, alone
):
    rig = lora_rig(target, model=RemoteProposer(tokenizer_hash(target)), controller=PatientController(4))
    drafter = servers.drafter(draft_model(target))
    client = servers.router(target, [servers.verifier(rig.slowed(0.005))], [drafter], loras=adapters.paths)
    names = [*alone, *alone]
    with ThreadPoolExecutor(len(names)) as threads:
        answers = list(threads.map(lambda name: client.generate(PROMPT, model=name, **SETTINGS), names))
    assert [one.choices for one in answers] == [alone[name].choices for name in names]
    assert sum(one.speculation.accepted for one in answers if one.model != "tiny") > 0
    counted = servers.metrics(servers.address)
    assert (counted("adapter_requests_total", adapter="a"), counted("adapter_requests_total")) == (2, 6)


@pytest.mark.parametrize("cause", ["failover", "drain"])
def test_a_request_keeps_its_version_when_it_moves_after_a_reload(servers, target, adapters, alone, cause):
    rigs, without = [lora_rig(target).slowed(0.1) for _ in range(2)], servers.verifier(Rig(target))
    verifiers = [without, *map(servers.verifier, rigs)]
    client = servers.router(target, verifiers, loras=adapters.paths, lora_dir=adapters.folder)
    stream = client.stream(PROMPT, model="a", **SETTINGS)
    next(stream)
    load(servers, "a", "b")
    if cause == "failover":
        servers.stop(busy(client))
    else:
        servers.drain(busy(client))
    wait_until(lambda: servers.metrics(servers.address)("moves_total", cause=cause))
    for rig in rigs:
        rig.slowed(0)
    assert stream.result().choices == alone["a"].choices
    assert client.generate(PROMPT, model="a", **SETTINGS).choices == alone["b"].choices
    assert servers.metrics(without)("generated_tokens_total") == 0


def test_new_weights_in_the_same_folder_get_neither_the_old_cache_nor_an_old_stream(
    servers, target, adapters, alone, redis, tmp_path
):
    folder = shutil.copytree(adapters.folder / "a", tmp_path / "x")
    verifier = servers.verifier(lora_rig(target), redis.settings())
    client = servers.router(target, [verifier], loras={"x": str(folder)}, lora_dir=tmp_path)
    old, again = (client.generate(PROMPT, model="x", **SETTINGS) for _ in range(2))
    assert (old.choices, again.usage.cached_tokens) == (alone["a"].choices, 64)
    assert resume(servers.address, PROMPT, SETTINGS, old, 10) == old.token_ids[10:]
    wait_until(redis.blocks)
    shutil.copytree(adapters.folder / "b", folder, dirs_exist_ok=True)
    load(servers, "x", folder)
    new = client.generate(PROMPT, model="x", **SETTINGS)
    assert (new.choices, new.usage.cached_tokens) == (alone["b"].choices, 0)
    with pytest.raises(FingerprintMismatchError, match="weights that 'x' has now"):
        resume(servers.address, PROMPT, SETTINGS, old, 10)


def test_requests_go_to_the_verifier_that_holds_the_adapter_and_then_to_its_prefix(servers, target, adapters):
    verifiers = [servers.verifier(lora_rig(target)) for _ in range(3)]
    client = servers.router(target, verifiers, loras=adapters.paths)
    for seed in range(6):
        client.generate([5 + seed], model="a", max_tokens=1)
    assert sorted(servers.metrics(one)("adapters_loaded") for one in verifiers) == [0, 0, 1]
    # Each gets the adapter and a prompt of its own, which only its reports can tell another router of.
    prompts = [random_tokens(100, seed) for seed in range(3)]
    for verifier, prompt in zip(verifiers, prompts, strict=True):
        servers.router(target, [verifier], loras=adapters.paths).generate(prompt, model="a", max_tokens=1)
    client.status()
    for prompt in prompts * 2:
        assert client.generate(prompt, model="a", max_tokens=1).usage.cached_tokens == 96
    assert not any(servers.metrics(one)("prefix_tokens_total", tier="peer") for one in verifiers)


def test_overwritten_files_are_never_served_under_the_old_digest(servers, target, adapters, alone, tmp_path):
    loras = {"x": str(shutil.copytree(adapters.folder / "a", tmp_path / "x"))}
    cold, holder = servers.verifier(lora_rig(target)), servers.verifier(lora_rig(target).slowed(0))
    only_cold, only_holder, both = (
        servers.router(target, one, loras=loras) for one in ([cold], [holder], [cold, holder])
    )
    only_holder.generate("abc", model="x", max_tokens=1)
    shutil.copytree(adapters.folder / "b", loras["x"], dirs_exist_ok=True)
    with pytest.raises(SetupError) as refusal:
        only_cold.generate("abc", model="x", max_tokens=1)
    assert refusal.value.reason == "ADAPTER_CHANGED"
    # The holder is so busy that the other is tried first.
    with only_holder.stream("abc", n=12, ignore_eos=True) as crowd:
        next(crowd)
        both.status()
        assert both.generate(PROMPT, model="x", **SETTINGS).choices == alone["a"].choices


@pytest.mark.parametrize(
    ("options", "flag"), [({"max_loras": 0}, "--max-loras"), ({"max_lora_rank": 2}, "--max-lora-rank")]
)
def test_without_a_verifier_that_can_apply_it_the_error_names_the_flag(
    servers, target, adapters, options, flag
):
    verifier = servers.verifier(lora_rig(target, **options))
    client = servers.router(target, [verifier], loras=adapters.paths, lora_dir=adapters.folder)
    with pytest.raises(UnavailableError, match=flag):
        client.generate("abc", model="a")
    refusal = post(servers.url, "/v1/load_lora_adapter", {"lora_name": "x", "lora_path": "a"})
    assert refusal.status_code == 400 and flag in refusal.text
    with pytest.raises(ModelNotFoundError):
        client.generate("abc", model="x")


def test_every_http_route_takes_an_adapter_and_answers_under_its_name(servers, target, adapters):
    servers.router(target, [servers.verifier(lora_rig(target))], loras=adapters.paths)
    generating = {
        "/v1/chat/completions": {"messages": CHAT, "max_tokens": 2},
        "/v1/completions": {"prompt": ["abc", "de"], "max_tokens": 2},
        "/v1/responses": {"input": "abc", "max_output_tokens": 2},
        "/v1/messages": {"messages": CHAT, "max_tokens": 2},
    }
    for path, body in generating.items():
        assert post(servers.url, path, body | {"model": "b"}).json()["model"] == "b"
    assert servers.metrics(servers.address)("adapter_requests_total", adapter="b") == 4
    others = {
        "/v1/messages/count_tokens": {"messages": CHAT},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [5]},
    }
    for path, body in others.items():
        assert [post(servers.url, path, body | {"model": name}).status_code for name in "bx"] == [200, 404]
    listed = get(servers.url, "/v1/models").json()["data"]
    assert [(one["id"], one["parent"], one["root"]) for one in listed] == [
        ("tiny", None, "tiny"),
        *((name, "tiny", path) for name, path in adapters.paths.items()),
    ]
    assert get(servers.url, "/v1/models/b").json() == listed[2]
