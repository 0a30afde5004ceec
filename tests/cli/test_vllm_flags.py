"""docs/coming-from-vllm.md's tables of flags are true, and lead from a line of vLLM's to a running server."""

import json
import re
import shlex

import httpx
import psutil
import pytest
import typer

from foredraft_cli import main, vllm_flags
from support.pages import ROOT, examples
from support.processes import COMMAND, Process

PAGE = ROOT / "docs" / "coming-from-vllm.md"
COMMANDS = typer.main.get_command(main.app).commands
OPTIONS = {flag: option for option in COMMANDS["serve"].params for flag in option.opts}
KEY = "a-key-that-is-long-enough"


def table(heading):
    """For each flag in the first column, the first code in the second, or else the flag itself."""
    section = PAGE.read_text(encoding="utf-8").partition(f"### {heading}\n")[2].partition("\n#")[0]
    rows = [
        [re.findall(r"`([^`]+)`", cell) for cell in row.split("|")[1:3]]
        for row in re.findall(r"^\| `.*", section, re.MULTILINE)
    ]
    assert rows
    return {flag: (ours or [flag])[0] for theirs, ours in rows for flag in theirs}


KEEP, CHANGE, REMOVE = (table(f"Flags to {verb}") for verb in ("keep", "change", "remove"))
THEIRS, OURS = (
    shlex.split(one.text.replace("\\\n", ""))
    for one in examples("sh")
    if one.page == PAGE and "--max-model-len" in one.text
)


def port(line):
    """Does to a line of vLLM's what the tables say."""
    ported, groups = ["foredraft", *line[1:3]], []
    for word in line[3:]:
        groups.append([word]) if word.startswith("-") else groups[-1].append(word)
    for given, *values in groups:
        flag = given.replace("_", "-")
        if flag in CHANGE:
            ported += [CHANGE[flag], *(json.loads(one)["model"] if "{" in one else one for one in values)]
        elif flag not in REMOVE:
            assert flag in KEEP
            ported += [given, *values]
    return ported


def parse(*arguments, command="serve"):
    return COMMANDS[command].make_context(command, list(arguments)).params


def complaints(*arguments, **options):
    with pytest.raises(Exception, match="flags of vLLM's") as refusal:
        parse(*arguments, **options)
    return dict(line.strip().split(": ", 1) for line in str(refusal.value).splitlines()[1:])


def test_the_page_lists_the_flags_that_the_command_knows():
    assert {flag: ours for flag, ours in KEEP.items() if flag != ours} == vllm_flags.RENAMED
    assert {*CHANGE, *REMOVE} == {*vllm_flags.REFUSED, "--port"}


@pytest.mark.parametrize(("flag", "ours"), KEEP.items())
def test_a_flag_to_keep_sets_ours(flag, ours):
    value = {"--generation-config": "vllm", "--kv-cache-dtype": "int8"}.get(flag, "2")
    values = [] if OPTIONS[ours].is_flag else [value]
    underscored = flag[:2] + flag[2:].replace("-", "_")
    assert parse("M", flag, *values) == parse("M", underscored, *values) == parse("M", ours, *values)
    assert parse("M", flag, *values) != parse("M")


def test_the_error_says_what_the_page_says():
    said = complaints("M", *(word for flag in (*CHANGE, *REMOVE) for word in (flag, "1")))
    assert all(ours in said[flag] for flag, ours in CHANGE.items())
    assert all(said[flag].startswith(("not needed", "not supported")) for flag in REMOVE)


def test_one_error_lists_all_that_is_wrong_with_a_line():
    assert set(complaints(*THEIRS[2:])) == {word for word in THEIRS if word in CHANGE | REMOVE}
    assert "--draft" in complaints("M", "--speculative_config.model=D")["--speculative-config"]
    assert "--tp" in complaints("M", "-tp", "2", command="router")["-tp"]


def test_port_is_taken_for_grpc_unless_the_line_is_vllms():
    assert parse("M", "--port", "9000")["port"] == 9000
    assert "--http-port" in complaints("M", "-tp", "2", "--port", "9000")["--port"]
    assert "--http-port" in complaints("M", "--api-key", "k", "--port", "9000")["--port"]
    assert parse("M", "-tp", "2", "--port", "9000", "--http-port=9001")["port"] == 9000


def test_values_and_the_model_are_left_as_they_are():
    given = parse("--api-key", "--dtype", "my_model", "--served-model-name", "a_b", "c", "--revision=v_1.0")
    assert (given["model"], given["revision"]) == ("my_model", "v_1.0")
    assert (list(given["api_key"]), list(given["served_name"])) == (["--dtype"], ["a_b", "c"])
    assert parse("--", "--dtype")["model"] == "--dtype"
    assert parse("M", "--max-model-len", "-1")["max_model_len"] is None


def test_the_tables_turn_the_pages_first_line_into_its_second():
    assert port(THEIRS) == OURS


@pytest.mark.full
def test_a_typical_line_becomes_a_running_server(endless):
    here = {
        "Qwen/Qwen3-8B": endless,
        "Qwen/Qwen3-0.6B": endless,
        "0.0.0.0": "127.0.0.1",
        "8000": 0,
        "$KEY": KEY,
    }
    line = [here.get(word, word) for word in port(THEIRS)]
    with Process(*line[1:], "--port=0", command=COMMAND) as server:
        url = server.expect(r"and (\S+) \(HTTP\)")[1]
        headers = {"authorization": f"Bearer {KEY}", "origin": "https://app.example.com"}
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http:
            models = http.get("/v1/models").json()["data"]
            body = {"model": "qwen", "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
            answer = http.post("/v1/chat/completions", json=body | {"max_tokens": 20})
            assert http.get("/v1/models", headers={"authorization": "Bearer wrong"}).status_code == 401
        assert [(one["id"], one["max_model_len"]) for one in models] == [("chat", 32_768), ("qwen", 32_768)]
        assert answer.json()["usage"]["completion_tokens"] == 20
        assert answer.headers["access-control-allow-origin"] == headers["origin"]
        children = [" ".join(one.cmdline()) for one in psutil.Process(server.popen.pid).children()]
        assert all(any(f" {role} " in one for one in children) for role in ("router", "verifier", "drafter"))
        assert KEY not in "".join(children) + server.output
