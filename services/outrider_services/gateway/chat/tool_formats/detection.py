"""Tells a model's tool-call format from the source of its chat template."""

from outrider.reply_format import CALL_OPEN, GEMMA_CALL_OPEN, LIST_OPEN, MISTRAL_ARGUMENTS, MISTRAL_CALLS, is_harmony
from outrider.sampling.grammar.arguments.xml_values import PARAMETER_OPEN
from outrider.text.template_words import parse_template_words
from outrider_services.gateway.chat.tool_formats.base import ToolFormat
from outrider_services.gateway.chat.tool_formats.gemma import GemmaFormat
from outrider_services.gateway.chat.tool_formats.harmony import HarmonyFormat
from outrider_services.gateway.chat.tool_formats.hermes import HermesFormat
from outrider_services.gateway.chat.tool_formats.lists import GraniteFormat, PhiFormat
from outrider_services.gateway.chat.tool_formats.llama import LlamaFormat
from outrider_services.gateway.chat.tool_formats.mistral import MistralListFormat, MistralNamedFormat
from outrider_services.gateway.chat.tool_formats.prompted import PromptedFormat
from outrider_services.gateway.chat.tool_formats.xml import FUNCTION_OPEN, XmlFormat


def detect_tool_format(template: str) -> ToolFormat | None:
    """Returns None for a template that takes tools in a format that is not supported."""
    words = parse_template_words(template)
    if is_harmony(template):
        return HarmonyFormat()
    if "tools" not in words.variables:
        return PhiFormat() if "<|/tool|>" in words.text else PromptedFormat()
    if all(tag in words.text for tag in (CALL_OPEN, FUNCTION_OPEN, PARAMETER_OPEN)):
        return XmlFormat()
    if CALL_OPEN in words.text and not any(tag in words.text for tag in (FUNCTION_OPEN, "<arg_key>")):
        return HermesFormat()
    if MISTRAL_CALLS in words.text:
        return MistralNamedFormat() if MISTRAL_ARGUMENTS in words.text else MistralListFormat()
    if GEMMA_CALL_OPEN in words.text:
        return GemmaFormat()
    if LIST_OPEN in words.text and "<|start_of_role|>" in words.text:
        return GraniteFormat()
    return LlamaFormat() if "ipython" in words.text else None
