import json
import signal
from pathlib import Path

import pytest

from foredraft.errors import SetupError
from foredraft_cli.bench.command import bench
from foredraft_cli.bench.prompts import BUILT_IN, Prompt, read_prompts
from foredraft_cli.bench.runs import Run, read_runs, summarize
from foredraft_cli.bench.targets import Sample
from foredraft_cli.flags import Speculation
from support.local_cluster import Servers
from support.processes import Process, run
from support.scripts import Actor, save_family

QUICK = ("--limit=2", "--max-tokens=30")
LINE = '{"suite": "s", "prompt": "a\u2028é"}'


def totals(path):
    return [summary for summary in json.loads(path.read_text())["summary"] if summary["suite"] == "all"]


@pytest.mark.parametrize(
    "load", [(), ("--concurrency=4",), pytest.param(("--rate=50",), marks=pytest.mark.full)]
)
def test_grpc_and_http_runs_give_the_same_text_with_and_without_speculation(cluster, tmp_path, load):
    results, chart = tmp_path / "results.json", tmp_path / "chart.png"
    targets, modes = (
        (f"grpc={cluster.address}", f"http={cluster.url}"),
        ("--speculation=off", "--speculation=auto"),
    )
    done = run("bench", *targets, *modes, *QUICK, *load, "--json", results, "--chart", chart)
    assert done.returncode == 0, done.stderr
    assert "40 of 40 requests done" in done.stderr
    assert "FIRST TOKEN" in done.stdout
    assert chart.read_bytes().startswith(b"\x89PNG")
    rows = totals(results)
    assert [row["label"] for row in rows] == ["grpc off", "grpc auto", "http off", "http auto"]
    assert [row["same_text"] for row in rows] == [0, 10, 10, 10]
    assert [row["tokens_per_step"] > 2 for row in rows] == [False, True, False, True]


def test_no_run_can_look_up_an_earlier_ones_answers(cluster, tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    run("bench", cluster.address, "--speculation=lookup", *QUICK, "--json", first)
    run("bench", cluster.address, "--speculation=lookup", *QUICK, "--compare", first, "--json", second)
    earlier, later = totals(second)
    assert later["same_text"] == 10
    assert later["tokens_per_step"] == earlier["tokens_per_step"] < 1.5


def test_failed_requests_are_counted_and_fail_the_command(cluster, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "fine"}\n{"prompt": ""}\n')
    done = run("bench", cluster.url, "--prompts", prompts, "--max-tokens=5")
    assert (done.returncode, " 1/2 " in done.stdout) == (1, True)
    assert "the prompt is empty" in done.stderr


def test_reasoning_is_timed_and_compared_like_the_rest_of_an_answer(tmp_path):
    folder, results = save_family(tmp_path / "model", "hermes"), tmp_path / "results.json"
    with Servers() as servers:
        actor = Actor(folder).slowed(0.02)
        actor.line = "<think>abcdefghijklmnopqrstuvwxyz</think>!"
        servers.router(folder, [servers.verifier(actor)])
        targets = [servers.address, servers.url]
        bench(targets, suite=["chat"], limit=1, speculation=[Speculation.off], json_file=results)
    over_grpc, over_http = (one.entries[0].sample for one in read_runs(results))
    assert over_grpc.text == over_http.text == "abcdefghijklmnopqrstuvwxyz!"
    # The steps' pauses alone come to 0.5 s from the first letter, and to 0.02 s from the last.
    assert min(over_grpc.decode_s, over_http.decode_s) > 0.2


def test_an_interrupted_run_keeps_its_answers(cluster, tmp_path):
    prompts, results = tmp_path / "prompts.jsonl", tmp_path / "results.json"
    prompts.write_text('{"prompt": "one"}\n' * 500)
    arguments = ("bench", cluster.address, "--prompts", prompts, "--max-tokens=2", "--json", results)
    with Process(*arguments) as running:
        running.expect("100 of 1000 requests done")
        running.popen.send_signal(signal.SIGINT)
        assert running.popen.wait(60) == 130
        assert "FIRST TOKEN" in running.output
    assert [50 <= len(one.entries) < 500 for one in read_runs(results)] == [True, True]


@pytest.mark.parametrize("at_once", [5, 6])
def test_more_at_once_than_there_are_prompts_draws_a_warning(cluster, capsys, at_once):
    bench([cluster.address], limit=1, concurrency=at_once, max_tokens=2)
    assert ("at most 5 requests run at once, not 6" in capsys.readouterr().err) == (at_once == 6)


def test_figures_are_summed_over_a_suite_and_compared_on_shared_prompts():
    settings = {"max_tokens": 9, "temperature": 0, "seed": 0}
    slow, fast = Run("slow", settings, seconds=8), Run("fast", settings)
    slow.add(Prompt("s", "a"), Sample("x", tokens=11, steps=11, first_token_s=1, decode_s=1))
    slow.add(Prompt("s", "b"), Sample("y", tokens=21, steps=21, first_token_s=2, decode_s=4))
    fast.add(Prompt("s", "b"), Sample("z", tokens=21, steps=6, decode_s=1))
    first, second = summarize([slow, fast])
    assert (first.decode_tokens_per_s, first.throughput_tokens_per_s) == (6, 4)
    assert first.first_token_s == {"p50": 1, "p90": 2, "p99": 2}
    assert (second.speedup, second.tokens_per_step, second.compared, second.same_text) == (4, 4, 1, 0)


def test_results_in_format_1_still_open_and_later_formats_are_refused(tmp_path):
    (summary,) = summarize(read_runs(Path(__file__).with_name("bench_format_1.json")))
    assert (summary.label, summary.decode_tokens_per_s) == ("kept", 20)
    (later := tmp_path / "later.json").write_text('{"version": 2}')
    with pytest.raises(SetupError, match="format version 2"):
        read_runs(later)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_prompt_files_are_read_as_editors_save_them(tmp_path, encoding, ending):
    (path := tmp_path / "prompts.jsonl").write_bytes(ending.join([LINE, "", LINE + " "]).encode(encoding))
    assert read_prompts(path, (), None) == [Prompt("s", "a\u2028é")] * 2


@pytest.mark.parametrize("line", ["{", "[]", '{"text": "a"}', '{"messages": ["hi"]}', '{"prompt": 3}'])
def test_a_bad_line_is_named(tmp_path, line):
    (path := tmp_path / "prompts.jsonl").write_text(f"{LINE}\n{line}\n")
    with pytest.raises(SetupError, match="line 2 of"):
        read_prompts(path, (), None)


def test_suites_take_turns_and_an_unknown_one_is_named():
    assert [one.suite for one in read_prompts(BUILT_IN, ["math", "copy"], 2)] == ["math", "copy"] * 2
    with pytest.raises(SetupError, match="no suite 'poems'; it has chat"):
        read_prompts(BUILT_IN, ["poems"], None)
