"""MTP heads in real processes: what runs without being asked for, and where."""

import json
import os
import shutil
import signal
from dataclasses import replace
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from foredraft import Client
from foredraft.errors import SetupError
from foredraft_cli import default_head
from foredraft_cli.fetching import DrafterFiles, Named, VerifierFiles, fetch_for_drafter, fetch_for_verifier
from foredraft_cli.flags import Weights
from foredraft_cli.loading import Compute, load_hidden_state_drafter
from foredraft_engine.hidden_state_wire import read_hidden_state_format
from support.hidden_state_drafters import change_config
from support.hidden_state_feed import load_target
from support.metrics import scrape
from support.mtp_heads import GEMMA, GemmaAssistant, QwenHead
from support.processes import Cluster, Role, run, wait_until
from support.tiny_models import HYBRID_SETTINGS, save_model
from support.trained_heads import plain_acceptance, sentence, trained

FLAGS = ("--draft-tokens=3", "--no-lookup", "--redis=off", "--kv-cache-tokens=1024")
GREEDY = {"max_tokens": 21, "temperature": 0, "ignore_eos": True}
COMPUTE = Compute(None, None, 1, 1024, device="cpu")


def named(folder):
    return Named(str(folder), None)


def fetch(model, draft=None, tp=1, **options):
    return fetch_for_verifier(
        named(model), draft and named(draft), tp, None, **{"runs_draft": True} | options
    )


@pytest.fixture
def qwen(tmp_path):
    folder = save_model(tmp_path / "qwen", **HYBRID_SETTINGS["qwen3.5"], mtp_num_hidden_layers=1)
    shutil.copytree(folder, tmp_path / "headless")
    return QwenHead(load_target(folder)).save(folder)


def test_the_head_is_found_by_its_tensors_and_gives_way_to_the_flags(qwen):
    headless = qwen.with_name("headless")
    assert (fetch(qwen).draft, fetch(qwen).by_default, fetch(qwen, qwen).by_default) == (qwen, True, False)
    assert fetch(headless) == VerifierFiles(headless) and fetch(qwen, mtp=False) == VerifierFiles(qwen)
    assert fetch(qwen, headless) == VerifierFiles(qwen, headless)
    assert fetch(qwen, runs_draft=False).hidden_states == fetch(qwen).hidden_states
    assert fetch_for_drafter(named(qwen), None) == DrafterFiles(qwen, qwen)
    # As the draft model of another, it is an ordinary one.
    assert fetch_for_drafter(named(qwen), named(headless)) == DrafterFiles(qwen)
    assert fetch_for_drafter(named(qwen), None, mtp=False) == DrafterFiles(qwen)


def test_a_drafter_fetches_and_reads_only_the_shards_that_the_head_needs(qwen, tmp_path):
    tensors, needed = load_file(qwen / "model.safetensors"), ("mtp.", "lm_head.", "model.embed_tokens.")
    files = {
        name: "mtp.safetensors" if name.startswith(needed) else "model-1.safetensors" for name in tensors
    }
    save_file(
        {name: one for name, one in tensors.items() if name.startswith(needed)}, qwen / "mtp.safetensors"
    )
    (qwen / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (qwen / "model.safetensors").unlink()
    with mock.patch("foredraft_common.model_files.download", return_value=qwen) as download:
        assert fetch_for_drafter(Named("acme/qwen", None), None) == DrafterFiles(qwen, qwen)
    asked = {one for call in download.call_args_list for one in call.args[2]}
    assert {one for one in asked if "safetensors" in one} == {"mtp.safetensors"}
    assert read_hidden_state_format(load_hidden_state_drafter(qwen, qwen, COMPUTE).spec, qwen).width == 64


@pytest.mark.parametrize(("spare", "keeps_states"), [(-1, False), (1000, True)])
def test_a_default_head_that_does_not_fit_is_left_out(qwen, caplog, spare, keeps_states):
    files = fetch(qwen)
    with mock.patch.object(default_head, "spare_bytes", return_value=spare):
        compute = replace(COMPUTE, hidden_states=files.hidden_states)
        head, compute = default_head.load_default_head(files, compute, Weights.int8)
    assert (head, bool(compute.hidden_states)) == (None, keeps_states)
    assert "the MTP head is left out" in caplog.text


def test_a_broken_head_stops_only_those_who_ask_for_it(qwen):
    tensors = load_file(qwen / "model.safetensors")
    del tensors["mtp.fc.weight"]
    save_file({name: one.clone() for name, one in tensors.items()}, qwen / "model.safetensors")
    with Role("verifier", qwen, "--port=0", *FLAGS) as verifier:
        assert verifier.address and "the MTP head is left out" in verifier.output
    assert "cannot load the MTP head" in run("drafter", qwen, "--port=0").stderr


def test_an_assistant_is_placed_with_the_verifier_or_refused(tmp_path):
    target = save_model(tmp_path / "target", **GEMMA)
    assistant = GemmaAssistant(load_target(target)).save(tmp_path / "assistant")
    assert fetch(target, assistant, runs_draft=False).draft == assistant
    with pytest.raises(SetupError, match="use --tp 1"):
        fetch(target, assistant, tp=2)
    with pytest.raises(SetupError, match="runs inside the verifier"):
        fetch_for_drafter(named(assistant), None)
    done = run("serve", target, "--draft", assistant, "--drafters=1", "--port=0", "--http-port=0")
    assert "leave out --placement and --drafters" in done.stderr


def assert_drafts_well(client, head):
    """The second answer follows a prefix hit."""
    prompt = sentence(1, 3, 52)
    cold, warm, plain = (
        client.generate(prompt, **GREEDY, speculation=one) for one in ("auto", "auto", "off")
    )
    assert cold.token_ids == warm.token_ids == plain.token_ids
    assert warm.usage.cached_tokens == 48
    expected = plain_acceptance(head, [prompt], [list(plain.token_ids)])
    for one in (cold.speculation, warm.speculation):
        assert one.accepted / (GREEDY["max_tokens"] - 1 - one.accepted) >= 0.9 * expected > 0.3


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "flags", "drafters"),
    [
        ("qwen", (), 0),
        ("qwen", ("--placement=remote", "--tp=2"), 1),
        ("qwen", ("--tp=2",), 0),
        ("gemma", (), 0),
    ],
)
def test_serve_drafts_with_the_head(tmp_path_factory, kind, flags, drafters):
    target, folder, head = trained(tmp_path_factory, kind)
    draft = ("--draft", folder) if kind == "gemma" else ()
    with Cluster(target, *draft, *FLAGS, *flags) as cluster, Client(cluster.address) as client:
        assert [one.role for one in cluster.members()].count("drafter") == drafters
        assert_drafts_well(client, head)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["qwen", "gemma"])
def test_an_answer_is_drafted_for_after_its_verifier_dies(tmp_path_factory, kind):
    target, folder, _ = trained(tmp_path_factory, kind)
    target = shutil.copytree(target, tmp_path_factory.mktemp("long") / "target")
    change_config(target, max_position_embeddings=4096)
    flags = (*FLAGS, "--verifiers=2", "--kv-cache-tokens=4096", *(("--draft", folder) * (kind == "gemma")))
    prompt, settings = sentence(1, 3, 8), GREEDY | {"max_tokens": 3000}
    with Cluster(target, *flags) as cluster, Client(cluster.address) as client:
        stream = client.stream(prompt, **settings)
        tokens = list(next(stream).token_ids)
        verifiers = [one for one in cluster.members() if one.role == "verifier"]
        idle, busy = sorted(verifiers, key=lambda one: scrape(one.metrics_url)("generated_tokens_total"))
        os.kill(busy.pid, signal.SIGKILL)
        tokens += [token for chunk in stream for token in chunk.token_ids]
        assert scrape(idle.metrics_url)("draft_tokens_total", proposer="model") > 0
        assert tokens == list(client.generate(prompt, **settings, speculation="off").token_ids)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["qwen", "gemma"])
def test_roles_need_no_hint_about_the_kind_of_head(tmp_path_factory, kind):
    target, folder, head = trained(tmp_path_factory, kind)
    # Gemma's are the chart's flags.
    features, served = (("--features-for", folder), ("--target", target)) if kind == "gemma" else ((), ())
    with (
        Role("verifier", target, "--port=0", *FLAGS, *features) as verifier,
        Role("drafter", folder, "--port=0", *served) as drafter,
        Role(
            "router",
            target,
            "--port=0",
            "--http-port=0",
            "--verifier",
            verifier.address,
            "--drafter",
            drafter.address,
        ) as router,
        Client(router.address) as client,
    ):
        wait_until(lambda: sum(member.ready for member in client.status().members) == 3)
        stream = client.stream(sentence(2, 3, 8), **GREEDY | {"max_tokens": 500})
        assert sum(len(chunk.token_ids) for chunk in stream) == 500
        assert_drafts_well(client, head)
        if kind == "qwen":
            assert scrape(f"{drafter.url}/metrics")("proposed_tokens_total") > 0
            # The verifier's own copy takes over.
            drafter.popen.kill()
            wait_until(lambda: sum(member.ready for member in client.status().members) == 2)
            assert_drafts_well(client, head)
        else:
            assert "this pod idles" in drafter.output
