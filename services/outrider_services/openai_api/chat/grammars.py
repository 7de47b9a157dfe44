"""The grammar of a whole reply: any reasoning, then an answer or tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from outrider.grammar.lark import json_value, literal
from outrider_services.openai_api.chat.fields import Function
from outrider_services.openai_api.chat.markup import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    Markup,
    Reasoning,
    ToolFormat,
)

_ANY = "(?s:.*)"
_OPENINGS = {
    Reasoning.NONE: "",
    Reasoning.POSSIBLE: rf'({literal(THINK_OPEN)} thought "\n\n"?)?',
    Reasoning.BEGUN: r'thought "\n\n"?',
}


@dataclass(frozen=True)
class Demands:
    schema: dict[str, Any] | None = None  # of an answer
    functions: Sequence[Function] = ()
    must_call: bool = False
    may_call_several: bool = True


def build_grammar(demands: Demands, markup: Markup) -> str | None:
    """None if any reply will do."""
    limits_calls = demands.must_call or not demands.may_call_several or any(f.strict for f in demands.functions)
    if demands.schema is None and not (demands.functions and limits_calls):
        return None
    is_llama = markup.tool_format is ToolFormat.LLAMA
    rules = {"thought[lazy]": f"/{_ANY}/ {literal(THINK_CLOSE)}"} if markup.reasoning is not Reasoning.NONE else {}
    bodies = []
    if demands.functions:
        rules |= _call_rules(demands, is_llama)
        bodies.append("call more")
    if demands.schema is not None and not demands.must_call:
        rules["answer"] = json_value(demands.schema)
        bodies.append("answer")
    elif not demands.must_call:
        # Free text must not begin as anything that the parser would take for something else.
        taken = [r"\{|\["] * is_llama + [THINK_OPEN] * (markup.reasoning is Reasoning.POSSIBLE)
        rules["TEXT"] = f"/{_ANY}/" + (rf" & ~/\s*({'|'.join(taken)}){_ANY}/" if taken else "")
        bodies.append("TEXT?")
        if not is_llama:
            rules["lead[lazy]"] = f"TEXT {literal(CALL_OPEN)}"
            bodies[0] = "lead opened more"
    rules["start"] = f"{_OPENINGS[markup.reasoning]} ({' | '.join(bodies)})"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _call_rules(demands: Demands, is_llama: bool) -> dict[str, str]:
    rules, alternatives = {}, []
    for index, function in enumerate(demands.functions):
        header = f'{{"name": "{function.name}", "{"parameters" if is_llama else "arguments"}": '
        rules[f"arguments_{index}"] = json_value(function.parameters | {"type": "object"}, lenient=not function.strict)
        alternatives.append(f'{literal(header)} arguments_{index} "}}"')
    rules["function"] = " | ".join(alternatives)
    rules["opened"] = rf'"\n" function "\n" {literal(CALL_CLOSE)}'
    rules["call"] = "function" if is_llama else f"{literal(CALL_OPEN)} opened"
    separator = literal("; " if is_llama else "\n")
    rules["more"] = f"({separator} call)*" if demands.may_call_several else '""'
    return rules
