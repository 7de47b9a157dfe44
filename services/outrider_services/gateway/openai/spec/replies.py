"""The shapes of replies. The routes build plain dictionaries, which is faster; tests hold those to these."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from outrider.outputs import SpeculationReport


class _Reply(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ErrorDetail(_Reply):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(_Reply):
    error: ErrorDetail


class PromptDetails(_Reply):
    cached_tokens: int


class CompletionDetails(_Reply):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(_Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class _Generation(_Reply):
    id: str
    created: int
    model: str
    usage: Usage | None = None
    speculation: SpeculationReport | None = None


class FunctionPiece(_Reply):
    name: str = ""
    arguments: str


class ToolCallPiece(_Reply):
    index: int = 0
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionPiece


class AssistantMessage(_Reply):
    role: Literal["assistant"] = "assistant"
    content: str | None = None
    reasoning_content: str = ""
    tool_calls: list[ToolCallPiece] = []
    refusal: None = None


class Alternative(_Reply):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(_Reply):
    content: list[ChosenToken]
    refusal: None


class _ChatChoice(_Reply):
    index: int
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None


class ChatChoice(_ChatChoice):
    message: AssistantMessage


class ChunkChoice(_ChatChoice):
    delta: AssistantMessage


class ChatCompletion(_Generation):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunk(_Generation):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]


class TextLogprobs(_Reply):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(_Reply):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"] | None


class Completion(_Generation):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class Model(_Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    learns_from_requests: bool


class ModelList(_Reply):
    object: Literal["list"]
    data: list[Model]


class Tokens(_Reply):
    count: int
    max_model_len: int
    tokens: list[int]


class Text(_Reply):
    prompt: str


class Health(_Reply):
    status: Literal["ok"]
