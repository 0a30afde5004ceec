"""Pools of blocks without a model. A block's contents follow from its key."""

import asyncio
import itertools
import signal
import sys
import time

import torch
from prometheus_client import CollectorRegistry

from foredraft_common import rpc
from foredraft_kv.keys import chain_keys
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.pool import BlockPool
from foredraft_kv.transfer.connector import Connector
from foredraft_kv.transfer.link import LocalLink
from foredraft_kv.transfer.sender import TransferService

# Above gRPC's default limit for a message.
LARGE_BLOCK_BYTES = 5 << 20
FAULT_SIGNALS = {"fail": signal.SIGUSR1, "dawdle": signal.SIGUSR2}


class Storage:
    device = torch.device("cpu")

    def __init__(self, blocks, block_bytes):
        self.block_bytes = block_bytes
        self.data = torch.zeros(blocks, block_bytes, dtype=torch.uint8)

    def read_blocks(self, blocks):
        return self.data[blocks]

    def write_blocks(self, blocks, data):
        self.data[blocks] = data


def keys_for(blocks):
    return chain_keys(b"root", range(16 * blocks))


def contents(keys, block_bytes=32):
    return torch.tensor([list(key) for key in keys], dtype=torch.uint8).repeat(1, block_bytes // 32)


def local_blocks(blocks, block_bytes=32):
    return LocalBlocks(BlockPool(blocks), Storage(blocks, block_bytes))


async def _send(port):
    """Serves 16 large blocks. One of the `FAULT_SIGNALS` says what the next send does first."""
    local, keys, send = local_blocks(16, LARGE_BLOCK_BYTES), keys_for(16), LocalLink.send
    local.copy_in(keys, contents(keys, LARGE_BLOCK_BYTES))
    server = rpc.Server(rpc.Endpoint(port=port), [TransferService.NAME])
    TransferService(
        local, Connector("127.0.0.1", torch.device("cpu")), KvMetrics(CollectorRegistry()), lambda: True
    ).add_to(server)
    faults, asked = [], asyncio.Queue()
    for fault, number in FAULT_SIGNALS.items():
        asyncio.get_running_loop().add_signal_handler(number, asked.put_nowait, fault)

    def faulty_send(*arguments):
        if faults:
            if faults.pop() == "fail":
                raise RuntimeError("out of buffers")
            print("about to send", flush=True)
            time.sleep(1)
        send(*arguments)

    LocalLink.send = faulty_send
    async with server.running():
        print("listening on", server.address, "-", flush=True)
        for count in itertools.count(1):
            faults.append(fault := await asked.get())
            print(f"fault {count}: will {fault}", flush=True)


def main():
    asyncio.run(_send(int(sys.argv[1])))
