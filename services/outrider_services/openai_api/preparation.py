"""From a request's body to the engine's prompts, and a writer for each one's choice."""

import secrets
from dataclasses import dataclass, replace

from outrider.errors import RequestError
from outrider.tokenizer import Tokenizer
from outrider_services.openai_api.bodies import Body, ChatBody, CompletionBody, Conversation
from outrider_services.openai_api.chat.grammars import Demands, build_grammar
from outrider_services.openai_api.chat.markup import Markup, find_reasoning, find_tool_format
from outrider_services.openai_api.chat.prompting import adapt
from outrider_services.openai_api.choices import ChatChoice, ChoiceWriter, CompletionChoice, Echo
from outrider_services.openai_api.encoder import Chat, PromptEncoder
from outrider_services.target.link import Prompt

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
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.encoder = PromptEncoder(tokenizer)
        self._tokenizer = tokenizer
        self._tool_format = find_tool_format(tokenizer.chat_template(with_tools=True))

    async def prepare(self, body: Body, reply_id: str, context: int) -> Prepared:
        if isinstance(body, ChatBody):
            return await self._prepare_chat(body, reply_id, context)
        assert isinstance(body, CompletionBody)
        return await self._prepare_completion(body, reply_id, context)

    def describe_chat(self, body: Conversation) -> Chat:
        tools = [tool.for_template() for tool in body.offered_tools]
        if tools and self._tool_format is None:
            message = "tools cannot be used: the chat template's format is neither Hermes' nor Llama 3's"
            raise RequestError(message, "tools", "unsupported_parameter")
        messages = [message.for_template() for message in body.messages or ()]
        return adapt(Chat(messages, tools, body.chat_template_kwargs), self._tool_format)

    async def _prepare_chat(self, body: ChatBody, reply_id: str, context: int) -> Prepared:
        demands = body.demands()
        tokens = await self.encoder.encode(self.describe_chat(body), context)
        prompt_end = self._tokenizer.decode(tokens[-_PROMPT_END_TOKENS:], keep_control_tokens=True)
        markup = Markup(
            find_reasoning(self._tokenizer.chat_template(), prompt_end),
            self._tool_format if demands.functions else None,
            frozenset(function.name for function in demands.functions),
        )
        writers: list[ChoiceWriter] = [ChatChoice(self._tokenizer, markup) for _ in range(body.n)]
        return _assemble(body, reply_id, [tokens], writers, demands, markup)

    async def _prepare_completion(self, body: CompletionBody, reply_id: str, context: int) -> Prepared:
        encoded = [await self.encoder.encode(source, context) for source in body.prompt]
        count = 0 if body.logprobs is None else sum(map(len, encoded)) * body.n * (body.logprobs + 1)
        if body.echo and count > MAX_HELD_LOGPROBS:
            raise RequestError(f"echo would return {count} logprobs; the limit is {MAX_HELD_LOGPROBS}", "echo")
        writers: list[ChoiceWriter] = []
        for source, tokens in zip(body.prompt, encoded, strict=True):
            echo = None
            if body.echo and tokens:
                echo = Echo(source if isinstance(source, str) else await self.encoder.decode(tokens), tokens[0])
            writers += [CompletionChoice(self._tokenizer, echo) for _ in range(body.n)]
        return _assemble(body, reply_id, encoded, writers, body.demands(), Markup())


def _assemble(
    body: Body, reply_id: str, encoded: list[list[int]], writers: list[ChoiceWriter], demands: Demands, markup: Markup
) -> Prepared:
    grammar = build_grammar(demands, markup)
    fields = ["tools"] * bool(demands.functions) + ["response_format"] * (demands.schema is not None)
    source = " or ".join(fields)
    if grammar and len(grammar) > _MAX_GRAMMAR_BYTES:
        raise RequestError(f"{source} holds more than {_MAX_GRAMMAR_BYTES >> 10} KiB of schemas", fields[0])
    params = body.sampling_params(grammar)
    prompts: list[Prompt] = []
    for tokens in encoded:
        for choice in range(body.n):
            # Drawn here, so that any replica can reproduce the reply.
            seed = secrets.randbits(63) if body.seed is None else body.seed + choice
            prompts.append(Prompt(f"{reply_id}-{len(prompts)}", tokens, replace(params, seed=seed)))
    return Prepared(prompts, writers, source)
