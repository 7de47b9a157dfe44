"""The request bodies. Types are checked here, and ranges by SamplingParams."""

import secrets
from abc import abstractmethod
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError

from outrider.errors import RequestError
from outrider.params import MAX_TOP_LOGPROBS, SamplingParams
from outrider_services.openai_api.encoder import Chat, PromptSource
from outrider_services.strict_body import StrictObject

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1, fail_fast=True)]
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}


class StreamOptions(StrictObject):
    neutral_values: ClassVar = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class _TextPart(StrictObject):
    text: str

    @model_validator(mode="before")
    @classmethod
    def _require_text_type(cls, part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") != "text":
            raise PydanticCustomError("unsupported_value", 'is not supported: only parts of type "text" are')
        return {name: value for name, value in part.items() if name != "type"}


class _WithContent(StrictObject):
    content: Annotated[list[_TextPart], Field(fail_fast=True)]

    @field_validator("content", mode="before")
    @classmethod
    def _wrap_plain_text(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Prediction(_WithContent):
    type: Literal["content"]


class Body(StrictObject):
    """What chat and completions share."""

    neutral_values: ClassVar = {
        "n": [1],
        "best_of": [1],
        "echo": [False],
        "response_format": [{"type": "text"}],
        "service_tier": ["auto", "default"],
        "stop": [""],
        "stop_token_ids": [[]],
        "include_stop_str_in_output": [False],
        "skip_special_tokens": [True],
        "use_beam_search": [False],
        "length_penalty": [1],
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # None leaves the default to SamplingParams.
    max_tokens: _Int64 | None = None
    max_completion_tokens: Annotated[_Int64, Field(ge=1)] | None = None
    min_tokens: _Int64 | None = None
    temperature: float | None = None
    top_k: _Int64 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Annotated[int, Field(strict=False, lt=2**31)], float] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=64)] | None = None
    ignore_eos: bool | None = None
    speculation: Any = None
    prediction: _Prediction | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    store: bool | None = None

    # The caller's own labels. They have no bearing on the reply, at OpenAI either.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def sampling_params(self) -> SamplingParams:
        """Without a seed in the body, each call draws a new one: any replica can then reproduce the request."""
        options = self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        options["logprobs"] = self._num_top_logprobs()
        if self.prediction:
            options["prediction"] = "".join(part.text for part in self.prediction.content)
        options.setdefault("seed", secrets.randbits(63))
        if limit := self.max_completion_tokens:
            if self.max_tokens not in (None, limit):
                raise RequestError("max_tokens and max_completion_tokens differ; send one", "max_completion_tokens")
            options["max_tokens"] = limit
        return SamplingParams(**options)

    @abstractmethod
    def prompts(self) -> list[PromptSource]: ...

    @abstractmethod
    def _num_top_logprobs(self) -> int | None: ...


class _Message(_WithContent):
    neutral_values: ClassVar = {"tool_calls": [[]], "annotations": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
        }
        return message | {"name": self.name} if self.name else message


class ChatBody(Body):
    neutral_values: ClassVar = Body.neutral_values | {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [True, False],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "add_generation_prompt": [True],
        "chat_template_kwargs": [{}],
    }

    messages: Annotated[list[_Message], Field(min_length=1, max_length=4096, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    def prompts(self) -> list[PromptSource]:
        return [Chat([message.for_template() for message in self.messages])]

    def _num_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None


class CompletionBody(Body):
    neutral_values: ClassVar = Body.neutral_values | {"suffix": [""]}

    prompt: Annotated[list[str | _TokenIds], Field(min_length=1, fail_fast=True)]
    logprobs: int | None = None

    @classmethod
    def parse(cls, content: dict[str, Any]) -> Self:
        if not content.keys() & {"max_tokens", "max_completion_tokens"}:
            content = content | {"max_tokens": 16}  # OpenAI's default for this route; a null fills the context
        return super().parse(content)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _accept_four_shapes(cls, prompt: Any, validate: Any) -> Any:
        is_single = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
        try:
            return validate([prompt] if is_single else prompt)
        except ValidationError:
            message = "must be a string, a list of token ids, or a list of either, and no list may be empty"
            raise PydanticCustomError("invalid_value", message) from None

    def prompts(self) -> list[PromptSource]:
        if self.prediction and len(self.prompt) > 1:
            raise RequestError("prediction needs a single prompt", "prediction")
        return list(self.prompt)

    def _num_top_logprobs(self) -> int | None:
        return self.logprobs
