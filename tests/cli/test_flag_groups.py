"""`serve` passes its flags on to the roles that take them."""

from unittest import mock

import pytest
import typer

from foredraft_cli import main, serve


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


def test_the_redis_url_is_on_no_command_line(parse_children, monkeypatch, tmp_path):
    monkeypatch.setenv("FOREDRAFT_CLUSTER_SECRET", "s" * 64)
    roles = parse_children(f"--redis=unix://:password@{tmp_path}/redis")
    assert [role["redis"] for role in roles.values()] == [None, None, None]
