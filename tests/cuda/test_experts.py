"""Routing and the expert cache. The experts' products have kernel checks of their own."""

import random
from collections import OrderedDict
from functools import partial
from unittest import mock

import pytest
import torch

from foredraft.errors import SetupError
from foredraft_engine.backends.cuda import executable
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.device import Device, Gpu, open_device
from foredraft_engine.backends.cuda.expert_cache import ExpertCache
from foredraft_engine.backends.cuda.kernels import layout, offload
from foredraft_engine.backends.cuda.kernels.routing import route
from foredraft_engine.backends.interface import Expert, ExpertCounts
from foredraft_engine.layer_specs import ExpertsSpec
from foredraft_engine.quantised import Quantised
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from support.interpreter import TakingTurns, freeze
from support.logits import rounding_error, their_logits
from support.shards import join_ranks, on_each
from support.tiny_models import FAMILY_SETTINGS, save_model

SPEC = ExpertsSpec(4, 2, 32, 16)
# Both of the larger ones are padded, and the first wants no logits.
STEPS = [[Segment([5, 6, 7], [0], 0, 0, 0)], [Segment([8], [0], 3, 3, 1)], [Segment([9, 4, 3], [0], 4, 4, 3)]]


class Layers:
    """Layers of random experts in a cache."""

    def __init__(self, where, count, share):
        def read(index):
            return Expert(torch.randn(16, 32), torch.randn(16, 32), torch.randn(32, 16))

        backend, self.device = CudaBackend(where, expert_cache=share), open_device(where)
        self.layers = [backend.experts(SPEC, read) for _ in range(count)]
        self.cache = ExpertCache(self.device, self.layers, share)
        self.size = self.layers[0].form.size

    def tally(self, experts):
        return torch.tensor([index in experts for index in range(SPEC.count)]).to(
            self.device.where, torch.int32
        )

    def use(self, layer, experts, ahead=()):
        records, slots = self.cache.fetch(self.layers[layer], self.tally(experts))
        if ahead:
            self.cache.fetch_ahead(self.layers[layer + 1], self.tally(ahead))
            self.device.fence()()
        assert torch.equal(
            records[slots[list(experts)].long()].cpu(), self.layers[layer].records[list(experts)]
        )

    def counts(self):
        self.cache.settle()
        self.cache.report()
        self.device.fence()()
        return self.cache.counts()

    def resident(self):
        return {
            divmod(at, SPEC.count) for at, slot in enumerate(self.cache.books.slots.tolist()) if slot >= 0
        }


def test_a_row_of_nan_takes_experts_that_exist_and_padding_takes_none(device):
    logits = torch.tensor([[[torch.nan] * 4, [-torch.inf, 0.0, -0.0, 0.0], [9, 0, 0, 9]]], device=device)
    logits[0, 0].view(torch.int32).fill_(-1)
    plan, tally = (torch.tensor(words, dtype=torch.int32, device=device) for words in ([2], [0] * 4))
    routing = route(logits, SPEC, plan, layout.ROWS, tally)
    assert tally.tolist() == [1, 2, 1, 0]
    assert routing.weights[:, 1].tolist() == [0.5, 0.5]


def test_the_least_recently_used_expert_of_any_layer_leaves_first(device):
    layers, expected, generator, hits = Layers(device, 3, 0.5), OrderedDict(), random.Random(0), 0
    for _ in range(25):
        used = generator.randrange(3), generator.randrange(3)
        layers.use(used[0], used[1:])
        hits += expected.pop(used, 0)
        expected[used] = 1
        if len(expected) > 6:
            expected.popitem(last=False)
        assert layers.resident() == set(expected)
    assert layers.counts() == ExpertCounts(hits, 25 - hits, 0, (25 - hits) * layers.size)


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_a_guess_spares_the_running_layer_and_a_wrong_one_leaves_first(device):
    layers = Layers(device, 2, 0)
    layers.use(0, (0, 1), ahead=(0, 1, 2))
    assert layers.resident() == {(0, 0), (0, 1), (1, 0), (1, 1)}
    layers.use(1, (1, 3))
    assert layers.resident() == {(0, 0), (0, 1), (1, 1), (1, 3)}
    layers.use(1, (1,))
    assert layers.counts() == ExpertCounts(hits=2, misses=3, prefetched=1, bytes_moved=5 * layers.size)


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_a_copy_that_was_stopped_is_taken_up_where_it_ended(device):
    def copy_two_chunks_each(work):
        with mock.patch.object(offload.tl, "atomic_add", stop_at_every_third_look):
            work()
        return lambda: None

    def stop_at_every_third_look(pointer, *arguments, atomic_add=offload.tl.atomic_add, **options):
        if pointer.handle.data.item() == layers.cache.books.stop.data_ptr():
            looks.append(pointer)
            layers.cache.books.stop.fill_(len(looks) % 3 == 0)
        return atomic_add(pointer, *arguments, **options)

    layers, looks = Layers(device, 2, 0), []
    with mock.patch.object(offload, "_CHUNK_WORDS", 8):
        layers.device.fork = copy_two_chunks_each
        layers.use(0, (0,), ahead=(2,))
        assert layers.size < layers.counts().bytes_moved < 2 * layers.size
        layers.use(1, (2,))
    assert layers.counts() == ExpertCounts(hits=0, misses=2, prefetched=0, bytes_moved=2 * layers.size)


def run_steps(runner):
    return torch.cat([runner.forward(step).to("cpu", copy=True) for step in STEPS])


def test_replayed_steps_have_the_same_bits_at_any_share(device, tmp_path):
    folder = save_model(
        tmp_path, **FAMILY_SETTINGS["qwen3 moe"], num_attention_heads=2, num_key_value_heads=1
    )
    whole = Runner(folder, CudaBackend(device), 1)
    with mock.patch.object(Device, "capture", freeze):
        least = Runner(folder, CudaBackend(device, expert_cache=0), 1)
    assert (len(least.executable.experts.pool), least.fingerprint) == (6, whole.fingerprint)
    with mock.patch.object(executable, "Launcher", side_effect=AssertionError("a step was not replayed")):
        least.forward([Segment([5], [0], 0, 0, 0)]).cpu()
        # Neither padding nor the last layer, which has no output to compute, touches an expert.
        assert least.executable.expert_counts()[:2] == (0, 3)
        logits = run_steps(least)
    assert torch.equal(logits, run_steps(whole))
    assert least.executable.expert_counts().prefetched or device.type == "cuda"
    assert whole.executable.expert_counts() == ExpertCounts()


@pytest.mark.full
@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_they_do_on_two_ranks_with_int8_weights(device, tmp_path):
    folder = save_model(tmp_path, **FAMILY_SETTINGS["granite"])

    def run(share, ranks):
        backend = CudaBackend(device, int8=True, expert_cache=share)
        return run_steps(Runner(folder, backend, 1, ranks=TakingTurns(ranks)))

    cached, whole = (on_each(partial(run, share), join_ranks(2))[0] for share in (0.6, 1))
    assert torch.equal(cached, whole)


@pytest.mark.full
def test_a_row_may_take_more_experts_than_a_kernel_adds_at_once(device, tmp_path):
    settings = FAMILY_SETTINGS["qwen3 moe"] | {"num_experts": 12, "num_experts_per_tok": 10}
    folder = save_model(tmp_path, **settings, num_hidden_layers=1)
    exact = their_logits(folder, [5, 6, 7, 8, 9, 4, 3], torch.float32)[3:]
    assert rounding_error(folder, run_steps(Runner(folder, CudaBackend(device), 1)), exact) < 0.015


def test_the_host_memory_stays_pinned_for_as_long_as_it_is_held():
    runtime = mock.Mock(**{"cudaHostRegister.return_value": 0})
    with mock.patch.multiple(torch.cuda, cudart=lambda: runtime, check_error=mock.Mock()):
        host = Gpu.allocate_pinned(None, 3, 256)
    address = host.fill_(7).data_ptr()
    runtime.cudaHostRegister.assert_called_once_with(address, 768, mock.ANY)
    assert not runtime.cudaHostUnregister.called
    del host
    runtime.cudaHostUnregister.assert_called_once_with(address)


def test_mxfp4_takes_four_bits_a_weight_and_a_byte_a_scale(device):
    weight = Quantised("mxfp4", torch.zeros(128, 128, dtype=torch.uint8), torch.ones(128, 4), 32)
    experts = CudaBackend(device).experts(
        ExpertsSpec(2, 1, 128, 128), lambda index: Expert(weight, weight, weight)
    )
    assert experts.records.nbytes == 2 * 3 * (128 * 128 // 2 + 128 * 4)


def test_a_share_beyond_one_and_experts_of_unlike_formats_are_refused(device):
    with pytest.raises(SetupError, match="from 0 to 1, got 2"):
        CudaBackend(device, expert_cache=2)
    weight, biases = torch.zeros(32, 32), (torch.zeros(32),) * 3
    with pytest.raises(ValueError, match="stored alike"):
        CudaBackend(device).experts(
            SPEC, lambda index: Expert(weight, weight, weight, biases if index else None)
        )
