"""Works out what a request's answers may look like, and the grammar that makes them so."""

from dataclasses import replace
from pathlib import Path

from foredraft.errors import InvalidRequestError
from foredraft_proto.internal import member_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.inputs.conversation import offered_tools
from foredraft_router.inputs.prompts import PromptEncoder
from foredraft_router.outputs.formats import PLAIN, Reasoning, ReplyStyle
from foredraft_router.structured_output.grammar import format_field, marker_spellings
from foredraft_router.structured_output.grammar_compiler import GrammarCompiler
from foredraft_router.structured_output.grammar_task import GrammarTask


def requires_calls(chat: generation_pb2.Chat) -> bool:
    return bool(chat.tool_name) or chat.tool_mode == generation_pb2.TOOL_MODE_REQUIRED


class ReplyPlanner:
    def __init__(self, encoder: PromptEncoder, folder: Path) -> None:
        self._encoder = encoder
        self._compiler = GrammarCompiler(folder)

    def style(self, request: generation_pb2.GenerateRequest, prompt: list[int]) -> ReplyStyle:
        if not request.HasField("chat"):
            return PLAIN
        chat, form = request.chat, self._encoder.tool_format
        reasoning = Reasoning.NONE if chat.continue_last else self._encoder.reasoning_after(prompt)
        style = ReplyStyle(reasoning, thinking=form.thinking)
        if not (tools := offered_tools(chat)):
            return style
        single = chat.tool_name or (chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls)
        return replace(
            style,
            tools=form,
            tool_names=frozenset(tool.name for tool in tools),
            max_calls=1 if single else form.max_calls,
            constrained_text=request.HasField("output_format"),
            schemas=tuple((tool.name, tool.parameters) for tool in tools),
            constrained_calls=requires_calls(chat) or format_field(request.output_format) is not None,
        )

    async def grammar(
        self,
        request: generation_pb2.GenerateRequest,
        style: ReplyStyle,
        model: member_pb2.DescribeResponse,
        tenant: str,
    ) -> str:
        """Empty for none. Raises if the grammar cannot be enforced, or is too costly."""
        chat = request.chat
        field = "tools" if requires_calls(chat) else format_field(request.output_format)
        if field is None:
            return ""
        for name in ("ignore_eos", "min_tokens", "stop_token_ids"):
            if getattr(request.stopping, name):
                raise InvalidRequestError(
                    f"{name} cannot be used where {field} constrains the answer", field=name
                )
        # The format also says how reasoning is written, so a chat's grammar needs it even without tools.
        form = self._encoder.tool_format if request.HasField("chat") else None
        task = GrammarTask(
            field,
            replace(style, tools=form),
            {spelling: self._encoder.tokenizer.token_to_id(spelling) for spelling in marker_spellings(form)},
            request.output_format,
            [tool for tool in offered_tools(chat) if chat.tool_name in ("", tool.name)],
        )
        return await self._compiler.compile(task, model.vocab_size, model.eos_token_ids, tenant)
