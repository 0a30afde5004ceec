"""Routers, verifiers, drafters, ranks and Redis are killed, paused, drained and restarted under load."""

import random
import signal
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from foredraft import Client, ForedraftError
from support.budgets import calibrated_budget
from support.hybrid_models import save_hybrid_model
from support.metrics import scrape
from support.processes import FORKED, Forked, Role, wait_until
from support.quantised_models import save_quantised
from support.rig import random_tokens

# Longer than a router waits for an answer, and than ranks wait for each other.
PAUSE_SECONDS = {"router": 2, "verifier": 5, "drafter": 5, "redis": 3, "rank": 8}
EVERY_HARM = [
    *((harm, role) for harm in ("kill", "pause", "drain") for role in ("router", "verifier", "drafter")),
    *((harm, role) for harm in ("kill", "pause") for role in ("redis", "rank")),
]
# Each round does several harms at once, and leaves a router and a verifier alone.
SHORT = [
    [("kill", "verifier"), ("drain", "router"), ("pause", "redis")],
    [("drain", "verifier"), ("kill", "drafter"), ("pause", "router")],
    [("pause", "verifier"), ("kill", "router"), ("drain", "drafter"), ("kill", "redis")],
]
LONG = [
    *([harm] for harm in EVERY_HARM),
    *SHORT,
    [("drain", "verifier"), ("kill", "verifier")],
    [("drain", "verifier"), ("drain", "verifier"), ("kill", "drafter"), ("kill", "drafter")],
]
# Answers have to last, however fast the machine, for a harm to hit them.
PACED = """
import time
from foredraft_cli.main import main
from foredraft_verifier.verifier import Verifier
step = Verifier.step
Verifier.step = lambda self: step(self) and not time.sleep(0.03)
main()
"""


class ClusterState:
    def __init__(self, stack, model, redis, flags, generator):
        self._stack, self._model, self._redis, self._generator = stack, model, redis, generator
        pod = ("--port=0", "--threads=1")
        self._flags = {
            "router": ("--port=0", "--http-port=0"),
            # A small pool, so that blocks are evicted and requests preempted too.
            "verifier": (*pod, *flags, "--draft-tokens=3", "--kv-cache-tokens=6000"),
            "drafter": pod,
        }
        self.everyone = []
        counts = {"router": 2, "verifier": 3, "drafter": 2}
        self.roles = {role: [self._start(role) for _ in range(count)] for role, count in counts.items()}
        self.addresses = [router.address for router in self.roles["router"]]

    def _start(self, role, *flags):
        joining = ("--redis", self._redis.url, "--deployment=chaos")
        command = Forked(("-c", PACED)) if role == "verifier" else FORKED
        self.everyone.append(Role(role, self._model, *self._flags[role], *joining, *flags, command=command))
        return self._stack.enter_context(self.everyone[-1])

    def members(self, address):
        with suppress(ForedraftError), Client(address) as client:
            return client.status().members
        return []

    def wait_until_whole(self):
        pids = {process.popen.pid for role in ("verifier", "drafter") for process in self.roles[role]}
        for process in (*self.roles["router"], *self.roles["verifier"], *self.roles["drafter"]):
            assert process.address
        for address in self.addresses:
            wait_until(lambda at=address: {one.pid for one in self.members(at)[1:] if one.ready} == pids, 120)

    def choose(self, role, spared):
        """A busy one, where there is one."""
        running = {one.pid: one.running for address in self.addresses for one in self.members(address)}
        others = [one for one in self.roles["verifier" if role == "rank" else role] if one not in spared]
        self._generator.shuffle(others)
        return max(others, key=lambda one: bool(running.get(one.popen.pid)))

    def harm(self, harm, role, victim):
        """Returns when the harm is over, and the victim's successor has been started."""
        if role == "redis":
            begin, end = {"kill": ("kill", "start"), "pause": ("pause", "resume")}[harm]
            getattr(self._redis, begin)()
            time.sleep(PAUSE_SECONDS[role])
            getattr(self._redis, end)()
            return
        process, port = psutil.Process(victim.popen.pid), victim.address.rpartition(":")[2]
        if role == "rank":
            ranks = [one for one in process.children(recursive=True) if "RankActor" in "".join(one.cmdline())]
            process = self._generator.choice(ranks)
        process.send_signal({"kill": signal.SIGKILL, "pause": signal.SIGSTOP, "drain": signal.SIGTERM}[harm])
        if harm == "pause":
            time.sleep(PAUSE_SECONDS[role])
            with suppress(psutil.NoSuchProcess):
                process.resume()
            if role != "rank":
                return
        assert victim.popen.wait(120) == (1 if role == "rank" else 0 if harm == "drain" else -signal.SIGKILL)
        role = "verifier" if role == "rank" else role
        successor = self._start(role, *([f"--port={port}"] if role == "router" else []))
        self.roles[role][self.roles[role].index(victim)] = successor


def make_requests(count, generator):
    documents = [random_tokens(generator.randrange(20, 300), seed) for seed in range(20)]
    return [
        {
            "prompt": generator.choice(documents)
            + random_tokens(generator.randrange(1, 20), seed=100 + index),
            "max_tokens": generator.randrange(40, 200),
            "seed": index,
            "temperature": generator.choice([0, 1]),
            "frequency_penalty": generator.choice([0, 0.3]),
            "stop": generator.choice([[], ["e!", "zq"]]),
            "n": generator.choice([1, 1, 1, 2]),
            "ignore_eos": True,
        }
        for index in range(count)
    ]


def answer(client, request, **settings):
    received = Counter()
    with client.stream(**request, **settings) as stream:
        for chunk in stream:
            assert chunk.token_offset == received[chunk.index]
            received[chunk.index] += len(chunk.token_ids)
        return stream.result()


@contextmanager
def clients_of(fleet):
    """Each starts at another router."""
    with Client(fleet.addresses, timeout=300) as one, Client(fleet.addresses[::-1], timeout=300) as other:
        yield one, other


def run_chaos(model, redis, rounds, count, *flags, hit_share=0.5):
    """The `flags` are the verifiers'. Returns the compactions that the surviving ones made."""
    generator = random.Random(4)
    requests, rounds, answers = make_requests(count, generator), generator.sample(rounds, len(rounds)), {}
    with ExitStack() as stack, ThreadPoolExecutor(64) as load, ThreadPoolExecutor(4) as harms:
        fleet = ClusterState(stack, model, redis, flags, generator)
        fleet.wait_until_whole()
        with clients_of(fleet) as (client, _):
            calm = list(
                load.map(lambda one: answer(client, one, speculation="off", cache_salt="calm"), requests)
            )

        for number, plan in enumerate(rounds):
            share = range(number, count, len(rounds))
            before, after = share[: len(share) * 2 // 3], share[len(share) * 2 // 3 :]
            with clients_of(fleet) as clients:

                def send(indices, clients=clients):
                    return {
                        at: load.submit(answer, clients[turn % 2], requests[at])
                        for turn, at in enumerate(indices)
                    }

                answers |= (under_way := send(before))
                wait(under_way.values(), timeout=120, return_when=FIRST_COMPLETED)
                victims = []
                for _, role in plan:
                    victims.append(None if role == "redis" else fleet.choose(role, victims))
                harming = [
                    harms.submit(fleet.harm, *harm, one) for harm, one in zip(plan, victims, strict=True)
                ]
                for at in after:
                    answers |= send([at])
                    time.sleep(0.1)
                for future in (*harming, *(answers[at] for at in share)):
                    future.result()
            fleet.wait_until_whole()

        assert [answers[at].result().choices for at in range(count)] == [one.choices for one in calm]
        wait_until(
            lambda: (
                not any(
                    one.running or one.kv_blocks_used for at in fleet.addresses for one in fleet.members(at)
                )
            )
        )
        fleet.wait_until_whole()
        # The harms hit running requests, and neither drafting nor the cache had quietly stopped.
        moves = Counter(record.get("cause") for process in fleet.everyone for record in process.records)
        assert moves["failover"] > 0 and moves["drain"] > 0
        results = [future.result() for future in answers.values()]
        tokens = sum(one.usage.completion_tokens for one in results)
        assert sum(one.speculation.accepted for one in results) > 0.3 * tokens
        assert sum(one.usage.cached_tokens > 0 for one in results) > hit_share * count
        assert not any("Traceback" in process.output for process in fleet.everyone)
        return sum(scrape(f"{one.url}/metrics")("compactions_total") for one in fleet.roles["verifier"])


@pytest.mark.full
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("rounds", "count", "tp"),
    [pytest.param(SHORT, 120, 1, id="short"), pytest.param(LONG, 1000, 2, id="long")],
)
def test_no_answer_is_lost_or_changed(target, redis, rounds, count, tp):
    run_chaos(target, redis, rounds, count, f"--tp={tp}")


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_nor_with_int4_and_int8_weights_and_an_8_bit_cache(redis, tmp_path):
    # Its tables and one other matrix are floats, which `--weights` takes.
    model, _ = save_quantised(tmp_path, "awq")
    run_chaos(model, redis, SHORT, 120, "--weights=int8", "--kv-cache-dtype=int8")


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_nor_with_fp8_weights_under_a_kv_budget(redis, tmp_path):
    model, _ = save_quantised(tmp_path, "fp8 block")
    # Most requests pass the first compaction, at 224 tokens.
    budget = calibrated_budget(model, tmp_path / "statistics.safetensors", 96)
    flags = (f"--kv-budget={budget.tokens}", f"--kv-statistics={budget.statistics}")
    assert run_chaos(model, redis, SHORT, 120, *flags) > 0


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_nor_on_a_model_with_recurrent_state(redis, tmp_path):
    # Each document is used six times, and may hit only from its third use. The shortest have no state.
    run_chaos(save_hybrid_model(tmp_path), redis, SHORT, 120, hit_share=0.25)
