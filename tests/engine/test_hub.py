"""Downloads, from a stand-in for Hugging Face on loopback that holds one gated model in a few revisions."""

import hashlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from foredraft.errors import SetupError
from foredraft_common.model_files import locate
from support.processes import run

TOKEN = "hf_test"
COMMITS = {"main": "a" * 40, "v1": "b" * 40, "mirrored": "c" * 40}
UNMIRRORED = "d" * 40
NEEDED = {"config.json", "model.safetensors", "additional_chat_templates/tool_use.jinja"}
FILES = [*NEEDED, "consolidated.safetensors", "original/params.json", "original/chat_template.jinja"]
LOCATE = """
import sys
from foredraft.errors import SetupError
from foredraft_common.model_files import locate
try:
    print(locate("lab/gated", weights=True, revision=sys.argv[1] or None))
except SetupError as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        action, _, rest = path.partition("lab/gated/")[2].partition("/")
        revision, _, file = rest.partition("/")
        commit = COMMITS.get(revision, revision)
        if (action, revision) == ("revision", "mirrored"):
            self.reply(200, json.dumps({"id": "lab/gated", "sha": UNMIRRORED}))
        elif commit == UNMIRRORED:
            self.reply(404, "")
        elif commit not in COMMITS.values():
            self.reply(404, "", {"X-Error-Code": "RevisionNotFound"})
        elif action == "revision":
            self.reply(
                200,
                json.dumps(
                    {"id": "lab/gated", "sha": commit, "siblings": [{"rfilename": one} for one in FILES]}
                ),
            )
        elif action == "tree":
            entries = [{"type": "file", "path": one, "size": 40, "oid": digest(commit, one)} for one in FILES]
            self.reply(200, json.dumps(entries))
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, "", {"X-Error-Code": "GatedRepo"})
        else:
            self.reply(200, commit, {"X-Repo-Commit": commit, "ETag": f'"{digest(commit, file)}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())


def digest(commit, file):
    return hashlib.sha1(f"{commit}{file}".encode()).hexdigest()


@pytest.fixture
def fetch(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))
        }
        ours = {
            "HF_HOME": str(tmp_path),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "no_proxy": "*",
        }

        def fetch(revision="", **settings):
            return run(
                "-c", LOCATE, revision, command=[sys.executable], env=inherited | ours | settings
            ).stdout.strip()

        yield fetch
        hub.shutdown()


def test_a_gated_model_asks_for_a_token_and_takes_it_from_the_environment(fetch):
    assert "is gated" in (refusal := fetch()) and "HF_TOKEN" in refusal
    folder = Path(fetch(HF_TOKEN=TOKEN))
    assert {str(one.relative_to(folder)) for one in folder.rglob("*.*")} == NEEDED
    assert (folder / "config.json").read_text() == COMMITS["main"]


def test_a_pinned_revision_is_fetched_and_then_found_offline(fetch):
    folder = fetch("v1", HF_TOKEN=TOKEN)
    assert Path(folder, "model.safetensors").read_text() == COMMITS["v1"]
    assert fetch("v1", HF_HUB_OFFLINE="1") == folder
    assert "has no revision 'v2'" in fetch("v2", HF_TOKEN=TOKEN)


def test_a_mirror_that_names_a_commit_it_lacks_gives_the_one_it_holds(fetch):
    folder = fetch("mirrored", HF_TOKEN=TOKEN)
    assert Path(folder, "model.safetensors").read_text() == COMMITS["mirrored"]
    assert "is gated" in fetch("mirrored", HF_HOME=str(Path(folder, "empty")))


def test_a_folder_has_no_revisions(target):
    with pytest.raises(SetupError, match="is a folder"):
        locate(str(target), weights=True, revision="v1")
