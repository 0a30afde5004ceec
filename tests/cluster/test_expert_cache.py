"""`--expert-cache`, from the flag to the metrics."""

import logging

import pytest

from foredraft import Client
from foredraft.errors import SetupError
from foredraft_cli.doctor.random_model import GPT_OSS_120B, QWEN3_8B, QWEN3_30B_A3B
from foredraft_cli.loading import Compute, load_target
from foredraft_engine.backends import expert_share, factory
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.config import ModelConfig
from support.metrics import scrape
from support.processes import Role, run, wait_until
from support.ranks import generate, on_ranks
from support.rig import perfect_drafter, random_tokens
from support.tiny_models import FAMILY_SETTINGS, save_model

PROMPTS = [random_tokens(20 + seed, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), **FAMILY_SETTINGS["granite"], num_hidden_layers=4)


def with_memory(monkeypatch, size):
    for module in (expert_share, factory):
        monkeypatch.setattr(module, "memory_bytes", lambda: size)


def test_a_verifier_with_a_cache_gives_the_same_text_and_counts_its_loads(mixture):
    answers = []
    for flags in ((), ("--expert-cache=0.5",)):
        with (
            Role("verifier", mixture, "--port=0", "--http-port=0", *flags) as verifier,
            Role("router", mixture, "--port=0", "--http-port=0", "--verifier", verifier.address) as router,
            Client(router.address) as client,
        ):
            wait_until(lambda: client.status().ready)
            answers.append(client.generate("abc", max_tokens=40, ignore_eos=True, seed=1))
            metrics = scrape(f"{verifier.url}/metrics")
            counts = [metrics(f"expert_cache_{name}_total") for name in ("hits", "misses", "loaded_bytes")]
            assert all(counts) if flags else not any(counts)
    assert len({(tuple(one.token_ids), one.fingerprint) for one in answers}) == 1


@pytest.mark.parametrize("share", ["25", "-0.1", "nan", "half"])
def test_what_is_no_share_is_refused(mixture, share):
    done = run("serve", mixture, f"--expert-cache={share}")
    assert done.returncode == 2
    assert "--expert-cache" in done.stderr


def test_a_model_without_experts_is_refused():
    with pytest.raises(SetupError, match="this model has no experts"):
        expert_share.with_expert_share(
            ModelConfig.parse(QWEN3_8B), BackendChoice("cpu", expert_cache=0.5), None
        )


@pytest.mark.parametrize("shape", [QWEN3_30B_A3B, GPT_OSS_120B])
@pytest.mark.parametrize(("gigabytes", "low", "high"), [(16, 0.05, 0.2), (48, 0.4, 0.6), (96, 1, 1)])
def test_the_share_that_is_chosen_fits_with_a_useful_kv_cache(monkeypatch, shape, gigabytes, low, high):
    with_memory(monkeypatch, gigabytes * 10**9)
    config = ModelConfig.parse(shape)
    choice = expert_share.with_expert_share(config, BackendChoice("cpu"), None)
    assert low <= choice.expert_cache <= high
    assert config.cache.tokens_in(factory.count_blocks(config, choice, None)) >= 8192


def test_weights_that_do_not_fit_are_served_and_the_log_says_how(mixture, monkeypatch, caplog):
    compute = Compute(None, None, 1, 512, device="cpu")
    with load_target(mixture, compute) as whole:
        expected = [one.samples for one in generate(whole, PROMPTS)]
    monkeypatch.setattr(expert_share, "_PROCESS_BYTES", 0)
    with_memory(monkeypatch, whole.config.weight_bytes() + 400 * whole.config.kv_bytes_per_token)
    with caplog.at_level(logging.WARNING), load_target(mixture, compute) as cached:
        assert [one.samples for one in generate(cached, PROMPTS)] == expected
    assert cached.expert_counts().misses
    assert "as with --expert-cache 0." in caplog.text


@pytest.mark.full
def test_ranks_with_a_cache_give_the_same_text(mixture):
    with on_ranks(mixture) as whole:
        expected = generate(whole, PROMPTS)
    drafter = perfect_drafter(*(prompt + one.tokens for prompt, one in zip(PROMPTS, expected, strict=True)))
    with on_ranks(mixture, expert_cache=0.25) as cached:
        results = generate(cached, PROMPTS, drafter)
        assert cached.expert_counts().misses
    assert [one.samples for one in results] == [one.samples for one in expected]
    assert all(one.accepted > 20 for one in results)
    assert cached.fingerprint == whole.fingerprint
