"""Adapters as PEFT saves them: what their digest covers, and what is refused."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from foredraft.errors import SetupError
from foredraft_common.adapters import CONFIG, WEIGHTS, BaseShape, read_adapter
from foredraft_engine.config import ModelConfig
from support.adapters import save_adapter

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tmp_path_factory, target):
    return save_adapter(tmp_path_factory.mktemp("adapter"), target, rank_pattern={"down_proj": 6})


@pytest.fixture(scope="module")
def shape(target):
    return BaseShape.read(target)


@pytest.fixture
def changed(saved, tmp_path):
    """A tensor of None is removed."""

    def change(tensors=(), **settings):
        config = json.loads((saved / CONFIG).read_text()) | settings
        (tmp_path / CONFIG).write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
        weights = load_file(saved / WEIGHTS) | dict(tensors)
        save_file({name: one for name, one in weights.items() if one is not None}, tmp_path / WEIGHTS)
        return str(tmp_path)

    return change


def test_the_digest_covers_what_changes_the_result_and_nothing_else(saved, shape, changed, target):
    assert shape == ModelConfig.read(target).base_shape
    first = read_adapter(str(saved), shape)
    assert (first.source, first.rank) == (str(saved), 6)
    assert read_adapter(changed(lora_dropout=0.3, target_modules=r".*_proj"), shape).digest == first.digest
    changes = [
        {"lora_alpha": 9},
        {"use_rslora": True},
        {"alpha_pattern": {"v_proj": 1}},
        {"tensors": {f"{QUERY}.lora_A.weight": torch.ones(4, 64)}},
    ]
    assert len({first.digest, *(read_adapter(changed(**one), shape).digest for one in changes)}) == 5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"target_parameters": ["mlp.experts"]}, "target_parameters"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"r": 0}, "r in .* positive"),
        ({"r": 8}, "has shape"),
        ({"lora_alpha": "16"}, "lora_alpha in"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern in"),
        ({"exclude_modules": r"(.|.|.|\w)*\d"}, "exclude_modules in .* quick"),
        ({"exclude_modules": ["up_proj"]}, "up_proj.*would not be applied"),
        ({"layers_to_transform": 0}, r"layers\.1.*would not be applied"),
        ({"tensors": {"base_model.model.lm_head.lora_A.weight": torch.ones(4, 64)}}, "lm_head"),
        ({"tensors": {QUERY.replace(".0.", ".2.") + ".lora_A.weight": torch.ones(4, 64)}}, r"layers\.2"),
        ({"tensors": {f"{QUERY}.lora_A.weight": torch.ones(4, 65)}}, "another model"),
        ({"tensors": {f"{QUERY}.lora_A.weight": torch.ones(4, 64, dtype=torch.int8)}}, "type I8"),
        ({"tensors": {f"{QUERY}.lora_A.weight": torch.full((4, 64), torch.nan).half()}}, "NaN"),
        ({"tensors": {f"{QUERY}.lora_B.weight": None}}, "no lora_B"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(shape, changed, change, words):
    with pytest.raises(SetupError, match=words):
        read_adapter(changed(**change), shape)


def test_missing_and_broken_files_are_explained(shape, changed, tmp_path, target):
    with pytest.raises(SetupError, match="rank 6, and --max-lora-rank is 5"):
        read_adapter(folder := changed(), shape, 5)
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes()[:-1])
    with pytest.raises(SetupError, match="cannot read the weights"):
        read_adapter(folder, shape)
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    for name, words in (
        (folder, "convert it"),
        (target, "no PEFT adapter"),
        (tmp_path / "x", "no such folder"),
    ):
        with pytest.raises(SetupError, match=words):
            read_adapter(str(name), shape)


def test_a_hub_name_is_pinned_to_its_commit(saved, shape, tmp_path, monkeypatch):
    snapshot, revisions = shutil.copytree(saved, tmp_path / ("c" * 40)), []
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda name, revision, **_: revisions.append(revision) or snapshot,
    )
    found = read_adapter("team/sql", shape)
    assert found.source == f"team/sql@{snapshot.name}"
    assert read_adapter(found.source, shape) == found
    assert revisions == [None, snapshot.name]
