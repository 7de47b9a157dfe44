"""Builds the Lark grammar of a whole reply: any reasoning, then an answer or tool calls."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from outrider.reply_format import HARMONY_CHANNEL, HARMONY_END, HARMONY_MESSAGE, HARMONY_THINK
from outrider.sampling.grammar.arguments.strings import ANY_TEXT
from outrider.sampling.grammar.lark import json_value, literal
from outrider_services.gateway.chat.conversation import ToolDefinition
from outrider_services.gateway.chat.output_format import OutputFormat, ReasoningMode
from outrider_services.gateway.chat.tool_formats.base import ToolFormat
from outrider_services.gateway.chat.tool_formats.harmony import JSON_HEADER_END
from outrider_services.gateway.chat.tool_formats.harmony_reader import NEXT_MESSAGE


@dataclass(frozen=True)
class OutputConstraints:
    schema: dict[str, Any] | None = None  # the JSON schema that an answer must follow
    tools: Sequence[ToolDefinition] = ()  # those that the reply may call
    must_call: bool = False
    may_call_several: bool = True
    answer_rules: Callable[[], dict[str, str]] | None = None  # in place of a schema; they hold the rule `answer`

    @property
    def limits_answer(self) -> bool:
        return self.schema is not None or self.answer_rules is not None


def build_grammar(constraints: OutputConstraints, output_format: OutputFormat) -> str | None:
    """Returns None if the reply needs no grammar."""
    tools = constraints.tools
    limits_calls = constraints.must_call or not constraints.may_call_several or any(tool.strict for tool in tools)
    if not constraints.limits_answer and not (tools and limits_calls):
        return None
    rules = _call_rules(constraints, output_format.tool_format) if output_format.tool_format else {}
    if constraints.schema is not None and not constraints.must_call:
        rules["answer"] = json_value(constraints.schema)
    elif constraints.answer_rules and not constraints.must_call:
        rules |= constraints.answer_rules()
    write_reply = _harmony_rules if output_format.think_markers == HARMONY_THINK else _reply_rules
    rules |= write_reply(constraints, output_format)
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _reply_rules(constraints: OutputConstraints, output_format: OutputFormat) -> dict[str, str]:
    """Returns the rule `start`, and any that it needs beside `calls` and `answer`."""
    reasoning, tool_format = output_format.reasoning, output_format.tool_format
    think_open, think_close = output_format.think_markers
    rules, bodies, marker = {}, [], ""
    if tool_format:
        if tool_format.opening_marker:
            marker = f"({' | '.join(map(literal, (tool_format.opening_marker, *tool_format.other_openings)))})"
        bodies.append(f"{marker} calls")
    if constraints.limits_answer and not constraints.must_call:
        bodies.append("answer")
    elif tool_format and not constraints.must_call:
        # Free text must not begin with anything that the parser would read as a call or as reasoning.
        reserved = [*filter(None, [tool_format.bare_opening])]
        reserved += [re.escape(think_open)] * (reasoning is ReasoningMode.POSSIBLE)
        rules["TEXT"] = ANY_TEXT + (rf" & ~/\s*({'|'.join(reserved)})(?s:.*)/" if reserved else "")
        bodies.append("TEXT?")
        if marker:
            rules["lead[lazy]"] = f"TEXT {marker}"
            bodies[0] = "lead? calls" if tool_format.bare_opening else "lead calls"
        if tool_format.short_opening:
            rules["short_lead[lazy]"] = f"TEXT {literal(tool_format.short_opening)}"
            bodies.append("short_lead opened_calls")
    rules["start"] = body = f"({' | '.join(bodies)})"
    if reasoning is not ReasoningMode.NONE:
        rules["thought[lazy]"] = f"{ANY_TEXT} {literal(think_close)}"
        rules["start"] = rf'thought "\n\n"? {body}'
        if tool_format and tool_format.ends_reasoning:
            rules["thought_and_marker[lazy]"] = f"{ANY_TEXT} {marker}"
            rules["start"] += " | thought_and_marker calls"
    if reasoning is ReasoningMode.POSSIBLE:
        rules["start"] = f"{literal(think_open)} ({rules['start']}) | {body}"
    return rules


def _harmony_rules(constraints: OutputConstraints, output_format: OutputFormat) -> dict[str, str]:
    """The same for a series of messages: any analysis, and then calls or a final message."""
    reasoning, is_free = output_format.reasoning, not (constraints.limits_answer or constraints.must_call)
    next_message = literal(HARMONY_END + NEXT_MESSAGE)
    text = f"{ANY_TEXT} & ~({ANY_TEXT} ({literal(HARMONY_END)} | {literal(NEXT_MESSAGE)}) {ANY_TEXT})"
    rules = {"TEXT": text, "MESSAGE": f"TEXT {next_message}"}
    calls = ["calls"] * bool(output_format.tool_format)
    answer = [] if constraints.must_call else ["TEXT?" if is_free else "answer"]
    if reasoning is ReasoningMode.NONE:  # The prompt has opened the final message.
        return rules | {"start": " | ".join(answer + [f"{'MESSAGE' if is_free else next_message} calls"] * len(calls))}
    final = [f"{literal(HARMONY_CHANNEL + 'final')} {JSON_HEADER_END} {body}" for body in answer]
    preamble = f"({literal(f'{HARMONY_CHANNEL}commentary{HARMONY_MESSAGE}')} MESSAGE)?" * is_free
    analysis = "MESSAGE" if reasoning is ReasoningMode.BEGUN else f"({literal(HARMONY_THINK[0])} MESSAGE)?"
    return rules | {"start": f"{analysis} {preamble} ({' | '.join(calls + final)})"}


def _call_rules(constraints: OutputConstraints, tool_format: ToolFormat) -> dict[str, str]:
    """Returns rules by name. The rule `calls` matches all that follows the first opening marker."""
    rules, alternatives = {}, []
    for index, tool in enumerate(constraints.tools):
        schema = tool.parameters | {"type": "object"}
        rules[f"arguments_{index}"] = tool_format.arguments_grammar(
            schema, lenient=not tool.strict, name=f"tool {tool.name}"
        )
        alternatives.append(f"{tool_format.header_grammar(tool.name)} arguments_{index}")
    syntax = tool_format.call_syntax
    more = f"({syntax.separator} call)*" if constraints.may_call_several else ""
    rules |= {"function": " | ".join(alternatives), "call": syntax.call}
    return rules | {"opened_calls": f"call {more} {syntax.after}", "calls": f"{syntax.before} opened_calls"}
