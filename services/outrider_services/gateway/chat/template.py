"""One chat template: what to give it for a conversation, and the format in which its model then replies."""

from collections.abc import Mapping
from dataclasses import replace

from outrider.errors import RequestError
from outrider.reply_format import HARMONY_THINK, THINK
from outrider.sampling.grammar.arguments.xml_values import ArgumentTypes
from outrider.text.chat_prompt import NEW_REPLY, PromptEnding
from outrider.text.template_words import parse_template_words
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.chat.conversation import ChatMessage, Conversation, TemplateInput
from outrider_services.gateway.chat.output_format import OutputFormat, ReasoningMode
from outrider_services.gateway.chat.reasoning import ReasoningControls, find_think_markers
from outrider_services.gateway.chat.template_traits import TemplateProbe
from outrider_services.gateway.chat.tool_formats.detection import detect_tool_format
from outrider_services.gateway.chat.tool_formats.harmony_reader import NEXT_MESSAGE
from outrider_services.gateway.chat.turns import fit_first_turns, join_turns


class TemplateAdapter:
    def __init__(self, tokenizer: Tokenizer, *, with_tools: bool) -> None:
        """A model may have one template for requests with tools, and another for the rest."""
        source, probe = tokenizer.chat_template(with_tools=with_tools), TemplateProbe(tokenizer, with_tools=with_tools)
        self._tool_format = detect_tool_format(source)
        markers = find_think_markers(source, tokenizer.special_markers)
        # Granite 3.3's switch does nothing beside tools, which must not be taken to mean that it always reasons.
        plain_probe = TemplateProbe(tokenizer, with_tools=source != tokenizer.chat_template())
        self._reasoning = ReasoningControls(markers, parse_template_words(source).variables, plain_probe.render)
        # Many models that do not reason have the markers in their vocabulary, and their prompts must not change.
        self._unwritten_opening = tokenizer.find_token(markers[0]) if markers and markers[1] not in source else None
        self._is_harmony = markers == HARMONY_THINK
        self._traits = probe.find_tool_traits()
        self._turn_traits = probe.find_turn_traits()

    def adapt(self, conversation: Conversation) -> TemplateInput:
        """Changes only what the template would reject or drop, so that the prompt is otherwise transformers' own."""
        variables, reply_start = self._reasoning.apply(conversation.reasoning_effort, conversation.template_variables)
        banned_token = self._unwritten_opening if reply_start else None
        if banned_token is not None:
            reply_start = ""
        turns = join_turns(conversation.messages, self._turn_traits)
        if conversation.continue_final_message:
            turns, ending = self._leave_open(turns, reply_start)
        elif conversation.add_generation_prompt:
            ending = self._start_reply(reply_start)
        else:
            ending = PromptEnding(add_generation_prompt=False)
        types: Mapping[str, ArgumentTypes] = {}
        if self._tool_format:
            _check_turns(turns, self._tool_format.max_turns)
            messages, tools = self._tool_format.adapt(replace(conversation, messages=turns), self._traits)
            types = self._tool_format.find_argument_types(conversation.tools)
        elif conversation.tools:
            message = "tools cannot be used: the chat template asks for calls in a format that this server cannot read"
            raise RequestError(message, "tools", "unsupported_parameter")
        else:
            messages, tools = [turn.for_template() for turn in turns], []
        messages = fit_first_turns(messages, self._turn_traits)
        return TemplateInput(messages, tools, variables, ending, conversation.add_start_token, banned_token, types)

    def output_format(
        self,
        prompt_end: str,
        tool_names: frozenset[str],
        ending: PromptEnding = NEW_REPLY,
        argument_types: Mapping[str, ArgumentTypes] | None = None,
    ) -> OutputFormat:
        """`prompt_end` is the text of the prompt's last tokens, where a template may open or close the reasoning."""
        opening, closing = markers = self._reasoning.markers or THINK
        if ending.reply_start or ending.continue_final_message:
            is_inside = ending.reply_start and (ending.header or closing not in ending.reply_start)
            reasoning = ReasoningMode.BEGUN if is_inside else ReasoningMode.NONE
        elif self._is_harmony:  # A header comes next, even after an <|end|>.
            reasoning = ReasoningMode.POSSIBLE
        elif prompt_end.rstrip().endswith(opening):
            reasoning = ReasoningMode.BEGUN
        elif self._reasoning.markers and not prompt_end.rstrip().endswith(closing):
            reasoning = ReasoningMode.POSSIBLE
        else:
            reasoning = ReasoningMode.NONE
        written = ending.reply_start.rstrip()
        continues_text = ending.continue_final_message or bool(written and not written.endswith(markers))
        tool_format = self._tool_format if tool_names else None
        return OutputFormat(reasoning, tool_format, tool_names, markers, continues_text, argument_types or {})

    def _start_reply(self, empty_reasoning: str) -> PromptEnding:
        if self._is_harmony and empty_reasoning:
            return PromptEnding(header=empty_reasoning + NEXT_MESSAGE)
        return PromptEnding(reply_start=empty_reasoning)

    def _leave_open(self, turns: list[ChatMessage], reply_start: str) -> tuple[list[ChatMessage], PromptEnding]:
        *earlier, last = turns
        if last.tool_calls or last.role == "tool":
            raise RequestError("messages ends with a tool call or its result, which cannot be continued", "messages")
        written = "" if self._is_harmony else self._reasoning.write_open_message(last)  # Its template keeps reasoning.
        if earlier and last.role == "assistant" and (written or not last.content):
            if self._is_harmony and last.reasoning:
                return earlier, PromptEnding(header=HARMONY_THINK[0], reply_start=last.reasoning)
            return earlier, PromptEnding(reply_start=written) if written else self._start_reply(reply_start)
        return turns, PromptEnding(add_generation_prompt=False, continue_final_message=True)


def _check_turns(turns: list[ChatMessage], limit: int | None) -> None:
    if limit and (count := sum(1 + len(turn.tool_calls) for turn in turns)) > limit:
        message = f"messages has {count} messages and tool calls, but this model's chat template is limited to {limit}"
        raise RequestError(message, "messages", "invalid_value")
