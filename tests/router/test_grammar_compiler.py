"""The router's worker processes for grammars: their limits, their turns and their end."""

import asyncio
import json
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from foredraft import InvalidRequestError, OverloadedError
from foredraft_common.grammars import SLOW_MARK, Grammars
from foredraft_common.model_files import read_eos_token_ids, read_tokenizer
from foredraft_proto.v1 import generation_pb2
from foredraft_router.outputs.formats import HERMES, PLAIN, ReplyStyle
from foredraft_router.structured_output import grammar_compiler
from foredraft_router.structured_output.grammar_task import GrammarTask


class Compiling:
    def __init__(self, folder):
        self.compiler = grammar_compiler.GrammarCompiler(folder)
        self._model = read_tokenizer(folder).get_vocab_size(), read_eos_token_ids(folder)

    async def task(self, task, tenant="a"):
        return await self.compiler.compile(task, *self._model, tenant)

    async def schema(self, schema, tenant="a"):
        output = generation_pb2.OutputFormat(json_schema=json.dumps(schema))
        return await self.task(GrammarTask("json_schema", PLAIN, {}, output, []), tenant)

    def costly(self, count):
        schemas = [{"type": "integer", "multipleOf": 9_999_991 - 10 * at} for at in range(count)]
        return [asyncio.create_task(self.schema(schema)) for schema in schemas]

    @property
    def server(self):
        (server,) = self.compiler._servers.values()
        return server

    def workers(self):
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
                if int(group) == self.server.process.pid != int(stat.parent.name) and state != "Z":
                    found.append(stat.parent.name)
        return found


@pytest.fixture(scope="module")
def shared(target):
    """Its semaphores belong to one event loop."""
    with asyncio.Runner() as runner:
        compiling = Compiling(target)
        assert not compiling.compiler._servers
        runner.run(compiling.schema({}))
        yield runner.run, compiling


async def until(condition):
    async with asyncio.timeout(2):
        while not condition():
            await asyncio.sleep(0.01)


def test_small_schemas_pass_costly_ones_and_cancelling_ends_the_workers(shared):
    run, compiling = shared

    async def check():
        costly = compiling.costly(8)
        await until(compiling.workers)
        for tenant in "ba":
            assert "small" in await compiling.schema({"const": "small"}, tenant)
        assert not any(task.done() for task in costly)
        for task in costly:
            task.cancel()
        await until(lambda: not compiling.workers())

    run(check())
    assert len(list(Path(f"/proc/{compiling.server.process.pid}/task").iterdir())) == 1
    assert "torch" not in Path(f"/proc/{compiling.server.process.pid}/maps").read_text()


def test_a_costly_schema_is_refused_and_the_verdict_is_kept_for_its_tenant(shared, monkeypatch):
    run, compiling = shared
    schema = {"type": "integer", "multipleOf": 999983}
    monkeypatch.setattr(compiling.compiler, "_levels", compiling.compiler._levels[:1])
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match=r"json_schema .* too costly") as refusal:
            run(compiling.schema(schema))
        assert refusal.value.field == "json_schema"
        # From here on, no worker has the time to answer.
        monkeypatch.setattr(grammar_compiler, "_DEADLINE_SECONDS", 0)
    with pytest.raises(OverloadedError, match="too busy"):
        run(compiling.schema(schema, "b"))


def test_on_a_verifier_a_slow_grammar_holds_up_no_quick_one_and_no_other_tenant(target):
    grammars, release = Grammars(target), threading.Event()

    async def check():
        slow = [asyncio.create_task(grammars.run("a", lambda: release.wait(10), SLOW_MARK)) for _ in range(8)]
        await asyncio.sleep(0)
        await grammars.run("a", int, "start: /a/")
        await grammars.run("b", release.set, SLOW_MARK)
        assert all(await asyncio.gather(*slow))

    asyncio.run(check())


@pytest.mark.full
def test_memory_is_limited_too(shared, monkeypatch):
    run, compiling = shared
    monkeypatch.setattr(compiling.compiler, "_levels", [grammar_compiler._Level(1000, 0, 1)])
    with pytest.raises(InvalidRequestError, match="too costly"):
        run(compiling.schema({"type": "integer", "multipleOf": 9_999_973}))


@pytest.mark.full
def test_the_most_tools_and_a_long_constant_pass(shared):
    run, compiling = shared

    def parameters(at):
        fields = [
            {"type": "string", "format": "date-time"},
            {"type": "integer", "maximum": at},
            {"enum": [at]},
        ]
        fields += [{"type": "array", "items": {"type": "string", "maxLength": 100}}, {"type": "number"}]
        return json.dumps({"properties": {f"p{at}_{index}": one for index, one in enumerate(fields * 2)}})

    tools = [generation_pb2.Tool(name=f"tool_{at}", parameters=parameters(at)) for at in range(512)]
    task = GrammarTask("tools", ReplyStyle(tools=HERMES), {}, generation_pb2.OutputFormat(), tools)
    grammar = run(compiling.task(task))
    assert grammar.startswith(SLOW_MARK) and "tool_511" in grammar
    assert "ab ab" in run(compiling.schema({"const": "ab " * 60000}))


@pytest.mark.full
def test_the_server_ends_with_its_socket_and_is_replaced(shared):
    run, compiling = shared
    ended = compiling.server
    ended._control.close()
    assert ended.process.wait(10) == 0
    assert "again" in run(compiling.schema({"const": "again"}))
