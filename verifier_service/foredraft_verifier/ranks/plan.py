"""What a verifier asks of Ray's driver, and what it gets."""

import json
import struct
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Self

from foredraft.errors import SetupError
from foredraft_common.hosts import is_loopback
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.kv_budget import KvBudget
from foredraft_engine.lora_limits import LoraLimits

# How often the driver asks the ranks whether they live, and then tells the verifier.
HEARTBEAT_SECONDS = 0.5
# Rank 0 sends its `ExpertCounts` ahead of each step's samples.
EXPERT_COUNTS = struct.Struct("<4q")


@dataclass(frozen=True)
class Plan:
    """How to run one model on `size` ranks.

    Attributes:
        folder: An absolute path, the same on every node.
        backend: Its `threads` are ignored. The device `auto` takes GPUs if the Ray cluster has any.
        threads: For all ranks together. By default the ranks on a machine share its cores.
        ray_address: Of an existing cluster's head. Without it the driver starts a private Ray.
        insecure: Whether that cluster's nodes may lie beyond loopback.
        hidden_states: What rank 0 keeps for a drafter.
        link_host: Where the verifier's own ends of KV transfer links listen.
    """

    folder: str
    size: int
    backend: BackendChoice
    threads: int | None = None
    kv_cache_tokens: int | None = None
    ray_address: str | None = None
    insecure: bool = False
    hidden_states: HiddenStateSpec | None = None
    budget: KvBudget | None = None
    link_host: str = "127.0.0.1"
    lora: LoraLimits | None = None

    def check_nodes(self, hosts: Iterable[str]) -> None:
        """The ranks and the verifier listen on their nodes' addresses, without authentication."""
        exposed = sorted({host for host in hosts if not is_loopback(host)})
        if exposed and not self.insecure:
            raise SetupError(
                f"refusing to run ranks on a Ray cluster at {', '.join(exposed)}: they listen there without "
                "authentication, so anyone could call them. Pass --insecure if the network is trusted"
            )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        if hidden_states := fields["hidden_states"]:
            fields["hidden_states"] = HiddenStateSpec(
                **hidden_states | {"layers": tuple(hidden_states["layers"])}
            )
        if budget := fields["budget"]:
            fields["budget"] = KvBudget(**budget)
        if lora := fields["lora"]:
            fields["lora"] = LoraLimits(**lora)
        return cls(**fields | {"backend": BackendChoice(**fields["backend"])})


@dataclass(frozen=True)
class RankInfo:
    """A rank that has loaded its shard. `host` is its Ray node's address."""

    host: str
    pid: int
    backend: str
    threads: int
    fingerprint: str
    block_bytes: int
    on_gpu: bool
    # Its `gpu_name`.
    gpu: str
    expert_cache: float = 1.0


@dataclass(frozen=True)
class Ready:
    """The ranks wait for the verifier at the store. It is to call from `verifier_host`."""

    ranks: list[RankInfo]
    blocks: int
    store_address: str
    verifier_host: str
