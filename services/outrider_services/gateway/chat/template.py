"""One chat template: what to give it for a conversation, and the format in which its model then replies."""

from collections.abc import Collection

from outrider.errors import RequestError
from outrider.reply_format import MISTRAL_THINK, THINK
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.chat.conversation import Conversation, TemplateInput
from outrider_services.gateway.chat.output_format import OutputFormat, ReasoningMode
from outrider_services.gateway.chat.template_traits import probe_template
from outrider_services.gateway.chat.tool_formats.detection import detect_tool_format


class TemplateAdapter:
    def __init__(self, tokenizer: Tokenizer, *, with_tools: bool) -> None:
        """A model may have one template for requests with tools, and another for the rest."""
        source = tokenizer.chat_template(with_tools=with_tools)
        self._tool_format = detect_tool_format(source)
        self._think_markers = _find_think_markers(source, tokenizer.special_markers)
        self._traits = probe_template(tokenizer, with_tools=with_tools)

    def adapt(self, conversation: Conversation) -> TemplateInput:
        """Changes only what the template would reject or drop, so that the prompt is otherwise transformers' own."""
        if self._tool_format:
            return self._tool_format.adapt(conversation, self._traits)
        if conversation.tools:
            message = "tools cannot be used: the chat template's format is neither Hermes' nor Llama 3's nor Mistral's"
            raise RequestError(message, "tools", "unsupported_parameter")
        messages = [message.for_template() for message in conversation.messages]
        return TemplateInput(messages, [], conversation.template_variables)

    def output_format(self, prompt_end: str, tool_names: frozenset[str]) -> OutputFormat:
        """`prompt_end` is the text of the prompt's last tokens, where a template may open or close the reasoning."""
        opening, closing = markers = self._think_markers or THINK
        if prompt_end.rstrip().endswith(opening):
            reasoning = ReasoningMode.BEGUN
        elif self._think_markers and not prompt_end.rstrip().endswith(closing):
            reasoning = ReasoningMode.POSSIBLE
        else:
            reasoning = ReasoningMode.NONE
        return OutputFormat(reasoning, self._tool_format if tool_names else None, tool_names, markers)


def _find_think_markers(template: str, special_markers: Collection[str]) -> tuple[str, str] | None:
    """Returns None for a model that does not reason. A fine-tune may have the markers in its vocabulary alone."""
    places = (template, special_markers)
    return next((pair for place in places for pair in (THINK, MISTRAL_THINK) if pair[1] in place), None)
