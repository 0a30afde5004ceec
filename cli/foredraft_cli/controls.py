"""`foredraft cancel` and `foredraft switch`: the controls for an incident."""

import enum
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import grpc
import typer

from foredraft import ForedraftError
from foredraft.channels import CHANNEL_OPTIONS
from foredraft.credentials import Metadata, client_credentials
from foredraft.progress import explain
from foredraft_cli import flags
from foredraft_proto.internal import admin_pb2, admin_pb2_grpc, verifier_pb2

_CALL_SECONDS = 30


class Feature(enum.StrEnum):
    speculation = "speculation"
    redis = "redis"
    transfer = "transfer"


class State(enum.StrEnum):
    on = "on"
    off = "off"


@contextmanager
def connect(address: str) -> Iterator[tuple[grpc.Channel, Metadata]]:
    metadata, tls = client_credentials(None, None)
    channel = (
        grpc.secure_channel(address, tls, CHANNEL_OPTIONS)
        if tls
        else grpc.insecure_channel(address, CHANNEL_OPTIONS)
    )
    try:
        with channel:
            yield channel, metadata
    except grpc.RpcError as failure:
        raise explain(failure, address) from None


def cancel(
    request_id: Annotated[str, typer.Argument(help="From the router's log, or from the answer's start.")],
    address: flags.Address = flags.ADDRESS,
) -> None:
    """End a request, whichever router it came through. Run it on a router's machine."""
    # HTTP puts a word before the id.
    request = verifier_pb2.CancelRequest(request_id=re.split("[-_]", request_id)[-1])
    with connect(address) as (channel, metadata):
        admin = admin_pb2_grpc.AdminServiceStub(channel)
        choices = admin.Cancel(request, timeout=_CALL_SECONDS, metadata=metadata).choices
    if not choices:
        raise ForedraftError(f"no verifier that answered is running the request {request_id}")
    print(f"cancelled {choices} {'choice' if choices == 1 else 'choices'}")


def switch(feature: Feature, state: State, address: flags.Address = flags.ADDRESS) -> None:
    """Switch a feature off or on in the whole cluster. Run it on a router's machine."""
    request = admin_pb2.SetSwitchRequest(feature=feature, on=state == State.on)
    with connect(address) as (channel, metadata):
        admin = admin_pb2_grpc.AdminServiceStub(channel)
        unreached = admin.SetSwitch(request, timeout=_CALL_SECONDS, metadata=metadata).unreached
    print(f"{feature} is {state}")
    for process in unreached:
        print(f"{process} did not confirm it, and will be told when it answers")
