"""From a request's body to the engine's prompts, and a writer for each one's choice."""

import asyncio
import secrets
from dataclasses import dataclass, replace

from outrider.errors import RequestError
from outrider.params import SamplingParams
from outrider.reply_format import THINK
from outrider.text.detokenizer import Detokenizer
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.chat.dialect import find_dialect
from outrider_services.gateway.chat.grammars import OutputConstraints, build_grammar
from outrider_services.gateway.chat.markup import OutputFormat, find_reasoning
from outrider_services.gateway.chat.parser import ChatFormat
from outrider_services.gateway.chat.prompting import adapt
from outrider_services.gateway.generation.encoder import Chat, PromptEncoder
from outrider_services.gateway.openai.choices import ChatChoice, ChoiceWriter, CompletionChoice, Echo
from outrider_services.gateway.openai.schemas import Body, ChatBody, CompletionBody, Conversation
from outrider_services.rpc.messages import Prompt

_MAX_GRAMMAR_BYTES = 512 << 10
MAX_HELD_LOGPROBS = 1 << 20  # of one request; each takes about 200 bytes on its way
_PROMPT_END_TOKENS = 16


@dataclass(frozen=True)
class Prepared:
    """The choices of a prompt are next to each other."""

    prompts: list[Prompt]
    writers: list[ChoiceWriter]
    grammar_source: str  # the field to name if the grammar is refused


class Preparer:
    """Work that grows with the body runs in a thread, so that the event loop goes on serving the streams."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.encoder = PromptEncoder(tokenizer)
        self._tokenizer = tokenizer
        self._dialects = {with_tools: find_dialect(tokenizer, with_tools=with_tools) for with_tools in (False, True)}

    async def prepare(self, body: Body, reply_id: str, context: int) -> Prepared:
        if isinstance(body, ChatBody):
            return await self._prepare_chat(body, reply_id, context)
        assert isinstance(body, CompletionBody)
        return await self._prepare_completion(body, reply_id, context)

    def describe_chat(self, body: Conversation) -> Chat:
        dialect = self._dialects[bool(body.offered_tools)]
        if body.offered_tools and dialect.tool_format is None:
            message = "tools cannot be used: the chat template's format is neither Hermes' nor Llama 3's nor Mistral's"
            raise RequestError(message, "tools", "unsupported_parameter")
        return adapt(body, dialect)

    async def _prepare_chat(self, body: ChatBody, reply_id: str, context: int) -> Prepared:
        demands = body.demands()
        tokens = await self.encoder.encode(await asyncio.to_thread(self.describe_chat, body), context)
        dialect = self._dialects[bool(demands.functions)]
        prompt_end = self._tokenizer.decode(tokens[-_PROMPT_END_TOKENS:], keep_control_tokens=True)
        markup = OutputFormat(
            find_reasoning(dialect.think, prompt_end),
            dialect.tool_format if demands.functions else None,
            frozenset(function.name for function in demands.functions),
            dialect.think or THINK,
        )
        params = await self._read_params(body, demands, markup, context)
        writers: list[ChoiceWriter] = [ChatChoice(self._tokenizer, markup) for _ in range(body.n)]
        prompts = await asyncio.to_thread(_list_prompts, body, reply_id, [tokens], params, context)
        return Prepared(prompts, writers, _grammar_source(demands))

    async def _prepare_completion(self, body: CompletionBody, reply_id: str, context: int) -> Prepared:
        encoded = [await self._encode(source, context) for source in body.prompt]
        count = 0 if body.logprobs is None else sum(map(len, encoded)) * body.n * (body.logprobs + 1)
        if body.echo and count > MAX_HELD_LOGPROBS:
            raise RequestError(f"echo would return {count} logprobs; the limit is {MAX_HELD_LOGPROBS}", "echo")
        demands = body.demands()
        params = await self._read_params(body, demands, None, context)
        prompts = await asyncio.to_thread(_list_prompts, body, reply_id, encoded, params, context)
        writers: list[ChoiceWriter] = []
        for source, tokens in zip(body.prompt, encoded, strict=True):
            echo = None
            if body.echo and tokens:
                echo = Echo(source if isinstance(source, str) else await self.encoder.decode(tokens), tokens[0])
            for _ in range(body.n):
                writers.append(CompletionChoice(self._tokenizer, echo, Detokenizer(self._tokenizer, tokens, params)))
        return Prepared(prompts, writers, _grammar_source(demands))

    async def _encode(self, source: str | list[int], context: int) -> list[int]:
        """The engine would refuse it too, but only after every prompt had been encoded, echoed and sent."""
        if len(tokens := await self.encoder.encode(source, context)) > context:
            message = f"the context holds {context} tokens, too few for a prompt of {len(tokens)}"
            raise RequestError(message, None, "context_length_exceeded")
        return tokens

    async def _read_params(
        self, body: Body, demands: OutputConstraints, markup: OutputFormat | None, context: int
    ) -> SamplingParams:
        params = await asyncio.to_thread(_build_params, body, demands, markup)
        if not isinstance(params.prediction, str):
            return params
        too_long = RequestError(f"prediction is longer than the context of {context} tokens", "prediction")
        try:
            tokens = await self.encoder.encode(params.prediction, context, add_special_tokens=False)
        except RequestError as error:
            raise too_long if error.code == "context_length_exceeded" else error from None
        if len(tokens) > context:
            raise too_long
        return replace(params, prediction=tokens)


def _grammar_source(demands: OutputConstraints) -> str:
    return " or ".join(["tools"] * bool(demands.functions) + ["response_format"] * (demands.schema is not None))


def _build_params(body: Body, demands: OutputConstraints, markup: OutputFormat | None) -> SamplingParams:
    """`markup` is None for a completion."""
    grammar = build_grammar(demands, markup or OutputFormat())
    if grammar and len(grammar) > _MAX_GRAMMAR_BYTES:
        source = _grammar_source(demands)
        raise RequestError(f"{source} holds more than {_MAX_GRAMMAR_BYTES >> 10} KiB of schemas", source.split()[0])
    params = body.sampling_params(grammar)
    return replace(params, reply_format=ChatFormat(markup)) if markup else params


def _list_prompts(
    body: Body, reply_id: str, encoded: list[list[int]], params: SamplingParams, context: int
) -> list[Prompt]:
    fitted = [(tokens, body.fit(params, context - len(tokens))) for tokens in encoded]
    if params.logprobs is not None and not body.stream:
        num_tokens = body.n * sum(_fewest_tokens(own, context - len(tokens)) for tokens, own in fitted)
        if (count := num_tokens * (params.logprobs + 1)) > MAX_HELD_LOGPROBS:
            message = f"the reply would hold {count} logprobs, more than {MAX_HELD_LOGPROBS}; stream it"
            raise RequestError(message, "logprobs")
    prompts: list[Prompt] = []
    for tokens, own in fitted:
        for choice in range(body.n):
            # Drawn here, so that any replica can reproduce the reply.
            seed = secrets.randbits(63) if body.seed is None else body.seed + choice
            prompts.append(Prompt(f"{reply_id}-{len(prompts)}", tokens, replace(own, seed=seed)))
    return prompts


def _fewest_tokens(params: SamplingParams, room: int) -> int:
    """The tokens that a reply is certain to have. There are none if the engine will refuse it as too long."""
    most = room if params.max_tokens is None else params.max_tokens
    if not params.min_tokens <= most <= room:
        return 0
    can_stop = params.stop_strings or params.stop_token_ids or not params.ignore_eos
    return min(most, params.min_tokens + 1) if can_stop else most
