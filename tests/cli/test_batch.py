import fcntl
import json
import signal

import pytest

from foredraft import UnauthenticatedError, UnavailableError
from foredraft.errors import SetupError
from foredraft_cli.batch import sender
from foredraft_cli.batch.command import batch
from foredraft_cli.batch.input_file import read_input
from foredraft_cli.batch.output_file import open_output
from support.adapters import save_adapter
from support.local_cluster import Servers
from support.processes import Process, refusing_port, wait_until
from support.rig import Rig

CHAT = [{"role": "user", "content": "naïve\u2028text"}]


def request(name, url="/v1/completions", **body):
    body = body or {"prompt": name, "max_tokens": 3, "seed": 1}
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def results(path):
    rows = [json.loads(row) for row in path.read_bytes().splitlines()]
    return sorted(rows, key=lambda row: int(row["id"].rpartition("_")[2]))


@pytest.fixture(scope="module")
def servers(endless):
    """Batch work may fill half of the verifier's queue, which is two requests."""
    with Servers() as running:
        running.pod = running.verifier(Rig(endless, k=0, blocks=2048), max_requests=4)
        running.client = running.router(endless, [running.pod])
        running.grpc, running.http = running.address, running.url
        yield running


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_PAUSE_SECONDS", 0.01)

    def write(*lines):
        (tmp_path / "in").write_bytes("\n".join(lines).encode(errors="surrogateescape"))
        return tmp_path / "in", tmp_path / "out"

    return write


def test_every_route_is_answered_and_a_bad_line_fails_alone(servers, files, capsys):
    source, out = files(
        request("chat", "/v1/chat/completions", messages=CHAT, max_tokens=5, seed=1, stream=True),
        "",
        '{"custom_id": "cut',
        request("chat"),
        request("embed", "/v1/embeddings"),
        request("hot", prompt="a", temperature=1000),
        request("latin", prompt="caf\udce9"),
        "[" * 100_000,
        request("responses", "/v1/responses", input="a", max_output_tokens=2),
        request("messages", "/v1/messages", messages=CHAT, max_tokens=2),
    )
    batch(source, out, servers.grpc, concurrency=1)
    rows = results(out)
    assert [(row["custom_id"], row["error"] and row["error"]["code"]) for row in rows] == [
        ("chat", None),
        (None, "invalid_json_line"),
        ("chat", "duplicate_custom_id"),
        ("embed", "invalid_url"),
        ("hot", "invalid_field"),
        ("latin", "invalid_json_line"),
        (None, "invalid_json_line"),
        ("responses", None),
        ("messages", None),
    ]
    assert rows[1]["error"]["message"].startswith("line 3:")
    assert (rows[1]["response"], rows[4]["response"]["status_code"]) == (None, 400)
    response = rows[0]["response"]
    expected = servers.client.generate(CHAT, max_tokens=5, seed=1).text
    assert (response["status_code"], response["body"]["choices"][0]["message"]["content"]) == (200, expected)
    assert response["body"]["id"].endswith(response["request_id"])
    assert "9 of 9 done, 6 of them failed" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_input(files, encoding):
    lines = [request("a", prompt="naïve\u2028text", priority="interactive"), request("b")]
    source, _ = files(*lines)
    clean = read_input(source)
    source.write_bytes(("\r\n\r\n".join(lines) + "\r\n").encode(encoding))
    assert read_input(source) == clean
    assert [json.loads(line.body)["priority"] for line in clean.lines] == ["batch", "batch"]


@pytest.mark.parametrize("content", ["", json.dumps([json.loads(request("a"))], indent=2)], ids=range(2))
def test_a_file_without_requests_is_refused(files, content):
    with pytest.raises(SetupError, match="holds no request"):
        batch(*files(content))


def test_a_file_cut_at_any_byte_keeps_exactly_its_whole_results(files):
    source, out = files(request("a"), request("b"))
    requests = read_input(source)

    def finish():
        with open_output(out, requests) as output:
            left = [line for line in requests.lines if line.index not in output.done]
            for line in left:
                output.add(line, {"status_code": 200}, None)
        return len(left)

    finish()
    whole = out.read_bytes()
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size])
        assert (finish(), out.read_bytes()) == (2 - whole[: size + 1].count(b"\n"), whole)


@pytest.mark.full
def test_a_killed_run_resumes_without_repeating_or_losing_a_line(servers, files):
    names = [str(number) for number in range(20)]
    source, out = files(*(request(name, prompt=name, max_tokens=50, ignore_eos=True) for name in names))
    with Process("batch", source, "--out", out, "--address", servers.grpc, "--concurrency=1") as run:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") >= 2)
        run.popen.send_signal(signal.SIGKILL)
        assert run.popen.wait(30) != 0
        assert "0 of 20 done" in run.output
    *kept, last = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join(kept) + last[:200])
    batch(source, out, servers.http, concurrency=1)
    assert out.read_bytes().startswith(b"".join(kept))
    assert [(row["custom_id"], row["error"]) for row in results(out)] == [(name, None) for name in names]


def test_no_other_file_is_overwritten_or_added_to(servers, files):
    source, out = files(request("a"))
    batch(source, out, f"{servers.http}/v1")
    files(request("a", prompt="edited"))
    for content in (out.read_bytes(), out.read_bytes()[:60], b"notes", b"{}\n"):
        out.write_bytes(content)
        with pytest.raises(SetupError, match="not a result of this input"):
            batch(source, out, servers.http)
        assert out.read_bytes() == content
    with pytest.raises(SetupError, match="is the input file"):
        batch(source, source, servers.http)
    with out.open("w") as held, pytest.raises(SetupError, match="another run"):
        fcntl.flock(held, fcntl.LOCK_EX)
        batch(source, out, servers.http)


def test_overload_is_waited_out_and_is_never_a_result(servers, files):
    source, out = files(request("a"), request("b"))
    with servers.client.stream("abc", n=2, ignore_eos=True) as stream:
        next(stream)
        # An interactive request would still get in.
        assert servers.client.generate("abc", max_tokens=1).token_ids
        with pytest.raises(UnavailableError, match="nothing was answered for 1 seconds"):
            batch(source, out, servers.http, retry_timeout=1)
        assert out.read_bytes() == b""
        # Each was sent at once, and again after the second that the router asked for.
        assert servers.metrics(servers.grpc)("requests_total", outcome="overloaded") == 4
    batch(source, out, servers.http)
    assert [row["error"] for row in results(out)] == [None, None]


def test_a_cluster_without_verifiers_fails_no_line(servers, endless, files):
    source, out = files(request("a"))
    servers.router(endless)
    with pytest.raises(UnavailableError, match="no verifier is ready"):
        batch(source, out, servers.url, retry_timeout=0)
    assert out.read_bytes() == b""


def test_lines_for_an_adapter_that_no_verifier_can_apply_fail_alone(servers, endless, files, tmp_path):
    source, out = files(request("a", model="law", prompt="a"), request("b"))
    servers.router(endless, [servers.pod], loras={"law": str(save_adapter(tmp_path / "law", endless))})
    batch(source, out, servers.url, concurrency=1, retry_timeout=20)
    assert [(row["error"] or {}).get("code") for row in results(out)] == ["no_lora_verifier", None]


def test_a_wrong_key_or_address_stops_the_run_and_fails_no_line(servers, endless, files, monkeypatch):
    source, out = files(request("a"), "bad")
    servers.router(endless, [servers.pod], keys=["key"])
    with pytest.raises(UnauthenticatedError, match="FOREDRAFT_API_KEY"):
        batch(source, out, servers.url)
    with refusing_port() as port, pytest.raises(UnavailableError, match="cannot reach"):
        batch(source, out, f"http://127.0.0.1:{port}")
    assert out.read_bytes() == b""
    monkeypatch.setenv("FOREDRAFT_API_KEY", "key")
    batch(source, out, servers.address)
    assert results(out)[0]["response"]["status_code"] == 200
