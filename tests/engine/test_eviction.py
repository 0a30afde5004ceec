"""Calibration, its file, and the choice of the tokens that stay."""

import cmath
import math
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from foredraft.errors import SetupError
from foredraft_cli.main import app
from foredraft_engine.backends import factory
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.eviction.calibration import calibrate
from foredraft_engine.eviction.scoring import Scorer, score
from foredraft_engine.eviction.statistics import QueryStatistics, identify_weights
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.kv_budget import KvBudget
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from foredraft_engine.step_costs import StepCosts
from support.budgets import calibrated_budget
from support.rig import random_tokens
from support.slots import read_slots
from support.tiny_models import FAMILY_SETTINGS, save_model


@pytest.fixture(scope="module")
def budget(target, tmp_path_factory):
    return calibrated_budget(target, tmp_path_factory.mktemp("statistics") / "target.safetensors")


def read(budget, folder):
    return QueryStatistics.read(Path(budget.statistics), folder, ModelConfig.read(folder))


def filled(target, budget, blocks=range(10), backend=None):
    runner = Runner(target, backend or CpuBackend(), 24, budget=budget)
    runner.forward([Segment(random_tokens(160), list(blocks), 0, 0, 0)])
    return runner


def slots(runner, count, blocks=range(10)):
    """`[layer, kv head, slot, key and value]`."""
    return read_slots(runner.executable, blocks, count).movedim(0, 2).flatten(3)


def kept_slots(runner):
    before = slots(runner, 160)
    runner.compact(range(10), 160)
    same = (slots(runner, 32)[:, :, :, None] == before[:, :, None]).all(-1)
    assert (same.sum(-1) == 1).all()
    return same.int().argmax(-1)


@pytest.mark.parametrize("family", ["llama, biased, linear", "qwen3"])
def test_statistics_are_the_means_of_the_queries_that_transformers_gives_to_rope(tmp_path, family):
    folder, tokens = save_model(tmp_path, **FAMILY_SETTINGS[family]), random_tokens(600)
    model, seen = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for layer in model.model.layers:
        last = getattr(layer.self_attn, "q_norm", layer.self_attn.q_proj)
        last.register_forward_hook(lambda _, __, output: seen.append(output.flatten(2)[0]))
    with torch.no_grad():
        # The context is 512 tokens.
        model(torch.tensor([tokens[:512]]))
        model(torch.tensor([tokens[512:]]))
    queries = torch.cat([torch.stack(seen[:2]), torch.stack(seen[2:])], dim=1).unflatten(2, (4, -1))
    bands = torch.complex(*queries.chunk(2, dim=-1))
    for backend in (ReferenceBackend(), CpuBackend()):
        ours = calibrate(folder, backend, tokens)
        assert (torch.complex(ours.mean_real, ours.mean_imag) - bands.mean(1)).abs().max() < 0.02
        assert (ours.mean_magnitude - bands.abs().mean(1)).abs().max() < 0.02


def test_scores_follow_the_published_formula(target, budget):
    stats, rope, position, layer = read(budget, target), ModelConfig.read(target).attention[0].rope, 5000, 1
    torch.manual_seed(0)
    unturned = torch.randn(2, 40, 8, dtype=torch.complex128)
    places = torch.randperm(position)[:40]
    cached = unturned * torch.exp(1j * places[:, None].double() * torch.tensor(rope.frequencies).double())

    def plain(head, key, place):
        total = 0.0
        for band, frequency in enumerate(rope.frequencies):
            mean = complex(stats.mean_real[layer, head, band], stats.mean_imag[layer, head, band])
            phase = cmath.phase(mean) - cmath.phase(key[band])
            angles = [frequency * (position + 2**power - place) + phase for power in range(17)]
            total += abs(mean) * abs(key[band]) * statistics.fmean(map(math.cos, angles))
            total += (float(stats.mean_magnitude[layer, head, band]) - abs(mean)) * abs(key[band])
        return total

    pairs = [list(zip(keys, places.tolist(), strict=True)) for keys in unturned.tolist()]
    raw = torch.tensor([[plain(head, *pair) for pair in pairs[head // 2]] for head in range(4)])
    standard = (raw - raw.mean(1, keepdim=True)) / raw.std(1, correction=0, keepdim=True)
    keys = torch.cat([cached.real, cached.imag], dim=-1).float()
    ours = score(Scorer(stats, range(4), rope).queries(position)[layer], keys)
    assert (ours - standard.view(2, 2, 40).amax(1)).abs().max() < 0.005
    second_rank = score(Scorer(stats, range(2, 4), rope).queries(position)[layer], keys[1:])
    assert torch.equal(second_rank, ours[1:])


def test_no_bit_of_a_score_depends_on_the_order_of_a_sum():
    torch.manual_seed(0)
    queries, keys = torch.randint(-(2**14), 2**14, (8, 3, 64)).double(), torch.randn(2, 3000, 2, 64)
    bands, tokens = torch.randperm(64), torch.randperm(3000)
    shuffled = score(queries[..., bands].flatten(1), keys[:, tokens][..., bands].flatten(2))
    assert torch.equal(shuffled, score(queries.flatten(1), keys.flatten(2))[:, tokens])


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
def test_each_head_keeps_its_first_its_latest_and_its_best_tokens_in_order(target, budget, backend):
    runner = filled(target, budget, backend=backend())
    queries = Scorer(read(budget, target), range(4), runner.config.attention[0].rope).queries(160)
    keys = slots(runner, 144)[:, :, 4:, :16].float()
    best = torch.stack([score(*pair) for pair in zip(queries, keys, strict=True)]).topk(12).indices + 4
    kept = kept_slots(runner).flatten(0, 1).tolist()
    assert kept == [[0, 1, 2, 3, *sorted(one), *range(144, 160)] for one in best.flatten(0, 1).tolist()]
    assert len(set(map(tuple, kept))) == 4


def test_without_statistics_the_first_and_the_latest_tokens_stay(target):
    assert (
        kept_slots(filled(target, KvBudget(32))).flatten(0, 1).tolist()
        == [[0, 1, 2, 3, *range(132, 160)]] * 4
    )


def test_the_earlier_token_wins_a_tie(target, budget, tmp_path):
    zeros, path = torch.zeros(2, 4, 8), tmp_path / "flat"
    path.write_bytes(QueryStatistics(zeros, zeros + 0, zeros + 0, identify_weights(target), 1).to_bytes())
    kept = kept_slots(filled(target, KvBudget(32, str(path))))
    assert kept.flatten(0, 1).tolist() == [[*range(16), *range(144, 160)]] * 4


def test_neither_the_pages_nor_the_threads_change_what_is_kept(target, budget):
    scattered = [20, 3, 11, 0, 7, 23, 5, 16, 2, 9]
    one, other = filled(target, budget), filled(target, budget, scattered, CpuBackend(threads=3))
    one.compact(range(10), 160)
    other.compact(scattered, 160)
    assert torch.equal(slots(one, 32), slots(other, 32, scattered))


def test_the_fingerprint_follows_the_budget_and_the_numbers_but_not_their_path(target, budget, tmp_path):
    other = calibrated_budget(target, tmp_path / "other", seed=1)
    moved = KvBudget(32, str(shutil.copy(budget.statistics, tmp_path / "moved")))
    budgets = [None, KvBudget(32), KvBudget(48), replace(budget, tokens=48), other, budget, moved]
    fingerprints = [Runner(target, CpuBackend(), 1, budget=one).fingerprint for one in budgets]
    assert len(set(fingerprints)) == 6 and fingerprints[-1] == fingerprints[-2]


def test_the_context_is_the_models_once_the_pool_holds_the_budget(target, budget):
    assert [Runner(target, CpuBackend(), size, budget=budget).context_length for size in (9, 10)] == [
        144,
        512,
    ]
    runner = Runner(target, CpuBackend(), 10, budget=budget)
    # A GPU is timed on more rows than this pool holds.
    runner.on_gpu = True
    assert StepCosts.measure(runner).seconds(1) > 0


def test_statistics_for_another_model_are_refused(budget, draft, tmp_path):
    with pytest.raises(SetupError, match="made for another model, with other weights"):
        Runner(draft, CpuBackend(), 10, budget=budget)
    with pytest.raises(SetupError, match="made for another model, with other layers or heads"):
        Runner(save_model(tmp_path, num_hidden_layers=1), CpuBackend(), 10, budget=budget)


def test_a_model_is_the_same_however_its_weights_are_split_over_files(target, tmp_path):
    AutoModelForCausalLM.from_pretrained(target).save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert identify_weights(tmp_path) == identify_weights(target)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"version": "2"}, {}, "have version 2, and this release reads version 1"),
        ({"format": "pt"}, {}, "holds no KV statistics"),
        ({"tokens": "many"}, {}, "cannot read the KV statistics"),
        ({}, {"mean_imag": torch.full((2, 4, 8), math.nan)}, "are damaged"),
        (None, {}, "cannot read the KV statistics"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(target, budget, tmp_path, metadata, tensors, message):
    path = tmp_path / "file"
    path.write_bytes(Path(budget.statistics).read_bytes()[:-9])
    if metadata is not None:
        with safe_open(budget.statistics, "pt") as file:
            save_file(load_file(budget.statistics) | tensors, path, file.metadata() | metadata)
    with pytest.raises(SetupError, match=message):
        Runner(target, CpuBackend(), 10, budget=KvBudget(32, str(path)))


def test_a_file_of_version_1_is_still_read_and_still_names_its_model(target, tmp_path):
    weights = {"small": torch.ones(3, dtype=torch.bfloat16), "large": torch.arange(300_000.0).view(600, 500)}
    save_file(weights, tmp_path / "model.safetensors")
    path = Path(__file__).with_name("kv_statistics_format_1.safetensors")
    stored = QueryStatistics.read(path, tmp_path, ModelConfig.read(target))
    counting = torch.arange(64.0).view(2, 4, 8)
    assert torch.equal(stored.mean_real, counting) and torch.equal(stored.mean_imag, -counting)
    assert torch.equal(stored.mean_magnitude, 2 * counting) and stored.tokens == 300


def test_what_a_budget_cannot_work_with_is_refused(target, tmp_path):
    for tokens in (16, 100):
        with pytest.raises(SetupError, match=f"a multiple of 16 and at least 32, not {tokens}"):
            KvBudget(tokens)
    with pytest.raises(SetupError, match="cannot be combined with a drafter that reads hidden states"):
        Runner(target, CpuBackend(), 10, budget=KvBudget(32), hidden_states=HiddenStateSpec((1,), 64))
    with pytest.raises(SetupError, match="sliding-window"):
        Runner(save_model(tmp_path, **FAMILY_SETTINGS["mistral"]), CpuBackend(), 10, budget=KvBudget(32))


def test_the_command_writes_statistics_that_a_verifier_takes(target, tmp_path):
    text, output = tmp_path / "text", tmp_path / "statistics"

    def command(content, *flags):
        text.write_bytes(content)
        arguments = ["calibrate", target, "--text", text, "--output", output, "--threads=1", *flags]
        return CliRunner().invoke(app, list(map(str, arguments)))

    assert "has 5 tokens, and calibration needs at least 256" in str(command(b"short").exception)
    assert "as UTF-8 text" in str(command(b"\xff" * 999).exception)
    assert "cannot write" in str(command(b"a" * 999, "--output", tmp_path / "no" / "file").exception)
    assert "would overwrite --text" in str(command(b"a" * 999, "--output", text).exception)
    assert not output.exists()
    assert command(b"Some words. " * 99, "--tokens=700").exit_code == 0
    assert read(KvBudget(32, str(output)), target).tokens == 700


def test_the_command_refuses_a_model_before_it_needs_the_weights(target, tmp_path, monkeypatch):
    (text := tmp_path / "text").write_text("Some words. " * 99)

    def refusal(folder):
        (folder / "model.safetensors").unlink()
        arguments = ["calibrate", folder, "--text", text, "--output", tmp_path / "out", "--device=cpu"]
        return str(CliRunner().invoke(app, list(map(str, arguments))).exception)

    assert "sliding-window" in refusal(save_model(tmp_path / "windowed", **FAMILY_SETTINGS["mistral"]))
    monkeypatch.setattr(factory, "memory_bytes", lambda: 1000)
    assert "the whole model on one device" in refusal(shutil.copytree(target, tmp_path / "large"))
