"""What the bodies of chat and completions share. SamplingParams checks again what the engine depends on."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, WithJsonSchema, field_validator
from pydantic_core import PydanticCustomError

from outrider.errors import RequestError
from outrider.params import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORD_CHARACTERS,
    MAX_BAD_WORDS,
    MAX_BIAS,
    MAX_BIASED_TOKENS,
    MAX_STOP_TOKENS,
    MAX_TOP_LOGPROBS,
)
from outrider_services.gateway.generation.field_tables import HINTS, NEUTRAL_VALUES, NO_LIMIT, PENALTY_WINDOWS, SYNONYMS
from outrider_services.gateway.generation.fields import Int64, SamplingBody, Stop
from outrider_services.gateway.generation.requests import GenerationRequest
from outrider_services.gateway.http.strict_body import StrictObject, documented
from outrider_services.gateway.http.unknown_fields import UnknownFields
from outrider_services.gateway.openai.formats import FormatFields
from outrider_services.gateway.openai.messages import Content
from outrider_services.gateway.openai.reply_options import ReplyOptions

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
NumTop = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Biases = Annotated[
    dict[Annotated[TokenId, Field(strict=False)], Annotated[float, documented(minimum=-MAX_BIAS, maximum=MAX_BIAS)]],
    Field(max_length=MAX_BIASED_TOKENS),
    documented(propertyNames={"pattern": "^[0-9]+$"}),
]
_BadWord = Annotated[str, documented(pattern=r"\S", maxLength=MAX_BAD_WORD_CHARACTERS)]
_AllowedIds = Annotated[list[TokenId], Field(max_length=MAX_ALLOWED_TOKENS, fail_fast=True), documented(minItems=1)]
_POSITIVE = {"type": "integer", "format": "int64", "minimum": 1}
_NO_REPLY = {"const": 0, "description": "Only with the prompt's logprobs"}
_TokenLimit = Annotated[Int64 | None, WithJsonSchema({"anyOf": [_POSITIVE, _NO_REPLY]})]
_KeptTokens = Annotated[Annotated[Int64, Field(ge=-1)] | None, WithJsonSchema({"anyOf": [_POSITIVE, {"const": -1}]})]
_DISCARD = AfterValidator(lambda _: None)


class StreamOptions(StrictObject):
    ignored_fields: ClassVar = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Prediction(StrictObject):
    type: Literal["content"]
    content: Content


class GenerationBody(SamplingBody, FormatFields):
    neutral_values: ClassVar = NEUTRAL_VALUES | FormatFields.neutral_values
    ignored_fields: ClassVar[tuple[str, ...]] = HINTS
    alias_schemas: ClassVar = {alias: {} for alias in SYNONYMS}

    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    truncate_prompt_tokens: _KeptTokens = None
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    # None leaves it to the model's default, or else to that of SamplingParams.
    max_tokens: _TokenLimit = None
    max_completion_tokens: Annotated[Int64, Field(ge=1)] | None = None
    logit_bias: _Biases | None = None
    stop: Stop | None = None
    stop_token_ids: Annotated[list[TokenId], Field(max_length=MAX_STOP_TOKENS, fail_fast=True)] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    bad_words: Annotated[list[_BadWord], Field(max_length=MAX_BAD_WORDS, fail_fast=True)] | None = None
    allowed_token_ids: _AllowedIds | None = None
    prompt_logprobs: NumTop | None = None
    prediction: Prediction | None = None

    # The caller's own labels. They have no bearing on the reply, at OpenAI either.
    user: Annotated[str | None, _DISCARD] = None
    safety_identifier: Annotated[str | None, _DISCARD] = None
    prompt_cache_key: Annotated[str | None, _DISCARD] = None
    metadata: Annotated[dict[str, Any] | None, _DISCARD] = None

    _mentions_limit: bool = PrivateAttr(False)  # even as a null
    _sent_names: dict[str, str] = PrivateAttr({})  # of the fields that were sent under a synonym

    @classmethod
    def parse(cls, content: dict[str, Any], unknown: UnknownFields | None = None) -> Self:
        content, sent_names = _replace_synonyms(content)
        if content.get("repetition_penalty") in (None, 1):
            content |= dict.fromkeys(PENALTY_WINDOWS)
        try:
            body = super().parse(content, unknown)
        except RequestError as error:
            if (name := (param := error.param or "").partition("[")[0]) not in sent_names:
                raise
            message, param = (text.replace(name, sent_names[name], 1) for text in (str(error), param))
            raise RequestError(message, param, error.code) from None
        body._mentions_limit = bool(content.keys() & {"max_tokens", "max_completion_tokens"})
        body._sent_names = sent_names
        return body

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases_first(cls, biases: Any) -> Any:
        """pydantic checks every entry of a map, and keeps every error, before it checks the length."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASED_TOKENS:
            raise PydanticCustomError("invalid_value", f"may hold at most {MAX_BIASED_TOKENS} tokens")
        return biases

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keep_some_tokens(cls, num_tokens: int) -> int:
        if not num_tokens:
            raise PydanticCustomError("invalid_value", "must be at least 1, or -1")
        return num_tokens

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...

    def to_reply_options(self) -> ReplyOptions:
        return ReplyOptions(
            stream=self.stream,
            include_usage=self.stream_options.include_usage,
            continuous_usage=self.stream_options.continuous_usage_stats,
            prompt_logprobs=self._prompt_logprobs,
            return_token_ids=self.return_token_ids,
            names_tokens_by_id=self.return_tokens_as_token_ids,
            param_names=self._sent_names,
        )

    @property
    def _prompt_logprobs(self) -> int | None:
        if self.stream and self.prompt_logprobs:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        return None if self.stream else self.prompt_logprobs

    def _common_fields(self) -> dict[str, Any]:
        names = ("n", "stream", "truncate_prompt_tokens", "truncation_side", "return_token_ids")
        given = {name: getattr(self, name) for name in names}
        return {"sampling_options": self._sampling_options, **given, **self.format_fields()}

    @abstractmethod
    def _sampling_options(self) -> dict[str, Any]: ...

    def _shared_sampling_options(self, num_prompts: int) -> dict[str, Any]:
        options = self.given_sampling_options() | {"prompt_logprobs": self._prompt_logprobs}
        options.pop("grammar", None)  # llama.cpp's field, which is only a part of the engine's
        if self.prediction:
            if num_prompts * self.n > 1:
                raise RequestError("prediction needs a single prompt, and n of 1", "prediction")
            options["prediction"] = "".join(part.text for part in self.prediction.content)
        if limit := self.max_completion_tokens:
            if self.max_tokens not in (None, limit):
                raise RequestError("max_tokens and max_completion_tokens differ; send one", "max_completion_tokens")
            options["max_tokens"] = limit
        return options


def _replace_synonyms(content: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Also returns the name under which each replaced field was sent. Some clients send a value under all its names."""
    content, sent_names = dict(content), {}
    for alias, name in SYNONYMS.items():
        if (value := content.pop(alias, None)) is None:
            continue
        if alias in NO_LIMIT and value == -1:
            content.setdefault(name, None)
        elif content.get(name) is None:
            content[name], sent_names[name] = value, alias
        elif content[name] != value:
            raise RequestError(f"{sent_names.get(name, name)} and {alias} differ; send one", alias, "invalid_value")
    return content, sent_names
