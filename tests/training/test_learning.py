"""A toy drafter learns, and the authors' package agrees about what was written."""

import hashlib
import json

import pytest
import torch
from dflash.model import DFlashDraftModel, dflash_generate
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from foredraft_drafter.training.corpus import Corpus, Entry
from foredraft_drafter.training.example import TrainingExample, Vocabulary
from foredraft_drafter.training.export import export
from foredraft_drafter.training.guide import find_sources
from foredraft_drafter.training.initialisation import choose_vocabulary
from foredraft_drafter.training.network import Network
from foredraft_drafter.training.recipe import Shape, choose_recipe
from foredraft_drafter.training.target import TargetTables
from foredraft_engine.config import ModelConfig
from support.logits import error
from support.trained_drafter import ANSWER_TOKENS

CPU = torch.device("cpu")
HELD_OUT = 20


def load_theirs(folder):
    model, report = DFlashDraftModel.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def test_held_out_acceptance_rises(toy):
    rates = [rate for _, _, rate in toy[1].curve]
    assert rates[0] < 1.2
    assert rates[0] < rates[len(rates) // 2] < rates[-1]
    assert rates[-1] > 2.8


def test_the_authors_package_decodes_with_it_at_the_reported_rate(learnable, toy, monkeypatch):
    monkeypatch.setattr("dflash.model._cuda_time", lambda: 0.0)
    out, history = toy
    drafter, target = load_theirs(out), AutoModelForCausalLM.from_pretrained(learnable, dtype=torch.float32)
    entries, lengths = Corpus(out / "training", {}).entries, []
    for entry in (entries[index] for index in range(HELD_OUT)):
        prompt = entry.tokens[None, : entry.prompt_length]
        result = dflash_generate(drafter, target, prompt, ANSWER_TOKENS, None, return_stats=True)
        assert torch.equal(result.output_ids[0], entry.tokens)
        lengths += result.acceptance_lengths
    assert sum(lengths) / len(lengths) == pytest.approx(history.curve[-1][2], rel=0.03)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_overlapping_blocks_get_the_logits_that_the_authors_compute_one_by_one(learnable, tmp_path, kv_heads):
    torch.manual_seed(0)
    config = ModelConfig.read(learnable)
    tables = TargetTables.read(learnable, config, CPU)
    network = Network(Shape(3, 5, 64, 80, 4, kv_heads, 24, (0, 1)))
    with torch.no_grad():
        for weight in network.parameters():
            drawn = torch.randn_like(weight) * 0.15 + (weight.ndim == 1)
            weight.copy_(drawn.bfloat16())
        network.tap_scales.copy_(2.0 ** torch.randint(-2, 3, (2, 64)))
    export(tmp_path, network, Vocabulary(torch.arange(3), 0), "tiny", config, tables)
    theirs, head = load_theirs(tmp_path), tables.head.float()
    captured_layers, blocks, anchors = (
        torch.randn(30, 2, 64),
        torch.randn(4, 5, 64),
        torch.tensor([17, 1, 30, 18]),
    )
    with torch.no_grad():
        ours = network(captured_layers, blocks, anchors).rows @ head.T
        for logits, block, anchor in zip(ours, blocks, anchors, strict=True):
            hidden = theirs(
                torch.arange(anchor + 5)[None],
                noise_embedding=block[None],
                target_hidden=captured_layers[None, :anchor].flatten(2),
            )
            assert error(logits, hidden[0, 1:] @ head.T) < 1e-5


def test_the_config_names_the_target(learnable, toy):
    ours = json.loads((toy[0] / "config.json").read_text())["foredraft"]
    embedding = load_file(learnable / "model.safetensors")["model.embed_tokens.weight"]
    assert ours == {
        "version": 1,
        "target": str(learnable),
        "target_embedding_sha256": hashlib.sha256(embedding.view(torch.uint8).numpy().tobytes()).hexdigest(),
        "shortlist": ours["shortlist"],
    }
    assert sorted(ours["shortlist"]) == list(range(67, 78))


def test_whoever_may_read_the_config_may_read_the_weights(toy):
    assert (toy[0] / "model.safetensors").stat().st_mode == (toy[0] / "config.json").stat().st_mode


def test_the_shortlist_leaves_out_what_prompts_supply_and_the_mask_is_no_empty_row():
    table = torch.ones(10, 4, dtype=torch.bfloat16)
    table[8:] = 0
    entries = [Entry(0, torch.tensor([1, 2, 1, 1, 1, 1, 3, 4, 4, 4, 5, 5]), 2, None)]
    vocabulary = choose_vocabulary(entries, TargetTables(table, table, torch.ones(4), 1e-6))
    assert (vocabulary.shortlist.tolist(), vocabulary.mask_token) == ([4, 5, 3], 7)


def test_a_guess_counts_only_if_a_server_could_have_scored_its_token():
    tokens, table = torch.tensor([0, 1, 2, 3, 2, 3, 4, 5]), torch.eye(8, dtype=torch.bfloat16)

    def seer(captured_layers, blocks, anchors):
        return table[tokens[(anchors[:, None] + torch.arange(1, 4)).clamp(max=7)]].float(), None, None

    seer.shape = Shape(1, 4, 8, 8, 1, 1, 8, (0,))
    tables = TargetTables(table, table, torch.ones(8), 1e-6)

    def steps(shortlist):
        example = TrainingExample(
            tokens, 1, torch.zeros(7, 2, 8), tables, Vocabulary(torch.tensor(shortlist), 7)
        )
        return example.count_steps(seer, 2)

    assert steps([2, 3, 4, 5]) == 2
    # 2 | 3 | 2 3 4 | 5
    assert steps([6]) == 4


def test_a_large_target_gets_the_published_shape():
    qwen3_8b = {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
    }
    with torch.device("meta"):
        network = Network(choose_recipe(ModelConfig.parse(qwen3_8b), None, None).shape)
    assert sum(weight.numel() for weight in network.checkpoint().values()) == 1_048_626_432


def test_the_guide_points_at_the_longest_earlier_match_that_reaches_the_anchor():
    tokens = torch.tensor([1, 5, 6, 7, 2, 5, 6, 8, 2, 5, 6, 7, 9])
    sources = find_sources(tokens, torch.tensor([9]), torch.tensor([[10, 11, 12]]), 12)
    assert [guess.nonzero().flatten().tolist() for guess in sources[0]] == [[6], [3], []]
