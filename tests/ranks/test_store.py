"""The store through which ranks on different machines meet."""

import shutil
import subprocess
import sys

import pytest

from support.processes import run

# torch looks the store's peers up in DNS, so this runs where there is no network but loopback.
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
MEET = """
from concurrent.futures import ThreadPoolExecutor
import psutil, torch
from foredraft_verifier.ranks import groups
from foredraft_verifier.ranks.link import Link

store, address = groups.open_store("127.0.0.2")
with ThreadPoolExecutor(2) as threads:
    rank, verifier = threads.map(lambda at: Link("steps", address, at, 1, f"127.0.0.{3 + at}"), (0, 1))
    for message in (b"", b"x" * 4088, b"y" * 4089, bytes(range(256)) * 999):
        received = threads.submit(rank.receive, 1, idle=True)
        verifier.send({0: message})
        assert received.result(30) == message
print(*sorted(one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"))
"""


def test_members_meet_over_tcp_and_listen_only_where_told():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], timeout=30).returncode:
        pytest.skip("this user cannot make a network namespace")
    done = run("-c", MEET, command=[*ISOLATED, sys.executable])
    assert done.stdout == "127.0.0.2 127.0.0.3 127.0.0.4\n", done.stderr
