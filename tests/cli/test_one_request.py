import runpy
from pathlib import Path

import pytest

from foredraft_cli.bench import load
from foredraft_cli.bench.runs import read_runs, summarize
from foredraft_cli.bench.targets import measure

pytestmark = pytest.mark.full
SCRIPT = str(Path(__file__).parents[2] / "benchmarks" / "one_request.py")


@pytest.fixture
def benchmark(cluster, endless, tmp_path):
    prompts, results = tmp_path / "prompts.jsonl", tmp_path / "results.json"
    prompts.write_text('{"suite": "a", "prompt": "one"}\n{"suite": "b", "prompt": "two"}\n')

    def run():
        runpy.run_path(SCRIPT)["main"](prompts, results, cluster.address, str(endless))
        return read_runs(results)

    return run


def test_greedy_and_sampled_answers_are_both_compared_with_plain_decoding(benchmark, capsys):
    totals = [one for one in summarize(benchmark()) if one.suite == "all"]
    assert [one.tokens_per_step > 2 for one in totals] == [False, True, True]
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "speculation: 2 of 2 answers equal those of plain",
        "speculation at 0.7: 2 of 2 answers equal those of plain at 0.7",
    ]


def test_one_sampled_answer_that_differs_fails_the_benchmark(benchmark, capsys, monkeypatch):
    def with_another_seed(target, prompt, options):
        changed = prompt.suite == "a" and options["speculation"] == "auto"
        return measure(target, prompt, options | {"seed": int(changed)})

    monkeypatch.setattr(load, "measure", with_another_seed)
    with pytest.raises(SystemExit, match="changed its text"):
        benchmark()
    assert "speculation at 0.7: 1 of 2 answers" in capsys.readouterr().out
