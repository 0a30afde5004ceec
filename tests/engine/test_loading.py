import json
import shutil
from fnmatch import fnmatch
from fractions import Fraction
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from foredraft.errors import SetupError
from foredraft_common.model_files import check_same_tokenizer, locate
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.runner import Runner
from support.tiny_models import save_model


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder, **options):
    return Runner(folder, CpuBackend(**options), 4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "unsupported architecture MambaForCausalLM"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_type is 'dynamic'"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 96}, "gate_proj.* of shape"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(SetupError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"],
)
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    with pytest.raises(SetupError, match=name):
        load(folder)


def test_shards_load_like_one_file_and_report_progress(target, folder):
    (folder / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(target).save_pretrained(folder, max_shard_size="50KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    shares = []
    runner = Runner(folder, CpuBackend(), 4, lambda done, total: shares.append(done / total))
    assert runner.fingerprint == load(target).fingerprint
    assert shares == sorted(shares)
    assert 0.95 < shares[-1] <= 1


def test_the_fingerprint_covers_what_decides_the_text_and_nothing_else(target, draft, folder):
    edit_json(folder / "config.json", rms_norm_eps=0.01)
    different = [load(target), load(draft), load(folder), load(target, int8=True)]
    assert len({runner.fingerprint for runner in different}) == len(different)
    assert Runner(target, CpuBackend(threads=3), 9).fingerprint == different[0].fingerprint


def test_end_tokens_are_the_union_of_every_setting(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9])
    edit_json(folder / "config.json", eos_token_id=8)
    assert load(folder).eos_token_ids == {2, 7, 8, 9}


def test_tokenizers_are_compared_by_their_ids_not_by_table_size(target, tmp_path):
    check_same_tokenizer(target, save_model(tmp_path / "padded", vocab_size=320))
    with pytest.raises(SetupError, match=r"token '\(' has id 11 in the draft model and 10 in the served"):
        check_same_tokenizer(target, save_model(tmp_path / "swapped", swap=(10, 11)))


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes a folder the one model on a stand-in for Hugging Face, and returns where downloads go."""

    def publish(source):
        snapshot = tmp_path / "commit"
        snapshot.mkdir()

        def download(model, *, allow_patterns, **_):
            for path in source.iterdir():
                if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                    shutil.copy(path, snapshot)
            return snapshot

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return snapshot

    return publish


def test_only_the_shards_of_named_tensors_are_fetched_and_needed(target, folder, publish):
    (folder / "model.safetensors").unlink()
    model = AutoModelForCausalLM.from_pretrained(target)
    model.save_pretrained(folder, max_shard_size="50KB")
    snapshot = publish(folder)
    assert locate("lab/model", weights=True, tensors=["model.embed_tokens.", "lm_head."]) == snapshot
    assert len(list(snapshot.glob("*.safetensors"))) == 2 < len(list(folder.glob("*.safetensors")))
    assert torch.equal(Checkpoint(snapshot).read("lm_head.weight", 259, 64), model.lm_head.weight)
    with pytest.raises(SetupError, match=r"lack the file model-0000.*, which holds model\.layers\.0"):
        load(snapshot)


def test_shards_are_fetched_by_the_names_in_their_index(target, folder, publish):
    (folder / "model.safetensors").rename(folder / "layers-0.safetensors")
    files = dict.fromkeys(load_file(folder / "layers-0.safetensors"), "layers-0.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "consolidated.safetensors").touch()
    snapshot = publish(folder)
    assert load(locate("lab/model", weights=True)).fingerprint == load(target).fingerprint
    assert not (snapshot / "consolidated.safetensors").exists()


def test_a_header_is_not_parsed_again_for_each_tensor(tmp_path, monkeypatch):
    stored = {f"expert.{at}": torch.randn(at + 1, 701).bfloat16() for at in range(9)}
    stored |= {"scale": torch.tensor(2.5), "empty": torch.ones(0, 3), "double": torch.randn(3).double()}
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    checkpoint, opened = Checkpoint(tmp_path), Mock(wraps=safe_open)
    monkeypatch.setattr("foredraft_engine.checkpoint.safe_open", opened)
    for name, tensor in stored.items():
        assert torch.equal(checkpoint.read(name, *tensor.shape, dtypes=("BF16", "F32", "F64")), tensor)
    assert opened.call_count == 2


def save_torch_file(folder, content, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(content, folder / "pytorch_model.bin")
    return folder


def test_an_eagle_drafter_is_fetched_and_read_in_torchs_format_without_a_tokenizer(tmp_path, publish):
    content = {"fc.weight": torch.randn(6, 4).half().T, "d2t": torch.arange(5)}
    publish(save_torch_file(tmp_path / "eagle", content, draft_vocab_size=5))
    checkpoint = Checkpoint(locate("lab/eagle", weights=True))
    assert torch.equal(checkpoint.read("fc.weight", 4, 6, rows=range(1, 3)), content["fc.weight"][1:3])
    assert torch.equal(checkpoint.read("d2t", 5, dtypes=("I64",)), content["d2t"])


def test_torchs_format_is_taken_for_no_other_model_and_with_nothing_but_tensors(tmp_path, publish):
    plain = save_torch_file(tmp_path / "plain", {"lm_head.weight": torch.ones(2, 2)}, model_type="llama")
    publish(plain)
    assert not (locate("lab/plain", weights=True) / "pytorch_model.bin").exists()
    with pytest.raises(SetupError, match=r"no model\.safetensors.*pytorch_model\.bin.*save_pretrained"):
        Checkpoint(plain)
    with pytest.raises(SetupError, match="plain tensors"):
        Checkpoint(save_torch_file(tmp_path / "eagle", {"d2t": Fraction(1, 2)}, draft_vocab_size=5))
