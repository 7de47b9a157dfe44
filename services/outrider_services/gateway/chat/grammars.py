"""The grammar of a whole reply: any reasoning, then an answer or tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from outrider.reply_format import CALL_CLOSE, CALL_OPEN, MISTRAL_ARGUMENTS, MISTRAL_CALL_ID, MISTRAL_CALLS
from outrider.sampling.grammar.lark import json_value, literal
from outrider_services.gateway.chat.fields import Function
from outrider_services.gateway.chat.markup import (
    MISTRAL_FORMATS,
    MISTRAL_ID_LENGTH,
    OutputFormat,
    Reasoning,
    ToolFormat,
)

_ANY = "(?s:.*)"
_CALL_ID = f"/[A-Za-z0-9]{{{MISTRAL_ID_LENGTH}}}/"


@dataclass(frozen=True)
class OutputConstraints:
    schema: dict[str, Any] | None = None  # of an answer
    functions: Sequence[Function] = ()
    must_call: bool = False
    may_call_several: bool = True


def build_grammar(demands: OutputConstraints, markup: OutputFormat) -> str | None:
    """None if any reply will do."""
    limits_calls = demands.must_call or not demands.may_call_several or any(f.strict for f in demands.functions)
    if demands.schema is None and not (demands.functions and limits_calls):
        return None
    rules: dict[str, str] = {}
    bodies = []
    marker = _opening_marker(markup.tool_format)
    if demands.functions:
        rules |= _call_rules(demands, markup.tool_format)
        bodies.append(f"{literal(marker)} calls" if marker else "calls")
    if demands.schema is not None and not demands.must_call:
        rules["answer"] = json_value(demands.schema)
        bodies.append("answer")
    elif not demands.must_call:
        # Free text must not begin as anything that the parser would take for something else.
        taken = [r"\{|\["] * (not marker) + [re.escape(markup.think[0])] * (markup.reasoning is Reasoning.POSSIBLE)
        rules["TEXT"] = f"/{_ANY}/" + (rf" & ~/\s*({'|'.join(taken)}){_ANY}/" if taken else "")
        bodies.append("TEXT?")
        if marker:
            rules["lead[lazy]"] = f"TEXT {literal(marker)}"
            bodies[0] = "lead calls"
    opening = ""
    if markup.reasoning is not Reasoning.NONE:
        rules["thought[lazy]"] = f"/{_ANY}/ {literal(markup.think[1])}"
        opening = r'thought "\n\n"?'
    if markup.reasoning is Reasoning.POSSIBLE:
        opening = f"({literal(markup.think[0])} {opening})?"
    rules["start"] = f"{opening} ({' | '.join(bodies)})"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _opening_marker(tool_format: ToolFormat | None) -> str:
    if tool_format is ToolFormat.LLAMA:
        return ""
    return MISTRAL_CALLS if tool_format in MISTRAL_FORMATS else CALL_OPEN


def _call_rules(demands: OutputConstraints, tool_format: ToolFormat | None) -> dict[str, str]:
    """`calls` is all that follows the first opening marker."""
    rules, alternatives = {}, []
    for index, function in enumerate(demands.functions):
        schema = function.parameters | {"type": "object"}
        rules[f"arguments_{index}"] = json_value(schema, lenient=not function.strict, name=f"tool {function.name}")
        alternatives.append(f"{_header(function.name, tool_format)} arguments_{index}")
    rules["function"] = " | ".join(alternatives)
    before = after = ""
    if tool_format is ToolFormat.LLAMA:
        rules["call"], separator = 'function "}"', literal("; ")
    elif tool_format is ToolFormat.MISTRAL_LIST:
        call_id = literal(', "id": "') + f" {_CALL_ID} " + literal('"')  # These models were trained to write one.
        rules["call"], separator = f'function ({call_id})? "}}"', literal(", ")
        before, after = '" "? "["', '"]"'
    elif tool_format is ToolFormat.MISTRAL_NAMED:
        rules["call"], separator = "function", literal(MISTRAL_CALLS)
    else:
        rules["call"], separator = rf'"\n" function "}}" "\n" {literal(CALL_CLOSE)}', rf'"\n" {literal(CALL_OPEN)}'
    more = f"({separator} call)*" if demands.may_call_several else ""
    rules["calls"] = f"{before} call {more} {after}"
    return rules


def _header(name: str, tool_format: ToolFormat | None) -> str:
    if tool_format is ToolFormat.MISTRAL_NAMED:
        return f"{literal(name)} ({literal(MISTRAL_CALL_ID)} {_CALL_ID})? {literal(MISTRAL_ARGUMENTS)}"
    return literal(f'{{"name": "{name}", "{"parameters" if tool_format is ToolFormat.LLAMA else "arguments"}": ')
