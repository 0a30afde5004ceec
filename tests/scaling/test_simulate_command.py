"""`foredraft simulate`, and the files that it reads."""

import json

import pytest
from typer.testing import CliRunner

from foredraft.errors import SetupError
from foredraft_cli.main import app
from foredraft_cli.simulate.costs import BUILT_IN, read_costs
from foredraft_cli.simulate.trace import Arrival, multiply, read_trace
from support.processes import run

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
LINE = '{"timestamp": 0, "input_length": 600, "output_length": 5}\n'


@pytest.fixture
def write(tmp_path):
    def write(content, name="trace"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_both_formats_are_read_in_order_of_time(write):
    azure = HEADER + "2023-11-16 18:17:05.4799600,30,4\r\n\n2023-11-16 18:17:03.9799600,1025,2"
    assert read_trace(write(azure)) == [Arrival(0, 1025, 2), Arrival(1.5, 30, 4)]
    mooncake = '{"timestamp": 1500, "input_length": 1024, "output_length": 2, "hash_ids": [7, 8]}\n' + LINE
    assert read_trace(write(mooncake)) == [Arrival(0, 600, 5), Arrival(1.5, 1024, 2, (7,))]


def test_copies_share_prefixes_only_within_themselves():
    copies = multiply([Arrival(0, 600, 1, (7,)), Arrival(5, 600, 1, (7,))], 3)
    assert len(copies) == 6 and len({one.blocks for one in copies}) == 3


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "holds no requests"),
        (HEADER, "holds no requests"),
        (b"PK\x03\x04" + bytes(range(256)), "not text"),
        ("time,tokens\n1,2", "lacks TIMESTAMP"),
        (HEADER + "yesterday,1,2", "line 2: TIMESTAMP must be a date"),
        (HEADER + "2023-11-16,-1,2", "line 2: ContextTokens must be"),
        (HEADER + "2023-11-16,1", "line 2: it has 2 columns"),
        (HEADER + "2023-11-16,1,2\n1970-01-01,1,2", "more than 31 days"),
        (LINE + "{oops", "line 2: it is not JSON"),
        (LINE + "[]", "line 2: it is not a JSON object"),
        ('{"timestamp": 0, "input_length": 1}', "line 1: it has no output_length"),
        (LINE.replace(": 0", ": NaN"), "timestamp must be"),
        (LINE.replace("600", "1.5"), "input_length must be"),
        (LINE.replace("}", ', "hash_ids": ["a"]}'), "hash_ids must be"),
    ],
)
def test_a_bad_trace_is_explained(write, content, words):
    with pytest.raises(SetupError, match=words):
        read_trace(write(content))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"news": 0, "version": 2', "version: Input should be 1"),
        ('"acceptance": 0.7', '"acceptance": 7', "acceptance"),
        ('"fixed": 0.015', '"fixed": 0', "verifier.step_seconds.fixed"),
        ('"gpus": 4', '"gpus": 4, "gpu": 4', "verifier.gpu"),
        ("{", "", "Invalid JSON"),
    ],
)
def test_a_bad_cost_model_is_explained(write, old, new, words):
    with pytest.raises(SetupError, match=words):
        read_costs(write(BUILT_IN.read_text().replace(old, new)))


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--min-drafters=9", "drafters: the maximum 4 is below the minimum 9"),
        ("--token-seconds=0", "token_seconds must be a positive"),
        ("--duration=0", "--duration"),
        ("--start=5", "--start"),
        ("--copies=9999999", "--copies"),
        ("--chart=chart.gif", "--chart"),
        ("--costs=missing.json", "cannot read the cost model"),
    ],
)
def test_a_bad_flag_is_explained(write, flag, words):
    result = CliRunner().invoke(
        app, ["simulate", str(write(LINE)), "--max-verifiers=4", "--max-drafters=4", flag]
    )
    assert isinstance(result.exception, SetupError) and words in str(result.exception)


def test_a_request_that_no_verifier_could_hold_is_refused(write):
    result = CliRunner().invoke(app, ["simulate", str(write(LINE.replace("600", "999999")))])
    assert "verifier.kv_tokens" in str(result.exception)


def test_targets_that_no_fleet_meets_are_said_to_be(write):
    result = CliRunner().invoke(
        app, ["simulate", str(write(LINE)), "--token-seconds=0.0001", "--max-verifiers=4"]
    )
    assert "No fixed fleet of up to 4 verifiers" in result.stdout


def test_the_table_the_chart_and_the_json_all_say_that_they_are_simulated(write, tmp_path):
    trace = write("".join(LINE.replace(": 0", f": {50 * index}") for index in range(400)))
    chart, saved = tmp_path / "chart.svg", tmp_path / "figures.json"
    done = run("simulate", trace, "--start=1", "--explain", "--chart", chart, "--json", saved)
    assert done.returncode == 0, done.stderr
    assert "Simulated, not measured" in done.stdout and "never measured on a GPU" in done.stdout
    assert "From 1 to 2" in done.stdout
    assert all(
        words in chart.read_text() for words in ("Simulated", "Load", "Replicas", "delay", "per token")
    )
    figures = json.loads(saved.read_text())
    assert (figures["version"], figures["simulated"]) == (1, True)
    names = " ".join(one["name"] for one in figures["runs"])
    assert all(word in names for word in ("autoscaler", "peak", "HPA", "round-robin", "colocated"))
    assert all(one["requests"] == 400 and one["gpu_hours"] > 0 for one in figures["runs"])
