"""Works out what a request's answers may look like, and the grammar that makes them so."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from foredraft.errors import InvalidRequestError
from foredraft.grammars import Grammars
from foredraft_proto.internal import member_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.conversation import offered_tools
from foredraft_router.prompts import PromptEncoder
from foredraft_router.replies.formats import PLAIN, Reasoning, ReplyStyle
from foredraft_router.replies.grammar import format_rule, write_grammar


def requires_calls(chat: generation_pb2.Chat) -> bool:
    return bool(chat.tool_name) or chat.tool_mode == generation_pb2.TOOL_MODE_REQUIRED


class ReplyPlanner:
    def __init__(self, encoder: PromptEncoder, folder: Path) -> None:
        self._encoder = encoder
        self._grammars = Grammars(folder)

    def style(self, request: generation_pb2.GenerateRequest, prompt: list[int]) -> ReplyStyle:
        if not request.HasField("chat"):
            return PLAIN
        chat, form = request.chat, self._encoder.tool_format
        style = ReplyStyle(Reasoning.NONE if chat.continue_last else self._encoder.reasoning_after(prompt))
        if not (tools := offered_tools(chat)):
            return style
        single = chat.tool_name or (chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls)
        return replace(
            style,
            tools=form,
            tool_names=frozenset(tool.name for tool in tools),
            max_calls=1 if single else form.max_calls,
            constrained_text=request.HasField("output_format"),
        )

    async def grammar(
        self,
        request: generation_pb2.GenerateRequest,
        style: ReplyStyle,
        model: member_pb2.DescribeResponse,
        tenant: str,
    ) -> str:
        return await self._grammars.run(tenant, partial(self._write, request, style, model, tenant.encode()))

    def _write(
        self,
        request: generation_pb2.GenerateRequest,
        style: ReplyStyle,
        model: member_pb2.DescribeResponse,
        scope: bytes,
    ) -> str:
        """Empty for none. It can take a while, so call it through `Grammars.run`."""
        chat, stopping = request.chat, request.stopping
        field, text_rule = format_rule(request.output_format) or ("tools", None)
        if requires_calls(chat):
            field, text_rule = "tools", None
        elif not text_rule:
            return ""
        for name in ("ignore_eos", "min_tokens", "stop_token_ids"):
            if getattr(stopping, name):
                raise InvalidRequestError(
                    f"{name} cannot be used where {field} constrains the answer", field=name
                )
        tokenizer = self._grammars.tokenizer(model.vocab_size, model.eos_token_ids)

        def control(spelling: str) -> int | None:
            token: int | None = self._encoder.tokenizer.token_to_id(spelling)
            return token if token is not None and tokenizer.is_special_token(token) else None

        tools = [tool for tool in offered_tools(chat) if chat.tool_name in ("", tool.name)]
        grammar = write_grammar(style, text_rule, tools, control)
        self._grammars.matcher(tokenizer, grammar, scope, field)
        return grammar
