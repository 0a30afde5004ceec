import ctypes
from dataclasses import replace
from unittest import mock

import pytest
import torch

from foredraft.errors import SetupError
from foredraft_cli import serve
from foredraft_cli.gpus import GpuAssignment, GpuRequirements, assign_gpus, visible_gpus

ONE_OF_EACH = GpuRequirements(verifiers=1, tp=1, device="auto", drafters=1, draft_device="auto")


@pytest.mark.parametrize(
    ("gpus", "demand", "verifiers", "drafters"),
    [
        ("", {"verifiers": 2}, ["", ""], [""]),
        ("a", {}, ["a"], ["a"]),
        ("abcd", {"verifiers": 2, "drafters": 3}, ["a", "b"], ["c", "d", "c"]),
        ("abcd", {"verifiers": 2, "tp": 2, "drafters": 2}, ["ab", "cd"], ["a", "c"]),
        ("abc", {"verifiers": 2, "draft_device": "cuda:0"}, ["b", "c"], [""]),
        ("ab", {"verifiers": 2, "draft_device": "cpu"}, ["a", "b"], [""]),
        ("ab", {"verifiers": 5, "device": "cpu", "drafters": 2}, [""] * 5, ["a", "b"]),
        ("ab", {"verifiers": 2, "device": "cuda:0", "sized_caches": True}, ["", ""], ["b"]),
    ],
)
def test_verifiers_get_their_own_gpus_and_drafters_what_is_spare(gpus, demand, verifiers, drafters):
    seats = assign_gpus(list(gpus), replace(ONE_OF_EACH, **demand))
    assert [["".join(seat.gpus) for seat in group] for group in seats] == [verifiers, drafters]


def test_a_colocated_draft_models_gpu_is_renumbered_for_each_verifier():
    demand = GpuRequirements(2, 1, "cuda", 0, "cuda:0", colocated=True)
    assert assign_gpus(["a", "b"], demand)[0] == [
        GpuAssignment(("b", "a"), "cuda:1"),
        GpuAssignment(("a",), "cuda:0"),
    ]


@pytest.mark.parametrize(
    ("demand", "cause"),
    [
        ({"verifiers": 2, "tp": 2}, r"2 verifiers at --tp 2 need 4 GPUs, and 3 are visible \(4,6,7\)"),
        ({"verifiers": 2, "device": "cuda:1"}, "names one GPU for 2 verifiers"),
        ({"draft_device": "cuda:3"}, "there is no cuda:3: 3 GPUs are visible"),
    ],
)
def test_too_few_gpus_are_refused_with_the_numbers(demand, cause):
    with pytest.raises(SetupError, match=cause):
        assign_gpus(["4", "6", "7"], replace(ONE_OF_EACH, **demand))


def test_serve_shares_out_the_gpus_that_the_user_left_it(target, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus() == ["0", "1", "2", "3"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,GPU-f00, 2,5")
    with mock.patch.object(serve, "Launcher", return_value=mock.AsyncMock()) as launcher:
        serve.serve(
            str(target),
            draft=str(target),
            verifiers=2,
            prefill_verifiers=1,
            port=0,
            http_port=0,
            context=mock.Mock(),
        )
    workers = launcher.call_args.args[0]
    assert [(child.role, child.environment["CUDA_VISIBLE_DEVICES"]) for child in workers] == [
        ("verifier", "7"),
        ("verifier", "GPU-f00"),
        ("verifier", "2"),
        ("drafter", "5"),
    ]
