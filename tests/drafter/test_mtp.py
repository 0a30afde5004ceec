"""Qwen3.5's MTP head and Gemma 4's assistant, against plain torch."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from foredraft.errors import SetupError
from foredraft_drafter.hidden_states.assistant import AssistantProposer
from foredraft_drafter.hidden_states.loading import load_hidden_state_proposer
from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import final_hidden_states, read_hidden_state_spec
from support.hidden_state_feed import load_target
from support.mtp_feed import assert_drafts_as
from support.mtp_heads import GEMMA, GemmaAssistant, QwenHead
from support.quantised_models import save_quantised
from support.rig import PatientController, Rig, assert_identical, random_tokens
from support.tiny_models import HYBRID_SETTINGS, save_model
from support.trained_heads import PROMPTS, plain_acceptance, trained

# With some seeds, rounding gives a token another expert.
RANDOM_PROMPTS = [random_tokens(5, 2), random_tokens(49, 1)]
BACKENDS = pytest.mark.parametrize(("backend", "tolerance"), [(ReferenceBackend, 0.01), (CpuBackend, 0.04)])


def speculating_rig(target, folder, **options):
    config, options = ModelConfig.read(target), {"controller": PatientController(3)} | options
    if folder == target:
        model = load_hidden_state_proposer(folder, target, CpuBackend(int8=True), 4096)
        return Rig(target, model=model, hidden_states=final_hidden_states(config), **options)
    rig = Rig(target, hidden_states=read_hidden_state_spec(folder, config), **options)
    rig.verifier.speculator._use(AssistantProposer(folder, rig.runner))
    return rig


@BACKENDS
@pytest.mark.parametrize(
    ("family", "fused"), [("qwen3.5", True), ("qwen3.5 moe", True), ("qwen3.5 moe", False)]
)
def test_qwens_head_has_the_plain_logits(tmp_path, family, fused, backend, tolerance):
    target = save_model(tmp_path, **HYBRID_SETTINGS[family], tie_word_embeddings=family == "qwen3.5")
    head = QwenHead(load_target(target))
    assert_drafts_as(head, target, head.save(target, fused), backend, RANDOM_PROMPTS, tolerance)


def test_qwens_head_is_found_in_a_multimodal_checkpoint(tmp_path):
    target = save_model(tmp_path, **HYBRID_SETTINGS["qwen3.5"])
    head = QwenHead(load_target(target))
    tensors = load_file(head.save(target) / "model.safetensors")
    moved = {name.replace("model.", "model.language_model."): one.clone() for name, one in tensors.items()}
    save_file(moved | {"model.visual.merger.norm.weight": torch.ones(4)}, target / "model.safetensors")
    text = json.loads((target / "config.json").read_text())
    whole = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text,
    }
    (target / "config.json").write_text(json.dumps(whole))
    assert_drafts_as(head, target, target, ReferenceBackend, RANDOM_PROMPTS, 0.01)


def test_qwens_head_may_be_bfloat16_in_a_quantised_checkpoint(tmp_path):
    layers = {"layer_types": ["full_attention"] * 2, "num_hidden_layers": 2}
    target, twin = save_quantised(tmp_path, "awq", **HYBRID_SETTINGS["qwen3.5"] | layers)
    head = QwenHead(load_target(twin))
    assert_drafts_as(head, target, head.save(target), CpuBackend, RANDOM_PROMPTS, 0.04)


@BACKENDS
@pytest.mark.parametrize(
    ("family", "ordered"), [("gemma4", False), ("gemma4", True), ("gemma4_unified", False)]
)
def test_gemmas_assistant_has_the_plain_logits(tmp_path, family, ordered, backend, tolerance):
    target = save_model(tmp_path / "target", **GEMMA)
    head = GemmaAssistant(load_target(target), ordered, family)
    assert_drafts_as(head, target, head.save(tmp_path / "assistant"), backend, RANDOM_PROMPTS, tolerance)


@pytest.mark.parametrize("ordered", [False, True])
def test_the_plain_assistant_is_that_of_transformers(tmp_path, ordered):
    head, tokens = GemmaAssistant(load_target(save_model(tmp_path, **GEMMA)), ordered), random_tokens(40)
    hidden, shared = head.read(torch.tensor([tokens]))
    # As much as the target's cache passes on.
    shared["sliding_attention"] = [
        one[:, :, -GEMMA["sliding_window"] :] for one in shared["sliding_attention"]
    ]
    for token, ours in zip([tokens[-1], 7], head.follow(tokens, [7]), strict=True):
        rows = torch.cat([head.target.model.embed_tokens(torch.tensor([[token]])), hidden[:, -1:]], -1)
        out = head.oracle(inputs_embeds=rows, position_ids=torch.tensor([[39]]), shared_kv_states=shared)
        hidden, scored = out.last_hidden_state, ours.isfinite()
        assert torch.allclose(ours[scored], out.logits[0, 0, scored], atol=1e-4)


@pytest.mark.parametrize(("window", "int8"), [(16, True), (17, False)])
def test_an_assistant_changes_no_bit_of_the_cache_that_it_reads(tmp_path, window, int8):
    target = save_model(tmp_path / "target", **GEMMA | {"sliding_window": window})
    folder = GemmaAssistant(load_target(target)).save(tmp_path / "assistant")
    rigs = speculating_rig(target, folder, kv_int8=int8, step_tokens=24), Rig(target, k=0, kv_int8=int8)
    for _ in ("cold", "warm"):
        ours, plain = (rig.generate(random_tokens(40), 40, temperature=0.8, seed=1) for rig in rigs)
        assert_identical(rigs[0], ours, rigs[1], plain)
        assert ours.drafted > 40
    assert rigs[0].runner.fingerprint == rigs[1].runner.fingerprint


def test_an_assistant_for_another_target_is_refused(tmp_path, target):
    gemma = save_model(tmp_path / "target", **GEMMA)
    folder = GemmaAssistant(load_target(gemma), global_head_dim=32).save(tmp_path / "assistant")
    wider = save_model(tmp_path / "wider", **GEMMA, hidden_size=96)
    for model, cause in (
        (gemma, "heads of 32 cannot"),
        (wider, "backbone_hidden_size"),
        (target, "a Gemma 4"),
    ):
        with pytest.raises(SetupError, match=cause):
            read_hidden_state_spec(folder, ModelConfig.read(model))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["qwen", "gemma"])
def test_a_trained_head_is_accepted_as_in_plain_torch_and_changes_no_text(tmp_path_factory, kind):
    target, folder, head = trained(tmp_path_factory, kind)
    rigs = (
        speculating_rig(target, folder),
        Rig(target, k=0),
        speculating_rig(target, folder, lookup=LookupProposer()),
    )
    runs = [[rig.submit(prompt, 21) for prompt in PROMPTS] for rig in rigs]
    for rig in rigs:
        rig.finish()
    answers = [one.tokens for one in runs[1]]
    assert all([one.tokens for one in run] == answers for run in runs)
    ours, _, joined = (
        sum(one.accepted for one in run) / sum(len(one.steps) - 1 for one in run) for run in runs
    )
    expected = plain_acceptance(head, PROMPTS, answers)
    assert expected > 2 and min(ours, joined) >= 0.9 * expected
    for mistake in ("shifted", "before the norm", "swapped", *["unscaled"] * (kind == "gemma")):
        with mock.patch.object(head, "mistake", mistake):
            assert plain_acceptance(head, PROMPTS[:2], answers[:2]) < 0.8 * expected, mistake
