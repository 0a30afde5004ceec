"""`serve` passes its flags on to the roles that take them."""

from unittest import mock

import pytest
import typer

from foredraft.errors import SetupError
from foredraft_cli import main, serve
from support.adapters import save_adapter


@pytest.fixture(scope="module")
def parse_children(target, draft):
    """Returns what each role's own parser makes of the command line that `serve` gives it."""
    root = typer.main.get_command(main.app)

    def parse(*flags):
        arguments = ["serve", str(target), f"--draft={draft}", "--port=0", "--http-port=0", "--device=cpu"]
        with mock.patch.object(serve, "Launcher", return_value=mock.AsyncMock()) as launcher:
            main.app([*arguments, *flags], standalone_mode=False)
        workers, routers, _ = launcher.call_args.args
        return {
            child.role: root.commands[child.role].make_context(child.role, child._arguments()[5:]).params
            for child in (*workers, *routers)
        }

    return parse


def test_each_group_reaches_its_roles(parse_children):
    roles = parse_children(
        "--drain-timeout=0",
        "--failover-timeout=7",
        "--no-exact",
        "--draft-tokens=0",
        "--served-name=a",
        "--served-name=b",
    )
    assert [role["drain_timeout"] for role in roles.values()] == [0, 0, 0]
    assert (roles["router"]["failover_timeout"], list(roles["router"]["served_name"])) == (7, ["a", "b"])
    assert roles["verifier"]["no_exact"] and roles["drafter"]["no_exact"]
    assert (roles["verifier"]["draft_tokens"], roles["verifier"]["served_name"]) == (0, "a")


def test_the_routers_flags_reach_it_in_a_form_that_it_reads(parse_children):
    router = parse_children(
        "--max-model-len=0.5k", "--chat-template={{ messages }}", '--allowed-origins=["http://a", "http://b"]'
    )["router"]
    assert (router["max_model_len"], router["chat_template"]) == (500, "{{ messages }}")
    assert list(router["allowed_origins"]) == ["http://a", "http://b"]


@pytest.fixture(scope="module")
def adapter(target, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), target)


def test_adapters_reach_the_router_and_turn_lora_on_in_the_verifier(parse_children, adapter):
    roles = parse_children(f"--lora=a={adapter}", f"--lora=b={adapter}")
    assert list(roles["router"]["lora"]) == [f"a={adapter}", f"b={adapter}"]
    assert roles["verifier"]["max_loras"] == 8
    assert parse_children(f"--lora-dir={adapter}")["verifier"]["max_loras"] == 8
    assert parse_children(f"--lora-dir={adapter}", "--max-loras=2")["verifier"]["max_loras"] == 2
    assert parse_children()["verifier"]["max_loras"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora=a={} --max-lora-rank=2", "--lora a: .* rank 4, and --max-lora-rank is 2"),
        ("--lora=a={} --max-loras=0", "turns LoRA off"),
        ("--lora=a={} --served-name=a", "a name of the model itself"),
        ("--lora=a={} --lora=a=./other", "two paths"),
        ("--lora={}", "NAME=PATH"),
        ("--lora=a={}/gone", "no such folder"),
        ("--lora=a={}/..", "no adapter_config.json"),
    ],
)
def test_a_bad_adapter_stops_serve_before_any_weights_are_fetched(parse_children, adapter, flags, cause):
    with mock.patch.object(serve, "fetch_for_verifier") as fetch, pytest.raises(SetupError, match=cause):
        parse_children(*flags.format(adapter).split())
    fetch.assert_not_called()


def test_the_redis_url_is_on_no_command_line(parse_children, monkeypatch, tmp_path):
    monkeypatch.setenv("FOREDRAFT_CLUSTER_SECRET", "s" * 64)
    roles = parse_children(f"--redis=unix://:password@{tmp_path}/redis")
    assert [role["redis"] for role in roles.values()] == [None, None, None]
