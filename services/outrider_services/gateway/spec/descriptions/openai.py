"""The fields of chat, completions, /tokenize and /detokenize."""

from outrider_services.gateway.spec.descriptions.shared import ANSWERED_CALL, CALL_ID, FORMAT_LABELS

_LABEL = "The caller's own label. It is not stored."
_CONTINUES = "On the last message, the same as `continue_final_message`."
_FORMS = {
    "json": "The answer follows this JSON schema, given as an object or as its text.",
    "regex": "The whole answer matches this regular expression.",
    "choice": "The answer is one of these strings.",
    "grammar": "The answer follows this grammar, in GBNF or Lark.",
}

BY_CLASS = {
    "GenerationBody": {
        "n": "The number of choices for each prompt. Choice `k` uses `seed + k`.",
        "stream_options": "What a stream says about usage.",
        "truncate_prompt_tokens": (
            "Keep only this many tokens of the prompt, at most the context length. "
            "-1 keeps as many as leave room for `max_tokens`."
        ),
        "truncation_side": "The end of the prompt from which `truncate_prompt_tokens` drops tokens.",
        "return_token_ids": "Add the token ids of the prompt and of each choice to the reply.",
        "return_tokens_as_token_ids": "Logprobs name a token as `token_id:123`.",
        "max_tokens": (
            "The most tokens to generate, which must fit in the context beside the prompt. By default a chat may "
            "fill the context, and a completion gets 16. It may be 0 only with the prompt's logprobs."
        ),
        "max_completion_tokens": "OpenAI's newer name for `max_tokens`.",
        "logit_bias": "Maps a token id to a number that is added to its logit.",
        "stop_token_ids": "Each of these ends the reply like an end token, even with `ignore_eos`.",
        "include_stop_str_in_output": "Keep the stop string or stop token in the text.",
        "skip_special_tokens": "With `false`, control tokens are spelled out in the text.",
        "bad_words": "Words that are never generated. The limit on a word's length also holds for all together.",
        "allowed_token_ids": "The only tokens that are generated.",
        "prompt_logprobs": "Return each prompt token's logprob, with this many alternatives. It cannot be streamed.",
        "prediction": "Text that you expect the reply to resemble. The `lookup` drafter takes draft tokens from it.",
        **dict.fromkeys(("user", "safety_identifier", "prompt_cache_key", "metadata"), _LABEL),
    },
    "StreamOptions": {
        "include_usage": "Add a last chunk with the usage.",
        "continuous_usage_stats": "Put the usage so far in every chunk.",
    },
    "ConversationBody": {
        "add_generation_prompt": "End the prompt by opening the assistant's turn. It is on unless one is continued.",
        "continue_final_message": "Continue the last message instead of starting a new one.",
        "add_special_tokens": "Begin the prompt with the tokenizer's start token. By default only a plain prompt does.",
    },
    "ChatBody": {
        "logprobs": "Return each generated token's logprob, before penalties, bias and temperature.",
        "top_logprobs": "Return this many of the likeliest tokens at each position. It needs `logprobs`.",
        "include_reasoning": "With `false`, the model still reasons, but the reply leaves that out.",
    },
    "CompletionBody": {
        "prompt": "The text or the token ids to continue, or a list of such prompts.",
        "suffix": "The text after the reply, for a model that fills in the middle. It needs one prompt and no `echo`.",
        "echo": "Put the prompt before the reply, in the text and in any logprobs.",
        "logprobs": "Return each token's logprob, with this many alternatives.",
        "add_special_tokens": "Begin the prompt with the tokenizer's start token, unless it already does.",
    },
    "TokenizeBody": {"prompt": "Plain text. Send either this or `messages`."},
    "DetokenizeBody": {"tokens": "Token ids of the model's vocabulary."},
    "Message": {
        "name": "The author's name, which is passed to the chat template.",
        "reasoning_content": "The reasoning of an earlier assistant message.",
        **dict.fromkeys(("reasoning", "reasoning_text"), "The same as `reasoning_content`."),
        **dict.fromkeys(("thinking_blocks", "reasoning_details"), "Blocks whose text is read as `reasoning_content`."),
        "refusal": "Read as the text of an assistant message that has no `content`.",
        "tool_calls": "The calls that an assistant message made.",
        "tool_call_id": ANSWERED_CALL,
        "function_call": "The older form of `tool_calls`.",
        "prefix": _CONTINUES,
        "partial": _CONTINUES,
    },
    "ToolCall": {"id": CALL_ID, "function": "The function that was called."},
    "EffortFields": {
        "reasoning_effort": "The same as `reasoning.effort`.",
        "reasoning": "Whether and how much the model reasons.",
    },
    "ChatReasoning": {
        "enabled": "Switches reasoning on or off.",
        "exclude": "The same as `include_reasoning: false`.",
    },
    "ToolFields": {
        "functions": "The older form of `tools`.",
        "function_call": "The older form of `tool_choice`.",
    },
    "Tool": {"function": "The function's name, purpose and arguments."},
    "NamedTool": {"function": "One of the functions in `tools`."},
    "AllowedTools": {"allowed_tools": "Limits the calls to some of `tools`. The model is still shown all of them."},
    "FormatFields": {
        "response_format": "Makes the answer JSON. Only one field may give the answer a form.",
        "structured_outputs": "The form of the answer, in vLLM's spelling. Set one of its fields.",
        **{f"guided_{kind}": text for kind, text in _FORMS.items()},
        "json_schema": _FORMS["json"],
        "grammar": _FORMS["grammar"],
    },
    "ResponseFormat": {"json_schema": "The schema, if `type` is `json_schema`."},
    "JsonSchema": FORMAT_LABELS,
    "StructuredOutputs": _FORMS | {"json_object": "The answer is any JSON object."},
}
