"""Request bodies from which test_openapi_fields.py makes one at each edge of each limit."""

TEXT = {"type": "text", "text": "a"}
USER = {"role": "user", "content": "a"}
FUNCTION = {"type": "function", "function": {"name": "f"}}
RESPONSE_TOOL = {"type": "function", "name": "f"}
SAMPLING = [
    *({name: 1} for name in ("temperature", "top_k", "top_p", "min_p", "seed", "priority", "speculation")),
    *({f"{name}_penalty": 1} for name in ("presence", "frequency", "repetition")),
    *({"speculation": value} for value in ({"length": 1}, {"tree": [1]}, {"domain": "a"})),
    {"min_tokens": 1},
    {"cache_salt": "a"},
]
GENERATION = [
    *SAMPLING,
    *({name: 1} for name in ("n", "max_tokens", "truncate_prompt_tokens", "prompt_logprobs")),
    *({name: [1]} for name in ("stop_token_ids", "allowed_token_ids")),
    *({name: ["a"]} for name in ("stop", "bad_words", "guided_choice")),
    *({name: "a"} for name in ("stop", "guided_regex")),
    *({name: 'root ::= "a" #'} for name in ("grammar", "guided_grammar")),
    *({"structured_outputs": form} for form in ({"regex": "a"}, {"choice": ["a"]}, {"grammar": 'root ::= "a" #'})),
    {"max_completion_tokens": 1, "max_tokens": None},
    {"logit_bias": {"1": 1}},
    {"prediction": {"type": "content", "content": [TEXT]}},
]
CONVERSATION = [
    {"messages": [USER]},
    {"messages": [{"role": "user", "content": [TEXT]}]},
    {"messages": [{"role": "assistant", "tool_calls": [FUNCTION | {"id": "a"}]}]},
    {"tools": [FUNCTION]},
    {"functions": [{"name": "f"}]},
    {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [FUNCTION]}}},
    {"chat_template_kwargs": {"a": 1}},
]
RESPONSE = [
    *SAMPLING,
    *({name: {"a": 1}} for name in ("metadata", "chat_template_kwargs")),
    *({name: ["a"]} for name in ("stop", "include")),
    {"stop": "a"},
    {"max_output_tokens": 1},
    {"input": [{"type": "reasoning"}]},
    {"input": [{"role": "user", "content": [TEXT]}]},
    *({"input": [{"type": "reasoning", name: [TEXT]}]} for name in ("content", "summary")),
    {"input": [{"type": "function_call_output", "call_id": "a", "output": [TEXT]}]},
    {"tools": [{"type": "custom", "name": "f"}]},
    {"tools": [{"type": "namespace", "name": "n", "tools": [RESPONSE_TOOL]}]},
    {"tool_choice": {"type": "allowed_tools", "tools": [RESPONSE_TOOL]}},
]
COUNTED = [
    {"system": [TEXT]},
    {"messages": [USER]},
    {"messages": [{"role": "user", "content": [TEXT]}]},
    {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}]}]},
    {"tools": [{"name": "f", "input_schema": {"type": "object"}}]},
    {"thinking": {"type": "enabled", "budget_tokens": 1}},
    {"chat_template_kwargs": {"a": 1}},
]
# By route: a body that works, and changes to it that between them reach every number and limit of its schema.
# A list is filled with copies of its first sample, so the smallest comes first.
SAMPLES = {
    "/v1/chat/completions": ({"messages": [USER], "max_tokens": 1}, [*GENERATION, *CONVERSATION, {"top_logprobs": 1}]),
    "/v1/completions": (
        {"prompt": "a", "max_tokens": 1},
        [*GENERATION, {"logprobs": 1}, {"prompt": [1]}, {"prompt": [[1]]}],
    ),
    "/v1/responses": ({"instructions": "a", "max_output_tokens": 1}, RESPONSE),
    "/v1/messages": (
        {"messages": [USER], "max_tokens": 1},
        [*SAMPLING, *COUNTED, {"max_tokens": 1}, {"stop_sequences": ["a"]}],
    ),
    "/v1/messages/count_tokens": ({"messages": [USER]}, COUNTED),
    "/tokenize": ({"messages": [USER]}, CONVERSATION),
    "/detokenize": ({}, [{"tokens": [1]}]),
}
