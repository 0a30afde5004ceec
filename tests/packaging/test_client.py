"""foredraft-client, installed alone and beside the server."""

import dataclasses
import json
import os
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
from google.rpc import error_details_pb2, status_pb2
from packaging.requirements import Requirement

from foredraft import Client, OverloadedError
from foredraft.status import unpack_error
from foredraft_common.status import pack_error
from support.installs import ROOT, Venv, call
from support.processes import Cluster

CLIENT, SERVER = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT / "core", ROOT)
)
OLDEST = [
    f"{needed.name}=={bound.version}"
    for needed in map(Requirement, CLIENT["dependencies"])
    for bound in needed.specifier
    if bound.operator == ">="
]
SETTINGS = {"max_tokens": 2000, "ignore_eos": True}


def test_the_distributions_have_one_version():
    assert CLIENT["version"] == SERVER["version"]


def test_the_clients_status_messages_match_googles():
    error = OverloadedError("busy", field="n", retry_after=1.5)
    status = status_pb2.Status.FromString(pack_error(error))
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    assert (status.code, status.message) == (8, "busy")
    assert status.details[0].Unpack(info) and status.details[1].Unpack(retry)
    # A proxy may add details of its own.
    status.details.add().Pack(error_details_pb2.DebugInfo(stack_entries=["other"]))
    read = unpack_error(status.SerializeToString())
    assert (type(read), read.reason, read.field, read.retry_after) == (
        OverloadedError,
        error.reason,
        "n",
        1.5,
    )


@pytest.fixture(scope="module")
def mortal(endless):
    with Cluster(endless, "--threads=1") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The client's is built from its source archive. The server's lacks the kernels, to save time."""
    folder = tmp_path_factory.mktemp("wheels")
    call(sys.executable, "-m", "build", ROOT / "core", "--outdir", folder)
    call(sys.executable, "-m", "build", ROOT, "--wheel", "-Cwheel.cmake=false", "--outdir", folder)
    return {
        "foredraft-client": next(folder.glob("foredraft_client-*-py3-none-any.whl")),
        "foredraft": next(folder.glob("foredraft-*.whl")),
    }


@pytest.mark.full
@pytest.mark.parametrize("pins", [[], OLDEST], ids=["newest", "oldest"])
def test_the_client_is_small_needs_no_compiler_and_outlives_its_router(pins, mortal, tmp_path):
    if pins and sys.version_info >= (3, 12):
        pytest.skip("the oldest grpcio has no wheel for this Python")
    venv = Venv(tmp_path / "venv")
    no_compiler = os.environ | {"PATH": str(tmp_path), "CC": "", "CXX": ""}
    venv.pip("install", "--only-binary=:all:", ROOT / "core", *pins, env=no_compiler)
    installed = {one.name.replace("_", "-") for one in distributions(path=[str(venv.site)])}
    # grpcio has needed one or the other.
    assert installed - {"six", "typing-extensions"} == {"foredraft-client", "grpcio", "protobuf"}
    assert not (venv.site / "foredraft_proto" / "internal").exists()
    assert sum(path.lstat().st_size for path in venv.site.rglob("*")) < 60e6

    known = len(mortal.records)
    program = Path(__file__).with_name("client_program.py")
    report = json.loads(venv.python(program, mortal.address, json.dumps(SETTINGS)))
    # Each of the two answers was asked of a router, and again of its successor.
    assert sum("prompt_tokens" in one and "outcome" not in one for one in mortal.records[known:]) == 4
    assert report["field"] == "top_p"
    with Client(mortal.address) as client:
        assert report["info"] == dataclasses.asdict(client.model_info())
        for answer in report["answers"]:
            assert answer["token_ids"] == client.generate("abc", seed=answer["seed"], **SETTINGS).token_ids


def client_folder(venv):
    """Where the environment's working client comes from."""
    return Path(venv.python("-c", "import foredraft.client as one; print(one.__file__)")).parents[1]


@pytest.mark.full
def test_the_client_installs_from_a_git_url(tmp_path):
    venv = Venv(tmp_path)
    venv.pip("install", f"git+{ROOT.as_uri()}#subdirectory=core")
    assert client_folder(venv) == venv.site


@pytest.mark.full
@pytest.mark.parametrize(
    "order", [("foredraft", "foredraft-client"), ("foredraft-client", "foredraft")], ids="+".join
)
def test_either_distribution_outlives_the_other(order, wheels, tmp_path):
    venv = Venv(tmp_path)
    for name in order:
        venv.pip("install", "--no-deps", "--no-compile", wheels[name])
    one, other = (set(installed.files) for installed in distributions(path=[str(venv.site)]))
    assert not one & other
    venv.borrow_dependencies()

    def assert_server_runs_on_its_own_copy():
        assert client_folder(venv) == venv.site / "foredraft_bundled"
        venv.python("-c", "import foredraft_router.entrypoints.grpc_api, foredraft_proto.internal.member_pb2")

    assert_server_runs_on_its_own_copy()
    venv.pip("uninstall", "-y", order[0])
    if order[1] == "foredraft":
        assert_server_runs_on_its_own_copy()
    else:
        assert client_folder(venv) == venv.site
