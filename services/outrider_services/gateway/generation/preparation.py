"""Turns a request into the engine's prompts: template, tokens, grammar, sampling parameters and seeds."""

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from outrider.errors import RequestError
from outrider.params import SamplingParams
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.chat.conversation import Conversation, TemplateInput
from outrider_services.gateway.chat.grammars import OutputConstraints, build_grammar
from outrider_services.gateway.chat.output_format import OutputFormat
from outrider_services.gateway.chat.parser import ChatReplyFormat
from outrider_services.gateway.chat.template import TemplateAdapter
from outrider_services.gateway.events import PromptEcho
from outrider_services.gateway.generation.choices import ChatChoiceReader, ChoiceReader, CompletionChoiceReader
from outrider_services.gateway.generation.encoder import PromptEncoder
from outrider_services.gateway.generation.requests import ChatRequest, CompletionRequest, GenerationRequest
from outrider_services.rpc.messages import Prompt

MAX_HELD_LOGPROBS = 1 << 20  # for one request; each takes about 200 bytes until it is sent
_MAX_GRAMMAR_BYTES = 512 << 10
_PROMPT_END_TOKENS = 16


@dataclass(frozen=True)
class PreparedRequest:
    """Both lists have one entry for each choice, and the choices of a prompt are next to each other."""

    prompts: list[Prompt]
    readers: list[ChoiceReader]
    grammar_source: str  # the request's fields to name if the target rejects the grammar


@dataclass(frozen=True)
class _Sampling:
    params: SamplingParams
    default_max_tokens: int | None  # None if `params` already holds the final limit

    def fit(self, room: int) -> SamplingParams:
        """Applies the default token limit, which gives way to `min_tokens` and to the room that the prompt leaves."""
        if self.default_max_tokens is None:
            return self.params
        limit = max(self.default_max_tokens, self.params.min_tokens)
        return replace(self.params, max_tokens=limit) if limit < room else self.params


class RequestPreparer:
    """Work that grows with the request runs in a thread, so that the event loop goes on serving the streams."""

    def __init__(self, tokenizer: Tokenizer, sampling_defaults: Mapping[str, Any] = MappingProxyType({})) -> None:
        """`sampling_defaults` are the model's own values for the sampling options that a request leaves out."""
        self.encoder = PromptEncoder(tokenizer)
        self._tokenizer = tokenizer
        self._templates = {
            with_tools: TemplateAdapter(tokenizer, with_tools=with_tools) for with_tools in (False, True)
        }
        self._defaults = dict(sampling_defaults)
        self._model_max_tokens: int | None = self._defaults.pop("max_tokens", None)

    async def prepare(
        self, request: GenerationRequest, reply_id: str, max_model_len: int, *, may_store: bool = True
    ) -> PreparedRequest:
        """Without `may_store`, the engine keeps nothing of the request, whatever the request itself says."""
        readers: list[ChoiceReader]
        output_format = None
        if isinstance(request, ChatRequest):
            constraints = _chat_constraints(request)
            tokens, output_format = await self._encode_chat(request.conversation, constraints, max_model_len)
            encoded, readers = [tokens], [ChatChoiceReader(output_format) for _ in range(request.n)]
        else:
            constraints = OutputConstraints(request.response_format)
            encoded = await self._encode_completion(request, max_model_len)
            echoes = await self._list_echoes(request, encoded)
            readers = [CompletionChoiceReader(echo) for echo in echoes for _ in range(request.n)]
        sampling = await asyncio.to_thread(self._build_sampling, request, constraints, output_format, may_store)
        sampling = replace(sampling, params=await self._encode_prediction(sampling.params, max_model_len))
        prompts = await asyncio.to_thread(_list_prompts, request, reply_id, encoded, sampling, max_model_len)
        return PreparedRequest(prompts, readers, _grammar_source(constraints))

    def adapt_conversation(self, conversation: Conversation) -> TemplateInput:
        return self._templates[bool(conversation.tools)].adapt(conversation)

    async def _encode_chat(
        self, conversation: Conversation, constraints: OutputConstraints, max_model_len: int
    ) -> tuple[list[int], OutputFormat]:
        tokens = await self.encoder.encode(
            await asyncio.to_thread(self.adapt_conversation, conversation), max_model_len
        )
        prompt_end = self._tokenizer.decode(tokens[-_PROMPT_END_TOKENS:], keep_control_tokens=True)
        tool_names = frozenset(tool.name for tool in constraints.tools)
        return tokens, self._templates[bool(tool_names)].output_format(prompt_end, tool_names)

    async def _encode_completion(self, request: CompletionRequest, max_model_len: int) -> list[list[int]]:
        encoded = []
        for source in request.prompts:
            # The engine would reject it too, but only after every prompt had been encoded, echoed and sent.
            if len(tokens := await self.encoder.encode(source, max_model_len)) > max_model_len:
                message = f"the context holds {max_model_len} tokens, too few for a prompt of {len(tokens)}"
                raise RequestError(message, None, "context_length_exceeded")
            encoded.append(tokens)
        if request.echo_logprobs is not None:
            count = sum(map(len, encoded)) * request.n * (request.echo_logprobs + 1)
            if count > MAX_HELD_LOGPROBS:
                raise RequestError(f"echo would return {count} logprobs; the limit is {MAX_HELD_LOGPROBS}", "echo")
        return encoded

    async def _list_echoes(self, request: CompletionRequest, encoded: list[list[int]]) -> list[PromptEcho | None]:
        echoes: list[PromptEcho | None] = []
        for source, tokens in zip(request.prompts, encoded, strict=True):
            if request.echo and tokens:
                text = source if isinstance(source, str) else await self.encoder.decode(tokens)
                echoes.append(PromptEcho(text, tokens[0]))
            else:
                echoes.append(None)
        return echoes

    def _build_sampling(
        self,
        request: GenerationRequest,
        constraints: OutputConstraints,
        output_format: OutputFormat | None,
        may_store: bool,
    ) -> _Sampling:
        """`output_format` is None for a completion."""
        grammar = build_grammar(constraints, output_format or OutputFormat())
        if grammar and len(grammar) > _MAX_GRAMMAR_BYTES:
            source = _grammar_source(constraints)
            raise RequestError(f"{source} holds more than {_MAX_GRAMMAR_BYTES >> 10} KiB of schemas", source.split()[0])
        options = self._defaults | request.sampling_options()
        if not may_store:
            options["store"] = False
        if isinstance(request, CompletionRequest):
            options["prompt_logprobs"] = request.echo_logprobs
        default_max_tokens = None
        if "max_tokens" not in options and self._model_max_tokens:
            default_max_tokens = min(self._model_max_tokens, request.default_max_tokens or self._model_max_tokens)
        else:
            options.setdefault("max_tokens", request.default_max_tokens)
        reply_format = ChatReplyFormat(output_format) if output_format else None
        return _Sampling(SamplingParams(**options, grammar=grammar, reply_format=reply_format), default_max_tokens)

    async def _encode_prediction(self, params: SamplingParams, max_model_len: int) -> SamplingParams:
        """Returns the parameters with their predicted output as token ids."""
        if not isinstance(params.prediction, str):
            return params
        too_long = RequestError(f"prediction is longer than the context of {max_model_len} tokens", "prediction")
        try:
            tokens = await self.encoder.encode(params.prediction, max_model_len, add_special_tokens=False)
        except RequestError as error:
            raise too_long if error.code == "context_length_exceeded" else error from None
        if len(tokens) > max_model_len:
            raise too_long
        return replace(params, prediction=tokens)


def _chat_constraints(request: ChatRequest) -> OutputConstraints:
    tools, choice = request.conversation.tools, request.tool_choice
    if len({tool.name for tool in tools}) < len(tools):
        raise RequestError("tools holds two functions of one name", "tools")
    tools = [tool for tool in tools if choice.name in (None, tool.name)]
    if choice.must_call and not tools:
        raise RequestError("tool_choice asks for a function that is not in tools", "tool_choice")
    return OutputConstraints(request.response_format, tools, choice.must_call, choice.may_call_several)


def _grammar_source(constraints: OutputConstraints) -> str:
    return " or ".join(["tools"] * bool(constraints.tools) + ["response_format"] * (constraints.schema is not None))


def _list_prompts(
    request: GenerationRequest, reply_id: str, encoded: list[list[int]], sampling: _Sampling, max_model_len: int
) -> list[Prompt]:
    """Returns one prompt for each choice."""
    fitted = [(tokens, sampling.fit(max_model_len - len(tokens))) for tokens in encoded]
    if (num_top := sampling.params.logprobs) is not None and not request.stream:
        num_tokens = request.n * sum(_fewest_tokens(params, max_model_len - len(tokens)) for tokens, params in fitted)
        if (count := num_tokens * (num_top + 1)) > MAX_HELD_LOGPROBS:
            message = f"the reply would hold {count} logprobs, more than {MAX_HELD_LOGPROBS}; stream it"
            raise RequestError(message, "logprobs")
    prompts: list[Prompt] = []
    for tokens, params in fitted:
        for choice in range(request.n):
            # The gateway draws the seed, so that any replica can resume the reply.
            seed = secrets.randbits(63) if params.seed is None else params.seed + choice
            prompts.append(Prompt(f"{reply_id}-{len(prompts)}", tokens, replace(params, seed=seed)))
    return prompts


def _fewest_tokens(params: SamplingParams, room: int) -> int:
    """Returns how many tokens the reply is certain to have: 0 if the engine will reject the request as too long."""
    most = room if params.max_tokens is None else params.max_tokens
    if not params.min_tokens <= most <= room:
        return 0
    can_stop = params.stop_strings or params.stop_token_ids or not params.ignore_eos
    return min(most, params.min_tokens + 1) if can_stop else most
