"""What an operator does in an incident, and what the cluster shows."""

import json
import re
from pathlib import Path

import httpx
import pytest

from foredraft import Client, ForedraftError
from foredraft_common.model_files import tokenizer_hash
from foredraft_router.admission.local_callers import LocalCallers, grpc_host
from foredraft_verifier.spec_decode.remote_proposer import RemoteProposer
from support.metrics import scrape
from support.processes import Process, run, run_json, wait_until
from support.rig import Rig, draft_model, random_tokens

SETTINGS = {"temperature": 0, "ignore_eos": True}


def switch(address, feature, state):
    done = run("switch", feature, state, "--address", address)
    assert (done.returncode, done.stdout) == (0, f"{feature} is {state}\n"), done.stderr


def test_a_request_is_cancelled_through_another_router_and_not_resumed(servers, endless):
    verifiers = [servers.verifier(Rig(endless, blocks=2000).slowed())]
    servers.router(endless, verifiers)
    first, url = servers.address, servers.url
    client = servers.router(endless, verifiers)
    bystander = client.stream("abc", **SETTINGS)
    next(bystander)
    body = {"prompt": "abc", "stream": True, "max_tokens": 20_000, "n": 2, "ignore_eos": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60, trust_env=False) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        request_id = next(events)["id"]
        assert run("cancel", request_id, "--address", servers.address).stdout == "cancelled 2 choices\n"
        assert list(events)[-1]["error"]["code"] == "cancelled_by_operator"
    wait_until(lambda: servers.metrics(first)("requests_total", outcome="cancelled_by_operator") == 1)
    wait_until(lambda: client.status().members[1].running == 1)
    again = run("cancel", request_id, "--address", first)
    assert again.returncode == 1 and "no verifier that answered is running" in again.stderr


def test_a_request_is_found_in_the_json_log_which_holds_no_prompt(cluster, client):
    known = len(cluster.records)
    stream = client.stream("my private words", ignore_eos=True)
    next(stream)
    (started,) = wait_until(lambda: [one for one in cluster.records[known:] if "prompt_tokens" in one])
    assert (started["role"], started["level"], started["prompt_tokens"]) == ("router", "info", 16)
    assert run("cancel", started["request_id"], "--address", cluster.address).returncode == 0
    with pytest.raises(ForedraftError, match="an operator cancelled") as end:
        stream.result()
    assert end.value.reason == "CANCELLED_BY_OPERATOR"
    cluster.expect(f'"{started["request_id"]}", "outcome": "cancelled_by_operator"')
    assert "private" not in cluster.output


def test_speculation_is_switched_under_a_running_stream_and_for_later_pods(servers, endless):
    def verifier(port=0):
        rig = Rig(endless, model=RemoteProposer(tokenizer_hash(endless)), blocks=2000).slowed()
        return servers.verifier(rig, port=port)

    address, drafter = verifier(), servers.drafter(draft_model(endless, blocks=2000))
    client = servers.router(endless, [address], [drafter])
    stream, tokens = client.stream([5, 6], **SETTINGS), []

    def read_until(wanted):
        run_length = 0
        while run_length < 30:
            chunk = next(stream)
            tokens.extend(chunk.token_ids)
            run_length = run_length + 1 if bool(chunk.accepted) == wanted else run_length * wanted

    read_until(True)
    switch(servers.address, "speculation", "off")
    read_until(False)
    servers.stop(address)
    verifier(int(address.rpartition(":")[2]))
    later = servers.router(endless, [address], [drafter])
    assert later.status().switched_off == ("speculation",)
    assert "Switched off: speculation" in run("status", "--address", servers.address).stdout
    assert later.generate("abc", max_tokens=30, **SETTINGS).speculation.drafted == 0
    switch(servers.address, "speculation", "on")
    read_until(True)
    assert tokens == Rig(endless, k=0, blocks=2000).generate([5, 6], len(tokens)).tokens


def test_redis_and_transfer_are_switched_apart(servers, target, redis):
    reader = servers.verifier(Rig(target).slowed(0), prefill_only=True)
    decoder = servers.verifier(Rig(target).slowed(0), redis.settings())
    client = servers.router(target, [reader, decoder])

    def uses(seed):
        before = len(redis.blocks()), servers.metrics(decoder)("kv_bytes_total", tier="peer")
        client.generate(random_tokens(300, seed), max_tokens=3, **SETTINGS)
        wait_until(lambda: not servers.metrics(decoder)("redis_backlog_blocks"))
        return len(redis.blocks()) > before[0], servers.metrics(decoder)(
            "kv_bytes_total", tier="peer"
        ) > before[1]

    assert uses(0) == (True, True)
    switch(servers.address, "redis", "off")
    assert uses(1) == (False, True)
    switch(servers.address, "redis", "on")
    switch(servers.address, "transfer", "off")
    assert uses(2) == (True, False)
    assert servers.metrics(decoder)("switch_on", feature="transfer") == 0


def test_only_callers_on_the_routers_machine_may_use_the_controls():
    callers = ["ipv4:127.0.0.1:9", "ipv6:%5B::1%5D:9", "ipv4:192.0.2.7:9", "ipv4:192.0.2.8:9", "unknown"]
    local = LocalCallers("192.0.2.7")
    assert [grpc_host(caller) in local for caller in callers] == [True, True, True, False, False]


def test_every_role_s_metrics_agree_with_the_answer(cluster, client):
    wait_until(cluster.is_idle)
    urls = [member.metrics_url for member in cluster.members()]
    before = list(map(scrape, urls))
    answer = client.generate(random_tokens(50, seed=77), max_tokens=200, **SETTINGS)
    wait_until(cluster.is_idle)
    after = list(map(scrape, urls))

    def gain(role, name, **labels):
        return after[role](name, **labels) - before[role](name, **labels)

    assert gain(0, "requests_total", outcome="ok") == gain(0, "first_token_seconds_count") == 1
    assert after[0]("members", state="ready") == 2
    assert gain(1, "generated_tokens_total") == 200
    assert gain(1, "draft_tokens_total") == answer.speculation.drafted
    assert gain(1, "accepted_tokens_total") == answer.speculation.accepted > 100
    by_position = [gain(1, "accepted_tokens_total", position=str(at)) for at in range(1, 6)]
    assert by_position == sorted(by_position, reverse=True) and by_position[3] > by_position[4] == 0
    assert gain(1, "accepted_tokens_total", proposer="model") > 0
    assert gain(1, "draft_wait_seconds_sum") > 0
    assert gain(1, "prefix_tokens_total", tier="miss") == gain(2, "prefix_tokens_total", tier="miss") == 48
    assert gain(2, "proposed_tokens_total") > 100


def test_the_docs_list_exactly_the_metrics_that_exist(servers, target, redis):
    pods = servers.verifier(Rig(target), redis.settings()), servers.drafter(draft_model(target))
    servers.router(target)
    existing = set().union(*(servers.metrics(address).names for address in (*pods, servers.address)))
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    cells = "".join(re.findall(r"^\| (`[^|]*)\|", page.partition("## Logs")[0], re.MULTILINE))
    assert {f"foredraft_{name.removesuffix('_total')}" for name in re.findall(r"`(\w+)`", cells)} == existing


def test_a_live_status_shows_rates(cluster):
    with (
        Client(cluster.address) as client,
        Process("status", "--watch", "--address", cluster.address) as watch,
    ):
        stream = client.stream("abc", ignore_eos=True)
        next(stream)
        watch.expect(r"verifier .* [1-9][0-9]*\.[0-9] +[1-9][0-9]+% ")
    assert run_json("status", "--address", cluster.address)["members"][1]["generated_tokens"] > 0
