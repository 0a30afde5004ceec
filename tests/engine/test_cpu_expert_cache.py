"""The `cpu` back end's expert cache: it moves weights, and changes no bit."""

import gc
import os
import resource
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from foredraft.errors import SetupError
from foredraft_engine.backends.cpu import expert_file
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.interface import Expert, ExpertCounts
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import ExpertsSpec
from foredraft_engine.step import Segment
from support.logits import load, logits_in_chunks
from support.rig import random_tokens
from support.tiny_models import FAMILY_SETTINGS, save_model

TOKENS = random_tokens(70)
LAYERS, SPEC = 4, ExpertsSpec(8, 2, 64, 32)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def open_files(folder):
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    return [link for link in links if os.path.realpath(link).startswith(str(folder))]


class Stack:
    """Mixtures in a row. Token `t` takes experts `t` and `t + 1` in each, and guesses `shift` further on."""

    def __init__(self, target, share, spec=SPEC, shift=None, between=None, **options):
        torch.manual_seed(0)
        backend = CpuBackend(threads=2, expert_cache=share, **options)
        shapes = [(spec.inner, spec.hidden)] * 2 + [(spec.hidden, spec.inner)]
        weights = Expert(*(torch.randn(shape).bfloat16() / 16 for shape in shapes))
        layers = [
            backend.experts(spec, lambda at: weights._replace(down=weights.down.roll(at, 0)))
            for _ in range(LAYERS)
        ]
        logits = 2 * torch.eye(spec.count) + torch.eye(spec.count).roll(1, 1)
        tables = torch.randn(spec.count, spec.hidden), logits, logits.roll(shift or 0, 1)
        # Ranks are a way to stop a step between its layers.
        ranks = between and SimpleNamespace(
            rank=0, size=1, sum=lambda x: between(self) or x, join=lambda x: x
        )

        def forward(ops):
            rows, routing, guess = (ops.embed(backend.matrix(table)) for table in tables)
            for experts, following in zip(layers, [*layers[1:], None], strict=True):
                ahead = (guess, following) if following and shift is not None else None
                rows = ops.add(rows, ops.sum_ranks(ops.experts(rows, routing, experts, ahead)))
            return rows

        self.model = backend.compile(forward, ModelConfig.read(target), 1, ranks)
        self.counts = self.model.expert_counts

    def run(self, *tokens):
        return self.model.run([Segment(tokens, [0], 0, 0, 0)]).clone()


@pytest.mark.parametrize(("family", "int8"), [("granite", False), ("gpt-oss", True), ("gemma 4 moe", False)])
def test_no_bit_and_no_fingerprint_depends_on_the_share(tmp_path, family, int8):
    folder = save_model(tmp_path / "model", **FAMILY_SETTINGS[family])
    whole = load(folder, None, int8=int8)
    exact = logits_in_chunks(whole, TOKENS, 70)
    assert whole.executable.expert_counts() == ExpertCounts()
    for share in (0.5, 0.25, 0):
        runner = load(folder, None, int8=int8, expert_cache=share)
        assert runner.fingerprint == whole.fingerprint
        for chunk in (1, 5, 70):
            assert torch.equal(logits_in_chunks(runner, TOKENS, chunk), exact)
        assert runner.executable.expert_counts().misses > 70


@pytest.mark.parametrize("share", [0, 0.1, 0.3])
@pytest.mark.parametrize("shift", [0, 1, 3])
def test_experts_that_arrive_in_pieces_or_were_guessed_wrongly_change_no_bit(target, share, shift):
    large = ExpertsSpec(8, 2, 512, 512)
    whole, cached = (Stack(target, one, large, shift) for one in (1, share))
    for rows in (1, 1, 2, 1, 8, 1, 3, 1):
        tokens = torch.randint(8, (rows,)).tolist()
        assert torch.equal(cached.run(*tokens), whole.run(*tokens))


def test_an_expert_is_loaded_once_for_all_its_rows_and_then_stays(target):
    stack = Stack(target, 0.5)
    stack.run(0, 1, 0, 1)
    cold = stack.counts()
    assert cold[:3] == (0, 3 * LAYERS, 0)
    assert 1 <= cold.bytes_moved / (cold.misses * 3 * SPEC.hidden * SPEC.inner * 2) < 1.5
    stack.run(1)
    assert stack.counts() == cold._replace(hits=2 * LAYERS)


def test_steps_that_outgrow_the_pool_still_hit(target):
    stack = Stack(target, 0.5)
    stack.run(*range(8))
    for _ in range(3):
        before = stack.counts().hits
        stack.run(*range(8))
        # All but the slots that one layer passes through. Evicting the least recently used gives none.
        assert 16 - SPEC.count <= stack.counts().hits - before <= 16


def test_a_busy_expert_outlasts_those_that_pass_by(target):
    stack = Stack(target, 0.5)
    for token in (0, 0, 0, 0, 2, 4, 6):
        stack.run(token)
    misses = stack.counts().misses
    stack.run(0)
    assert stack.counts().misses == misses


def test_right_guesses_are_loaded_before_their_layer_runs(target):
    plain = Stack(target, 0.5)
    plain.run(0)
    each_layer, pauses = plain.counts().bytes_moved // LAYERS, iter([0, 0, 0, 2, 3, 4, 4])

    def await_guesses(stack):
        layers = next(pauses)
        wait_until(lambda: stack.counts().bytes_moved >= layers * each_layer)

    stack = Stack(target, 0.5, shift=0, between=await_guesses)
    assert torch.equal(stack.run(0), plain.run(0))
    assert stack.counts() == (2 * (LAYERS - 1), 2, 2 * (LAYERS - 1), plain.counts().bytes_moved)


def test_the_file_has_no_name_bypasses_the_page_cache_and_goes_with_the_model(target, cache_folder):
    stack = Stack(target, 0)
    stack.run(0)
    (link,) = open_files(cache_folder)
    assert not any(path.is_file() and path.parent == cache_folder for path in cache_folder.iterdir())
    assert int(Path("/proc/self/fdinfo", link.name).read_text().split()[3], 8) & os.O_DIRECT
    del stack
    gc.collect()
    wait_until(lambda: not open_files(cache_folder))


def test_only_the_share_is_ever_in_memory(target):
    spec, process = ExpertsSpec(8, 2, 1024, 1024), psutil.Process()
    before = process.memory_info().rss
    stack = Stack(target, 0.125, spec)
    stack.run(*range(8))
    assert process.memory_info().rss - before < 0.6 * stack.counts().bytes_moved


def test_a_full_disk_is_refused_with_advice(target):
    ModelConfig.read(target)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
    try:
        with pytest.raises(SetupError, match=r"File too large.*FOREDRAFT_CACHE_DIR"):
            Stack(target, 0.5)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_failed_read_ends_its_step_and_leaves_no_broken_expert(target, cache_folder):
    stack, exact = Stack(target, 0.5, shift=0), Stack(target, 1).run(2, 5)
    (link,) = open_files(cache_folder)
    content = link.read_bytes()
    link.write_bytes(content[: len(content) // 2])
    with pytest.raises(RuntimeError, match="cannot read the expert cache's file: Input/output error"):
        stack.run(2, 5)
    with link.open("ab") as file:
        file.write(content[len(content) // 2 :])
    assert torch.equal(stack.run(2, 5), exact)


def test_a_step_does_not_wait_for_ever_for_a_slow_disk(target, monkeypatch):
    monkeypatch.setattr(expert_file, "_DEADLINE_S", 0.01)
    with pytest.raises(RuntimeError, match="no expert arrived in time"):
        Stack(target, 0.5, tier_bytes_per_second=1000).run(0)


@pytest.mark.parametrize("share", [-0.1, 1.5, float("nan")])
def test_a_share_lies_between_0_and_1(share):
    with pytest.raises(SetupError, match="between 0 and 1"):
        CpuBackend(expert_cache=share)
