"""OpenAI's chat and completion bodies, with vLLM's and SGLang's additions. Other fields are refused."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, Literal, cast

from pydantic import ConfigDict, Field

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft.requests import Options, build_request
from foredraft_common.sampling_params import MAX_LOGPROBS
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.limits import MAX_BODY_BYTES, MAX_SEQUENCES, check_count
from foredraft_router.entrypoints.http import unserved
from foredraft_router.entrypoints.http.dialect import (
    Fields,
    Integer,
    Items,
    Json,
    Shape,
    checked_request,
    unsupported,
)
from foredraft_router.entrypoints.http.openai_answers import ChatShape, CompletionShape, Extras, error_body
from foredraft_router.entrypoints.http.openai_messages import Function, Message, Tool, ToolChoice
from foredraft_router.entrypoints.http.settings import SettingsBody
from foredraft_router.execution.generation import Generation
from foredraft_router.inputs.conversation import check_prompt_size

_COMPLETION_MAX_TOKENS = 16


class _StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Reasoning(Fields):
    effort: str | float | None = None
    enabled: bool | None = None


class _OpenAiBody(SettingsBody):
    model_config = ConfigDict(extra="forbid")
    IGNORED: ClassVar = unserved.IGNORED
    UNSERVED: ClassVar = unserved.UNSERVED

    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = Field(None, ge=1)
    n: Integer | None = None
    best_of: Integer = 1
    truncate_prompt_tokens: Integer | None = None
    echo: bool = False
    prompt_logprobs: Integer | None = Field(None, ge=0, le=MAX_LOGPROBS)
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @staticmethod
    def error_body(error: ForedraftError) -> Json:
        return error_body(error)

    def _options(self) -> Options:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", "a value other than n")
        return super()._options() | Options(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            n=self.n,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            prompt_logprobs=self.prompt_logprobs,
        )

    def _extras(self) -> Extras:
        return Extras(
            usage=self.stream_options.include_usage,
            continuous_usage=self.stream_options.include_usage and self.stream_options.continuous_usage_stats,
            prompt_logprobs=self.prompt_logprobs,
            token_ids=self.return_token_ids,
            prompt_token_ids=self.return_token_ids or self.return_prompt_token_ids,
            ids_as_labels=self.return_tokens_as_token_ids,
        )


class ChatBody(_OpenAiBody):
    # The chat template supplies the special tokens.
    UNSERVED: ClassVar = unserved.UNSERVED | {"add_special_tokens": (False,)}

    messages: Items[Message]
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    # OpenAI's older names for the tools and their choice.
    functions: Items[Function] = Field(default_factory=list)
    function_call: Literal["auto", "none"] | Function | None = None
    reasoning_effort: str | float | None = None
    reasoning: _Reasoning = _Reasoning()
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: Items[Json] = Field(default_factory=list)
    return_prompt_text: bool = False

    def to_request(self) -> generation_pb2.GenerateRequest:
        effort = self.reasoning.effort if self.reasoning_effort is None else self.reasoning_effort
        thinking = self.reasoning.enabled if effort is None else effort != "none"
        documents = {"documents": self.documents} if self.documents else {}
        options = (
            self._options() | self._tool_options() | self._template_options(thinking, effort, **documents)
        )
        if self.logprobs:
            options["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", field="top_logprobs")
        messages = self._messages
        if not self.continue_final_message:
            options["add_generation_prompt"] = self.add_generation_prompt
        elif self._last_answer is None and self.add_generation_prompt is not False:
            pass  # SGLang's clients set it on every turn, for those that end with an assistant's message.
        elif self._last_answer == "":
            messages = messages[:-1]
        else:
            options |= Options(continue_last=True, add_generation_prompt=self.add_generation_prompt)
        return checked_request(messages, options)

    def shape(self, run: Generation) -> Shape:
        return ChatShape(
            run,
            self._extras(),
            echoed=(self._last_answer or "") if self.echo else "",
            prompt_text=self.return_prompt_text,
            reasoning=self.include_reasoning,
            custom_tools={tool.details(place).name for place, tool in self._tools() if tool.type == "custom"},
            as_function_call=bool(self.functions and not self.tools),
        )

    @cached_property
    def _messages(self) -> list[Json]:
        return [one.to_message(f"messages.{at}") for at, one in enumerate(self.messages)]

    @property
    def _last_answer(self) -> str | None:
        """The text of the last message, if that is an assistant's without calls."""
        last = self._messages[-1] if self._messages else {}
        return last["content"] if last.get("role") == "assistant" and not last["tool_calls"] else None

    def _tools(self) -> Iterator[tuple[str, Tool]]:
        yield from ((f"tools.{at}", tool) for at, tool in enumerate(self.tools))
        if not self.tools:
            yield from ((f"functions.{at}", Tool(function=one)) for at, one in enumerate(self.functions))
        for index, message in enumerate(self.messages):
            yield from ((f"messages.{index}.tools.{at}", tool) for at, tool in enumerate(message.tools))

    def _tool_options(self) -> Options:
        tools, choice = [tool.to_tool(place) for place, tool in self._tools()], self.tool_choice
        options = Options(tools=tools, parallel_tool_calls=self.parallel_tool_calls)
        if self.functions and not self.tools:
            options["parallel_tool_calls"] = False
        if call := self.function_call:
            options["tool_choice"] = call if isinstance(call, str) else {"name": call.name}
        elif isinstance(choice, str):
            options["tool_choice"] = choice
        elif allowed := choice.allowed_tools:
            names = {tool.details("tool_choice.allowed_tools").name for tool in allowed.tools}
            options |= Options(
                tools=[tool for tool in tools if tool["name"] in names], tool_choice=allowed.mode
            )
        else:
            options["tool_choice"] = {"name": choice.details("tool_choice").name}
        return options


class CompletionBody(_OpenAiBody):
    # Some clients send a chat's fields to both routes.
    IGNORED: ClassVar = unserved.IGNORED | {
        "parallel_tool_calls",
        "reasoning_effort",
        "add_generation_prompt",
    }
    UNSERVED: ClassVar = unserved.UNSERVED | {"tools": unserved.OFF, "tool_choice": ("auto", "none")}

    prompt: str | Items[int] | Items[str] | Items[Items[int]] = Field(union_mode="left_to_right")
    logprobs: bool | Integer | None = None
    add_special_tokens: bool | None = None

    def to_request(self) -> generation_pb2.GenerateRequest:
        """The settings, with no prompt."""
        options = self._options() | Options(
            logprobs=self._alternatives, add_special_tokens=self.add_special_tokens
        )
        if options["max_tokens"] is None:
            options["max_tokens"] = _COMPLETION_MAX_TOKENS
        scored = [self.prompt_logprobs, self._alternatives if self.echo else None]
        # Only a request that scores its prompt may generate nothing.
        least = 0 if options["max_tokens"] == 0 else None
        options["prompt_logprobs"] = max((count for count in scored if count is not None), default=least)
        return build_request("", options)

    def to_requests(self) -> list[generation_pb2.GenerateRequest]:
        prompts, settings = self._prompts, self.to_request()
        check_count("prompt", len(prompts), MAX_SEQUENCES, "prompts")
        check_prompt_size(sum(len(prompt) for prompt in prompts if isinstance(prompt, str)))
        # Each prompt gets a copy of the settings, which may hold a large schema.
        check_count(
            "prompt",
            len(prompts),
            max(1, MAX_BODY_BYTES // settings.ByteSize()),
            "prompts with such settings",
        )
        settings.ClearField("prompt")
        requests = [build_request(prompt, {}) for prompt in prompts]
        for request in requests:
            request.MergeFrom(settings)
        return requests

    def shape(self, run: Generation) -> Shape:
        echoed = None
        if self.echo:
            whole = self.truncate_prompt_tokens is None
            echoed = [prompt if whole and isinstance(prompt, str) else None for prompt in self._prompts]
        return CompletionShape(
            run,
            self._extras(),
            echoed=echoed,
            alternatives=self._alternatives,
            spells_controls=self.skip_special_tokens is False,
        )

    @property
    def _prompts(self) -> list[str | list[int]]:
        is_list = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return cast(list[Any], self.prompt if is_list else [self.prompt])

    @property
    def _alternatives(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
