"""Signals, probes and connections, with each role in a process of its own."""

import os
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

from foredraft import Client, UnavailableError
from foredraft.requests import build_request
from foredraft_proto.v1 import generation_pb2_grpc
from support.health import is_serving
from support.metrics import scrape
from support.processes import COMMAND, Cluster, Forked, Role, is_alive, refusing_port, run, wait_until
from support.rig import Rig, random_tokens

PARAMS = {"temperature": 1, "seed": 11}
POD = ("--port=0", "--threads=1")
ROUTER = ("--port=0", "--http-port=0")


def slow_command(seconds):
    """The command line, with every step but those at start-up made longer."""
    code = f"""
import time
from foredraft_cli.main import main
from foredraft_engine.runner import Runner
execute = Runner.execute
def slow(self, segments, sampler_inputs):
    time.sleep({seconds} if sampler_inputs else 0)
    return execute(self, segments, sampler_inputs)
Runner.execute = slow
main()
"""
    return Forked(("-c", code))


@pytest.mark.parametrize("step_seconds", [0.02, pytest.param(0.3, marks=pytest.mark.full, id="a minute")])
def test_sigterm_to_every_role_in_one_stream_cuts_nothing(endless, step_seconds):
    slow = slow_command(step_seconds)
    with (
        Role("verifier", endless, *POD, "--draft-tokens=4", command=slow, finalize=True) as verifier,
        Role("drafter", endless, *POD, finalize=True) as drafter,
        Role(
            "router",
            endless,
            *ROUTER,
            "--verifier",
            verifier.address,
            "--drafter",
            drafter.address,
            finalize=True,
        ) as router,
        Client(router.address, resume_timeout=0) as client,
    ):
        stream = client.stream([5, 6], max_tokens=1000, ignore_eos=True, **PARAMS)
        wait_until(lambda: next(stream).accepted)
        roles = (router, verifier, drafter)
        for role in roles:
            role.popen.terminate()
        wait_until(lambda: not any(is_serving(role.address) for role in roles))
        assert all(is_serving(role.address, "liveness") for role in roles)
        assert httpx.get(f"{router.url}/health", trust_env=False).status_code == 503
        with pytest.raises(UnavailableError, match="draining"):
            client.generate("abc")
        answer = stream.result()
        assert [role.popen.wait(30) for role in roles] == [0, 0, 0]
        assert not any("Traceback" in role.output for role in roles)
    assert answer.token_ids == Rig(endless, k=0).generate([5, 6], 1000, **PARAMS).tokens
    assert answer.speculation.accepted > 600


@pytest.mark.full
def test_pools_of_processes_grow_and_shrink_under_load_with_no_prompt_read_twice(endless, redis):
    joining, prompts = (
        ("--redis", redis.url, "--deployment=blue"),
        [random_tokens(99, seed) for seed in range(6)],
    )
    with ExitStack() as stack:

        def start(role, *flags, **options):
            return stack.enter_context(Role(role, endless, *flags, *joining, **options))

        def verifier():
            return start("verifier", *POD, "--draft-tokens=4", command=slow_command(0.05))

        def running(role):
            return sorted(one.running for one in client.status().members if one.role == role and one.ready)

        def drain(*processes):
            for process in processes:
                process.popen.terminate()
            assert [process.popen.wait(60) for process in processes] == [0] * len(processes)

        verifiers, drafters, router = (
            [verifier() for _ in range(3)],
            [start("drafter", *POD)],
            start("router", *ROUTER),
        )
        client = stack.enter_context(Client(router.address, resume_timeout=0))
        wait_until(lambda: (running("verifier"), running("drafter")) == ([0, 0, 0], [0]), 120)
        streams = [client.stream(prompt, max_tokens=9000, ignore_eos=True, **PARAMS) for prompt in prompts]
        tokens = [next(stream).token_ids for stream in streams]
        wait_until(lambda: scrape(f"{drafters[0].url}/metrics")("verifiers_served") == 3)

        drafters += [start("drafter", *POD) for _ in range(2)]
        drain(*verifiers[1:])
        wait_until(lambda: (running("verifier"), running("drafter")) == ([6], [2, 2, 2]), 120)
        drain(*drafters[:2])
        wait_until(lambda: running("drafter") == [6])
        metrics = scrape(f"{verifiers[0].url}/metrics")
        assert metrics("handovers_total", direction="in") == 4
        assert (metrics("prefill_tokens_total"), metrics("recomputed_tokens_total")) == (2 * 99, 0)

        # Past everything generated so far, so that the last chunks come from the pools as they are now.
        enough = metrics("generated_tokens_total") / 3 + 150
        for stream, received in zip(streams, tokens, strict=True):
            accepted = []
            while len(received) < enough:
                received += (chunk := next(stream)).token_ids
                accepted.append(chunk.accepted)
            assert sum(accepted[-20:]) > 40
        client.close()
        for prompt, received in zip(prompts, tokens, strict=True):
            assert received == Rig(endless, k=0, blocks=600).generate(prompt, len(received), **PARAMS).tokens


def test_a_message_beyond_grpcs_default_size_is_sent_and_received(cluster, client):
    assert len(client.tokenize("\U0001f642" * 1_100_000)) == 4_400_000


def test_a_verifier_whose_steps_stop_fails_its_liveness_check_and_exits(servers, target, plain):
    with Role("verifier", target, *POD, "--stall-timeout=1", command=slow_command(3600)) as stuck:
        spare = Rig(target)
        with refusing_port() as port:
            client = servers.router(target, [stuck.address, f"127.0.0.1:{port}"])
            assert is_serving(stuck.address, "liveness")
            reading = ThreadPoolExecutor(1).submit(
                client.generate, [5], max_tokens=9, ignore_eos=True, **PARAMS
            )
            wait_until(lambda: not is_serving(stuck.address, "liveness"))
            assert "a step has not ended in 1 s" in client.status().members[1].problem
        servers.verifier(spare, port=port)
        assert reading.result(60).token_ids == plain([5], 9, **PARAMS)
        assert stuck.popen.wait(30) == 1


def test_a_saturated_verifier_answers_probes_within_their_default_second(cluster, client):
    verifier = cluster.member("verifier")
    with ThreadPoolExecutor(4) as pool:
        streams = [client.stream(random_tokens(60_000, seed), ignore_eos=True) for seed in range(4)]
        readers = [pool.submit(stream.result) for stream in streams]
        try:
            wait_until(lambda: cluster.member("verifier").queued == 3)
            for _ in range(20):
                assert is_serving(verifier.address, seconds=1) and is_serving(verifier.address, "liveness", 1)
                time.sleep(0.05)
            assert scrape(verifier.metrics_url)("backlog_tokens") > 180_000
            assert not any(reader.done() for reader in readers)
        finally:
            for stream in streams:
                stream.close()
    wait_until(cluster.is_idle)


@pytest.mark.parametrize(("ping_seconds", "silent_seconds"), [(6, 27), (10, 90)])
@pytest.mark.full
def test_a_silent_call_outlasts_the_clients_pings(servers, target, ping_seconds, silent_seconds):
    servers.router(target, [servers.verifier(Rig(target).slowed(silent_seconds))], request_seconds=200)
    options = [("grpc.keepalive_time_ms", ping_seconds * 1000), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(servers.address, options) as channel:
        stub = generation_pb2_grpc.GenerationServiceStub(channel)
        assert (
            stub.Generate(build_request("abc", {"max_tokens": 1}), timeout=200).usage.completion_tokens == 1
        )
    assert servers.metrics(servers.address)("moves_total") == 0


def test_a_client_with_several_routers_leaves_one_that_is_gone(servers, target, plain):
    verifiers, routers = [servers.verifier(Rig(target).slowed())], []
    for _ in range(4):
        servers.router(target, verifiers)
        routers.append(servers.address)
    with Client(routers, timeout=60) as client:
        servers.stop(routers[0])
        assert client.status().members[0].address == routers[1]
        servers.stop(routers[1])
        stream = client.stream([5, 6], max_tokens=100, ignore_eos=True, **PARAMS)
        next(stream)
        servers.stop(routers[2])
        assert stream.result().token_ids == plain([5, 6], 100, **PARAMS)


def test_serve_runs_a_private_redis_restarts_it_and_drains_on_sigterm(endless, program):
    environment = os.environ | {"PATH": str(Path(program("redis-server")).parent)}
    with (
        Cluster(endless, "--threads=1", command=COMMAND, env=environment) as cluster,
        Client(cluster.address) as client,
    ):

        def redis_servers():
            return [one for one in psutil.Process(cluster.popen.pid).children() if "redis" in one.name()]

        (redis,) = redis_servers()
        folder = Path(redis.cwd())
        assert not redis.net_connections("inet")
        assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "redis.sock")] == [0o700] * 2
        redis.kill()
        cluster.expect("the redis-server at .* is back")
        (redis,), verifier = redis_servers(), cluster.member("verifier")
        wait_until(lambda: scrape(verifier.metrics_url)("redis_up"))
        wait_until(
            lambda: (
                client.generate(random_tokens(100), max_tokens=1)
                and scrape(verifier.metrics_url)("kv_bytes_total", tier="redis", direction="out")
            )
        )

        stream = client.stream("abc", max_tokens=1500, ignore_eos=True)
        next(stream)
        # As systemd does it: every process at once.
        for process in (cluster.popen, *psutil.Process(cluster.popen.pid).children()):
            process.terminate()
        assert len(stream.result().token_ids) == 1500
        assert cluster.popen.wait(30) == 0
        assert not is_alive(redis.pid) and not is_alive(verifier.pid) and not folder.exists()


def test_the_private_redis_ends_with_a_launcher_that_is_killed(target, program):
    environment = os.environ | {"PATH": str(Path(program("redis-server")).parent)}
    with Role("serve", target, *ROUTER, env=environment) as launcher:
        children = psutil.Process(launcher.popen.pid).children
        (redis,) = wait_until(lambda: [one for one in children() if "redis" in one.name()])
        launcher.popen.send_signal(signal.SIGKILL)
        wait_until(lambda: not is_alive(redis.pid), 30)


def test_serve_says_when_it_has_no_redis(target, tmp_path):
    with Role("serve", target, *ROUTER, env=os.environ | {"PATH": str(tmp_path)}) as launcher:
        launcher.expect(
            "redis-server is not installed, so each process runs with its local prefix cache only\n"
        )


def test_the_secret_comes_from_a_file_the_environment_or_the_users_own(tmp_path):
    def refusal(*flags, **variables):
        environment = {name: value for name, value in os.environ.items() if "SECRET" not in name} | variables
        redis = f"--redis=unix://{tmp_path}/absent"
        return run(
            "router", tmp_path / "no model", *ROUTER, redis, "--deployment=a", *flags, env=environment
        ).stderr

    assert "needs a cluster secret" in refusal(f"--secret-file={tmp_path}/absent")
    assert "at least 16 characters" in refusal(FOREDRAFT_CLUSTER_SECRET="short")
    assert "no such folder" in refusal(XDG_CONFIG_HOME=str(tmp_path))
    own = tmp_path / "foredraft/cluster-secret"
    assert (stat.S_IMODE(own.stat().st_mode), len(own.read_text().strip())) == (0o600, 64)
