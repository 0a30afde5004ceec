"""`foredraft lora`: the adapters of a running cluster."""

import json
import os
from typing import Annotated

import typer

from foredraft_cli import flags
from foredraft_cli.controls import connect
from foredraft_cli.display import print_table
from foredraft_proto.v1 import adapters_pb2
from foredraft_proto.v1.adapters_pb2_grpc import AdapterServiceStub

_CALL_SECONDS = 30
# Longer than the router's own deadline.
_LOAD_SECONDS = 330
_Name = Annotated[str, typer.Argument(help="What requests give as their model.")]

app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Load, unload and list the cluster's LoRA adapters."
)


@app.command()
def load(
    name: _Name,
    path: Annotated[
        str, typer.Argument(help="A folder under the router's --lora-dir, or a Hugging Face name.")
    ],
    address: flags.Address = flags.ADDRESS,
) -> None:
    """Serve an adapter. If the name is in use, new requests get the new weights."""
    # The router has a working folder of its own.
    path = os.path.abspath(path) if path.startswith(("./", "../")) else path
    request = adapters_pb2.LoadAdapterRequest(name=name, path=path, replace=True)
    with connect(address) as (channel, metadata):
        stub = AdapterServiceStub(channel)
        adapter = stub.LoadAdapter(request, timeout=_LOAD_SECONDS, metadata=metadata).adapter
    print(f"loaded {name}: rank {adapter.rank}, digest {adapter.digest}")


@app.command()
def unload(name: _Name, address: flags.Address = flags.ADDRESS) -> None:
    """Stop serving an adapter. Requests under way run to their end."""
    request = adapters_pb2.UnloadAdapterRequest(name=name)
    with connect(address) as (channel, metadata):
        AdapterServiceStub(channel).UnloadAdapter(request, timeout=_CALL_SECONDS, metadata=metadata)
    print(f"unloaded {name}")


@app.command("list")
def list_adapters(address: flags.Address = flags.ADDRESS, as_json: flags.Json = False) -> None:
    """List the adapters, each with the number of verifiers that hold it."""
    request = adapters_pb2.ListAdaptersRequest()
    with connect(address) as (channel, metadata):
        answer = AdapterServiceStub(channel).ListAdapters(request, timeout=_CALL_SECONDS, metadata=metadata)
    columns = ("name", "rank", "verifiers", "digest", "path")
    adapters = [{column: getattr(one, column) for column in columns} for one in answer.adapters]
    if as_json:
        print(json.dumps({"adapters": adapters}))
    elif adapters:
        print_table([tuple(map(str.upper, columns)), *(tuple(map(str, one.values())) for one in adapters)])
    else:
        print("no adapters are loaded")
