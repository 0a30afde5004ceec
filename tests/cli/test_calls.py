import json
import os
import re

from support.processes import COMMAND, is_alive, refusing_port, run, run_json

PROMPT = "naïve [bold]text[/bold] {0} $HOME\n"


def test_generate_prints_the_documented_object(cluster, client):
    flags = ("--address", cluster.address, "--max-tokens=30", "--seed=5", "--temperature=0.5")
    answer = run_json("generate", "-", *flags, input=PROMPT)
    expected = client.generate([{"role": "user", "content": PROMPT}], max_tokens=30, seed=5, temperature=0.5)
    assert (answer["text"], answer["token_ids"]) == (expected.text, expected.token_ids)
    assert answer["finish_reason"] == expected.finish_reason
    assert answer["usage"].keys() == {"prompt_tokens", "cached_tokens", "completion_tokens"}
    assert answer["speculation"].keys() == {"steps", "drafted", "accepted"}
    assert answer["speculation"]["accepted"] > 0
    assert min(answer["timing"]["first_token_s"], answer["timing"]["decode_s"]) > 0

    plain = run_json("generate", PROMPT, *flags, "--speculation=off")
    assert (plain["token_ids"], plain["speculation"]["drafted"]) == (answer["token_ids"], 0)
    assert run("generate", PROMPT, *flags).stdout.splitlines() == (expected.text + "\n").splitlines()


def test_a_terminal_that_lacks_a_character_gets_a_question_mark(cluster):
    flags = ("--address", cluster.address, "--max-tokens=30", "--seed=5")
    done = run("generate", PROMPT, *flags, command=COMMAND, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, "?" in done.stdout) == (0, True)


def test_errors_are_one_line_without_a_traceback(cluster):
    done = run("generate", "hi", "--address", cluster.address, "--temperature=nan")
    assert (done.returncode, done.stderr) == (1, "error: temperature must be between 0 and 100, got nan\n")
    assert "is not HOST:PORT" in run("generate", "hi", "--address=nowhere").stderr


def test_status_lists_three_processes(cluster):
    members = run_json("status", "--address", cluster.address)["members"]
    assert [member["role"] for member in members] == ["router", "verifier", "drafter"]
    assert len({member["pid"] for member in members if is_alive(member["pid"])}) == 3
    assert run("status", "--address", cluster.address).stdout.count("ready") == 3


def test_status_fails_until_there_is_a_cluster():
    with refusing_port() as port:
        done = run("status", f"--address=127.0.0.1:{port}", "--json")
    assert (done.returncode, json.loads(done.stdout)["members"]) == (1, [])
    assert "cannot reach" in done.stderr


def test_chat_keeps_the_conversation_shows_its_speed_and_colours_drafts(cluster, client):
    letters = {"max_tokens": 30, "temperature": 0}
    flags = ("--address", cluster.address, "--max-tokens=30", "--temperature=0")
    first = [{"role": "user", "content": "one"}]
    reply = client.generate(first, **letters).text
    second = client.generate([*first, {"role": "assistant", "content": reply}, *first], **letters).text

    plain = run("chat", *flags, input="one\none\n/clear\none\n").stdout
    turns = re.findall(r"> (?:\n> )?(.*?)\n\[\d+ tokens, [\d.]+ tokens/s", plain, re.DOTALL)
    assert [turn.splitlines() for turn in turns] == [text.splitlines() for text in (reply, second, reply)]
    assert "\x1b[32m" not in plain
    assert "\x1b[32m" in run("chat", *flags, "--color", input="one\n").stdout
