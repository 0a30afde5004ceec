"""Every example of the README and docs/ is run against tiny servers, or checked as far as it can be here."""

import io
import json
import re
import shutil
import subprocess
import time
import tomllib
from pathlib import Path
from unittest.mock import Mock

import httpx
import pytest
import typer.main
from tokenizers import Tokenizer

from foredraft_cli import flags, status
from foredraft_cli.main import app
from foredraft_router.admission.tenants import Tenants
from support.local_cluster import Servers
from support.pages import ROOT, examples
from support.processes import LARGE
from support.rig import Rig
from support.tiny_models import EOS, save_model, save_tokenizer

CLI = typer.main.get_command(app)
ANSWER = "Ok"
# These start servers, or need real models, traces or GPUs.
PARSED_ONLY = {"serve", "router", "verifier", "drafter", "doctor", "calibrate", "train-drafter", "simulate"}
CLIENTS = {"generate", "chat", "status", "cancel", "switch", "bench"}
# Their arguments name nothing of ours that could be checked.
OTHER_PROGRAMS = {"kubectl", "vllm", "pip", "apt-get", "dpkg", "tar", "grep", "tr", "cat", "base64", "mktemp"}
WRAPPERS = {"taskset", "torchrun"}
NUMBER_PLACEHOLDERS = {"L": "1", "N": "1"}
# With an empty PATH, bash expands variables and loops, and reports each command instead of running it.
RECORDER = r"""
enable -n kill exec
record() { printf '%s\0' "$@" $'\1' >> "$LOG"; }
command_not_found_handle() { record "$@"; }
"""


def save_brief_model(folder):
    """Answers every chat with ANSWER, and closes any JSON at once, so that no example runs for long."""
    save_tokenizer(folder)
    encode = Tokenizer.from_file(str(folder / "tokenizer.json")).encode

    def edit(model):
        for weight in model.parameters():
            weight.fill_(weight.ndim == 1)
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:, 0] = 1
        for token, preference in zip([EOS, *encode('"}').ids], (9, 6, 3), strict=True):
            head[token, 0] = preference
        chain = encode(f"\n{ANSWER}").ids
        for column in range(1, len(chain)):
            embedding[chain[column - 1], column], head[chain[column], column] = 1, 20

    return save_model(folder, edit=edit, num_hidden_layers=1, max_position_embeddings=32_768)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Not the session's cluster, since examples flip its switches and ask for answers of any length."""
    model = save_brief_model(tmp_path_factory.mktemp("brief"))
    with Servers() as running:
        running.router(model, [running.verifier(Rig(model, blocks=2048))], names=(LARGE,))
        yield running


def readdress(text, servers):
    text = text.replace(flags.ADDRESS, servers.address)
    return text.replace(f"{flags.HOST}:{flags.HTTP_PORT}", servers.url.removeprefix("http://"))


def assert_calls_only(servers, text):
    ours = {servers.address, servers.url.removeprefix("http://")}
    named = set(re.findall(r"(?<=://)[\w.:-]+|[\w.-]+:\d{2,5}\b", text))
    assert named and named <= ours, "an example must name the default address, and no other"


def expand(script, folder, earlier=""):
    """The commands that `script` would run, with the variables that `earlier` sets."""
    whole = f"{earlier}\n{script}"
    assert not any(map(shutil.which, re.findall(r"(?<![\w.:/-])/[\w./-]+", whole))), (
        "it names a program's path"
    )
    # Bash does not ask the handler about a name with a slash.
    paths = set(re.findall(r"(?:\.venv/bin|scripts)/[\w.-]+", whole))
    functions = "".join(f'{path}() {{ record {path} "$@"; }}\n' for path in paths)
    log = folder / "commands"
    done = subprocess.run(
        [shutil.which("bash"), "-ec", f'{RECORDER}{functions}{earlier}\nwait\n: > "$LOG"\n{script}\nwait'],
        env={"PATH": str(folder / "nothing"), "HOME": str(folder), "LOG": str(log)},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return [command.split("\0")[:-1] for command in log.read_text().split("\1\0")[:-1]]


class Shell:
    """Runs or checks one command at a time, and fails on any that it does not know."""

    def __init__(self, request):
        self._fixture = request.getfixturevalue
        self._patch, self._output = self._fixture("monkeypatch"), self._fixture("capsys")
        self.folder = self._fixture("tmp_path")
        self._patch.chdir(self.folder)

    def check(self, script, earlier=""):
        commands = expand(script, self.folder, earlier)
        assert commands
        for command in commands:
            self._check(*command)

    def _check(self, path, *arguments):
        name = path.removeprefix(".venv/bin/")
        if name in WRAPPERS:
            self._check(*arguments[arguments.index("foredraft") :])
        elif name.startswith("scripts/"):
            assert shutil.which(ROOT / name), name
        elif name in ("curl", "grpcurl"):
            self._call(name, arguments)
        elif name not in OTHER_PROGRAMS:
            assert hasattr(self, f"check_{name}"), f"this test does not know how to check `{name}`"
            getattr(self, f"check_{name}")(*arguments)

    def _run(self, name, *arguments):
        command = [self._fixture("program")(name), *arguments]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0 and done.stdout, done.stdout + done.stderr

    def _call(self, name, arguments):
        servers = self._fixture("servers")
        arguments = [readdress(argument, servers) for argument in arguments]
        assert_calls_only(servers, " ".join(arguments))
        self._run(name, *(["--fail-with-body", "--noproxy", "*"] if name == "curl" else []), *arguments)

    def check_make(self, target):
        assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE), target

    def check_pytest(self, *arguments):
        assert all(list(ROOT.glob(path)) for path in arguments if path.startswith("tests")), arguments

    def check_python(self, script, *arguments):
        if script == "-m":
            module = arguments[0].replace(".", "/")
            assert [*ROOT.glob(f"*/{module}.py"), *ROOT.glob(f"*/{module}/__main__.py")], module
            return
        source = (ROOT / script).read_text()
        for flag in re.findall(r"(?<!\S)--([\w-]+)", " ".join(arguments)):
            assert f"--{flag}" in source or f"{flag.replace('-', '_')}:" in source, (script, flag)

    def check_docker(self, command, *arguments):
        declared = re.findall(r"^ARG (\w+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
        assert set(re.findall(r"--build-arg[ =](\w+)", " ".join(arguments))) <= set(declared)

    def check_helm(self, command, *arguments):
        assert command in ("install", "upgrade", "test", "rollback"), command
        if command in ("install", "upgrade"):
            self._run("helm", "template", *arguments)

    def check_foredraft(self, name, *arguments):
        if name == "lora":
            # The reader's own adapters, so these are only parsed.
            CLI.commands[name].commands[arguments[0]].make_context(name, list(arguments[1:]))
            return
        assert name in PARSED_ONLY | CLIENTS, f"this test does not know how to check `foredraft {name}`"
        # The reader's own files.
        for file in re.findall(r"(?<!\S)[\w-]+\.(?:jsonl?|csv|txt|safetensors)(?!\S)", " ".join(arguments)):
            Path(file).write_text('{"messages": [{"role": "user", "content": "Hello"}]}\n')
        command = CLI.get_command(typer.Context(CLI), name)
        context = command.make_context(name, [NUMBER_PLACEHOLDERS.get(one, one) for one in arguments])
        # --compare reads what a long benchmark wrote.
        if name in CLIENTS and not context.params.get("compare"):
            self._run_client(name, context)

    def _run_client(self, name, context):
        servers, given = self._fixture("servers"), context.params
        if name == "bench":
            given["targets"] = [
                "".join(target.rpartition("=")[:2]) + (servers.url if "://" in target else servers.address)
                for target in given["targets"] or [flags.ADDRESS]
            ]
        else:
            given["address"] = servers.address
        # The reader types one line, and ends a --watch with Ctrl-C.
        self._patch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
        self._patch.setattr(status, "time", Mock(wraps=time, sleep=Mock(side_effect=KeyboardInterrupt)))
        if name == "cancel":
            body = {"prompt": "abc", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
            with httpx.stream("POST", f"{servers.url}/v1/completions", json=body, timeout=60) as answer:
                given["request_id"] = answer.headers["x-request-id"]
                invoke(context)
                assert b'"error"' in answer.read()
        else:
            invoke(context)
        printed = self._output.readouterr().out
        assert ANSWER in printed if name in ("generate", "chat") else printed


def invoke(context):
    try:
        with context:
            context.command.invoke(context)
    except typer.Exit as ended:
        assert ended.exit_code == 0


@pytest.fixture
def shell(request):
    return Shell(request)


@pytest.mark.parametrize("example", examples("sh"), ids=str)
def test_shell_example(example, shell):
    earlier = [one.text for one in examples("sh") if one.page == example.page and one.line < example.line]
    shell.check(example.text, "".join(earlier))


@pytest.mark.parametrize("example", examples("python"), ids=str)
def test_python_example(example, servers, capsys):
    source = readdress(example.text, servers)
    assert_calls_only(servers, source)
    exec(compile(source, str(example), "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize(
    "example", [one for one in examples() if one.language not in ("sh", "python")], ids=str
)
def test_other_block(example, tmp_path):
    if example.language == "json":
        assert json.loads(example.text if example.text.startswith(("{", "[")) else f"{{{example.text}}}")
    elif example.language == "toml":
        if "tenants" in tomllib.loads(example.text):
            (keys := tmp_path / "keys.toml").write_text(example.text)
            Tenants(keys)
    elif example.language == "js":
        # Running it needs npm packages.
        assert all((ROOT / path).exists() for path in re.findall(r'"(proto/[^"]+)"', example.text))
    else:
        assert example.language == "text", "label it sh or python, or teach this test its language"
        assert not re.search(r"^(\$ |\S*foredraft |python |import )", example.text, re.MULTILINE)


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("foredraft serve MODEL --no-such-flag", "No such option"),
        ("for d in cpu gpu; do taskset -c 0 foredraft verifier MODEL --device $d; done", "'gpu' is not"),
        (".venv/bin/foredraft generate Hello --temperature -1", "temperature"),
        ("foredraft launch", "does not know"),
        ("cat text | wc", "does not know"),
        ("python benchmarks/gone.py", "gone.py"),
        ("curl 127.0.0.1:8000/v1/gone", "404"),
    ],
)
def test_a_wrong_example_fails(shell, script, complaint):
    with pytest.raises(Exception, match=complaint):
        shell.check(script)


def test_the_page_of_commands_names_only_flags_that_exist():
    context = typer.Context(CLI)
    options = [one for name in CLI.list_commands(context) for one in CLI.get_command(context, name).params]
    existing = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", (ROOT / "docs" / "commands.md").read_text()))
    assert named - existing == {"--help"}
