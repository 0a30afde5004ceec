import json
import os
import shutil
import signal

import psutil
import pytest

from foredraft import Client
from foredraft_cli.fetching import Named, VerifierFiles, fetch_for_verifier
from foredraft_common.rpc import Endpoint
from support.hidden_state_drafters import change_config, save_drafter
from support.processes import COMMAND, Cluster, Process, Role, is_alive, run, wait_until
from support.tiny_models import save_model

FREE_PORTS = ("--port=0", "--http-port=0")


def refusal(*arguments):
    done = run(*arguments)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_the_demo_shows_a_speed_up_and_ctrl_c_leaves_no_process(target, draft):
    with Cluster(target, "--draft", draft, "--demo") as cluster:
        assert "x, with the same tokens" in cluster.output
        assert f"chat --address {cluster.address}" in cluster.output
        pids = [member.pid for member in cluster.members()]
        os.killpg(cluster.popen.pid, signal.SIGINT)
        assert cluster.popen.wait(30) == 0
        assert not any(map(is_alive, pids))
        assert "Traceback" not in cluster.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_a_launcher_that_ends_during_start_up(target, number):
    with Process("serve", target, *FREE_PORTS, command=COMMAND) as launcher:
        children = wait_until(psutil.Process(launcher.popen.pid).children)
        launcher.popen.send_signal(number)
        launcher.popen.wait(30)
        wait_until(lambda: not any(is_alive(child.pid) for child in children), 30)


def test_colocated_drafting_needs_no_drafter_process(target, draft):
    flags = ("--draft", draft, "--placement=colocated", "--verifiers=2", "--draft-tokens=4")
    with Cluster(target, *flags) as cluster, Client(cluster.address) as client:
        assert [member.role for member in cluster.members()] == ["router", "verifier", "verifier"]
        assert client.generate("abc", max_tokens=100, ignore_eos=True, seed=1).speculation.accepted > 50


def test_roles_started_by_hand_make_a_cluster_also_on_the_reference_back_end(target, draft):
    with (
        Role("verifier", target, "--port=0", "--backend=reference", "--draft-tokens=4") as verifier,
        Role("drafter", draft, "--port=0", "--kernels=portable", "--draft-weights=bfloat16") as drafter,
        Role(
            "router", target, *FREE_PORTS, "--verifier", verifier.address, "--drafter", drafter.address
        ) as router,
        Client(router.address) as client,
    ):
        # A router listens even if its members have yet to answer.
        wait_until(lambda: sum(member.ready for member in client.status().members) == 3)
        assert client.generate("abc", max_tokens=100, ignore_eos=True, seed=1).speculation.accepted > 50
        assert "loading weights" in verifier.output


@pytest.mark.parametrize(
    ("command", "flag"),
    [("serve", "port"), ("serve", "http-port"), ("verifier", "port"), ("drafter", "port")],
)
def test_a_taken_port_is_named(target, command, flag):
    with Endpoint().bind() as taken:
        port = taken.getsockname()[1]
        message = refusal(command, target, *(FREE_PORTS if command == "serve" else ()), f"--{flag}={port}")
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in message


def test_a_second_cluster_cannot_take_the_first_ones_port(cluster, client, target):
    port = cluster.address.rpartition(":")[2]
    assert "already in use" in refusal("serve", target, *FREE_PORTS, f"--port={port}")
    assert client.status().ready


def test_models_that_cannot_be_served_are_refused_by_cause(target, tmp_path):
    assert "no such folder" in refusal("serve", tmp_path / "absent", *FREE_PORTS)
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    offline = run("serve", "nobody/no-such-model", *FREE_PORTS, command=COMMAND, env=environment)
    assert "unknown model 'nobody/no-such-model'" in offline.stderr

    swapped = save_model(tmp_path / "swapped", swap=(10, 11))
    assert "tokenizer differs" in refusal("serve", target, "--draft", swapped, *FREE_PORTS)

    other = shutil.copytree(target, tmp_path / "other")
    (other / "model.safetensors").write_bytes(b"cut")
    assert "cannot read the weights" in refusal("serve", other, *FREE_PORTS)
    (other / "config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"]}))
    assert "unsupported architecture GPT2LMHeadModel" in refusal("serve", other, *FREE_PORTS)


def test_a_drafter_that_reads_hidden_states_is_checked_before_any_weights_are_needed(target, tmp_path):
    drafter = save_drafter(tmp_path, target)
    (drafter / "model.safetensors").unlink()
    assert "name that model with --target" in refusal("drafter", drafter, "--port=0")
    assert "--kv-budget cannot be combined" in refusal(
        "serve", target, "--draft", drafter, "--kv-budget=256", *FREE_PORTS
    )
    change_config(drafter, num_target_layers=36)
    for command in (
        ("serve", target, "--draft", drafter),
        ("verifier", target, "--draft", drafter),
        ("verifier", target, "--features-for", drafter),
        ("drafter", drafter, "--target", target),
    ):
        assert "num_target_layers" in refusal(*command, *FREE_PORTS)


def test_a_verifier_needs_nothing_of_an_ordinary_draft_model_that_runs_elsewhere(target, tmp_path):
    shutil.copy(target / "config.json", tmp_path)
    files = fetch_for_verifier(
        Named(str(target), None), Named(str(tmp_path), None), 1, None, runs_draft=False
    )
    assert files == VerifierFiles(target, draft=None, hidden_states=None)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--host=0.0.0.0", "--insecure"),
        ("--tp=3", "--tp 3 cannot shard this model"),
        ("--redis=127.0.0.1:1", "the Redis URL is not usable"),
        ("--deployment=blue", "--deployment needs --redis"),
        ("--drafters=2", "needs --draft"),
        ("--kernels=sparc", "cannot run the kernels 'sparc'"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(target, flag, cause):
    assert cause in refusal("serve", target, *FREE_PORTS, flag)
