"""The shapes of replies. The routes build plain dictionaries, which is faster; tests hold those to these."""

from typing import Literal

from pydantic import Field

from outrider.outputs import SpeculationReport
from outrider_services.gateway.http.reply_shape import ReplyShape


class ErrorDetail(ReplyShape):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(ReplyShape):
    error: ErrorDetail


class PromptDetails(ReplyShape):
    cached_tokens: int


class CompletionDetails(ReplyShape):
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(ReplyShape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class _Generation(ReplyShape):
    id: str
    created: int
    model: str
    usage: Usage | None = None
    speculation: SpeculationReport | None = None


class FunctionPiece(ReplyShape):
    name: str = ""
    arguments: str


class ToolCallPiece(ReplyShape):
    index: int = 0
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionPiece


class AssistantMessage(ReplyShape):
    role: Literal["assistant"] = "assistant"
    content: str | None = None
    reasoning_content: str = ""
    tool_calls: list[ToolCallPiece] = Field([])
    function_call: FunctionPiece | None = None
    refusal: None = None


class Alternative(ReplyShape):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(ReplyShape):
    content: list[ChosenToken]
    refusal: None


class PromptLogprob(ReplyShape):
    logprob: float
    rank: int | None
    decoded_token: str


_PromptLogprobs = list[dict[str, PromptLogprob] | None]  # by token id


class _Choice(ReplyShape):
    index: int
    stop_reason: str | int | None = None
    token_ids: list[int] = Field([])


class _ChatChoice(_Choice):
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"] | None


class ChatChoice(_ChatChoice):
    message: AssistantMessage


class ChunkChoice(_ChatChoice):
    delta: AssistantMessage


class ChatCompletion(_Generation):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] = Field([])
    prompt_logprobs: _PromptLogprobs = Field([])


class ChatChunk(_Generation):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    prompt_token_ids: list[int] = Field([])


class TextLogprobs(ReplyShape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(_Choice):
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"] | None
    prompt_token_ids: list[int] = Field([])
    prompt_logprobs: _PromptLogprobs = Field([])


class Completion(_Generation):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class Model(ReplyShape):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None  # of a LoRA adapter
    max_model_len: int
    learns_from_requests: bool
    # Only Anthropic's clients get these.
    type: Literal["model"] = "model"
    display_name: str = ""
    created_at: str = ""
    max_input_tokens: int = 0
    max_tokens: int = 0


class ModelList(ReplyShape):
    object: Literal["list"]
    data: list[Model]
    # Only Anthropic's clients get these.
    has_more: Literal[False] = False
    first_id: str = ""
    last_id: str = ""


class Tokens(ReplyShape):
    count: int
    max_model_len: int
    tokens: list[int]


class Text(ReplyShape):
    prompt: str


class Health(ReplyShape):
    status: Literal["ok"]
