"""The fields that several APIs have."""

BY_CLASS = {
    "ModelBody": {"model": "A name from `/v1/models`: the served model, which is the default, or a LoRA adapter."},
    "SamplingBody": {
        "min_tokens": "The reply does not end before it has this many tokens. It may not exceed the token limit.",
        "temperature": "Higher values make sampling more random. 0 is greedy.",
        "top_k": "Sample from only this many of the likeliest tokens. 0 or -1 keeps every token.",
        "top_p": "Sample from the likeliest tokens whose probabilities add up to this.",
        "min_p": "Drop tokens whose probability is below this fraction of the likeliest token's.",
        "presence_penalty": "Subtracted from the logit of each token that is already in the reply.",
        "frequency_penalty": "Subtracted from a token's logit once for each time that it is in the reply.",
        "repetition_penalty": "Above 1, makes tokens of the prompt and of the reply less likely.",
        "seed": "Makes sampling repeatable. Without it, each prompt gets a random one. -1 is a seed like any other.",
        "ignore_eos": "Continue past end tokens.",
        "speculation": (
            "How draft tokens are proposed: by the controller, not at all, or as a chain of this many from the draft "
            "model. With the default verifier it never changes the reply."
        ),
        "priority": "Among a tenant's own requests, a lower one is served first.",
        "cache_salt": "Only requests with the same tenant, salt and adapter share cached prefixes and past replies.",
        "store": "With `false`, the request is not stored, logged, trained on or remembered.",
    },
}

# These mean the same in every class that has no text of its own for them.
BY_NAME = {
    "type": "The kind of this object.",
    "text": "The text itself.",
    "role": "Who wrote the message.",
    "content": "The text, whole or in parts. Images, audio and files are refused.",
    "messages": "The conversation so far, oldest first.",
    "stream": "Send the reply as server-sent events while it is generated.",
    "stop": "The reply ends before the first of these strings. They do not apply to reasoning or tool calls.",
    "chat_template_kwargs": "Further variables for the chat template, such as `enable_thinking`.",
    "effort": "How much the model reasons, as far as its chat template can control that.",
    "tools": "The tools that the model may call.",
    "tool_choice": "Whether the model may, must or must not call a tool, or which one it must call.",
    "parallel_tool_calls": "Whether a reply may hold several calls.",
    "mode": "Whether the model may also answer in text, or must call one of the tools.",
    "name": "The tool's name.",
    "description": "Tells the model what the tool does.",
    "parameters": "The JSON schema of the tool's arguments.",
    "strict": "Enforce the schema of the arguments while they are generated.",
    "arguments": "The call's arguments, as JSON.",
    "schema": "The JSON schema that the answer follows. It is enforced while the answer is generated.",
}

FORMAT_LABELS = {
    "name": "A label for the schema, with no effect.",
    "description": "A note on the schema, with no effect.",
    "strict": "No effect, since the schema is always enforced.",
}
CALL_ID = "The call's id, which its result repeats."
ANSWERED_CALL = "The id of the call that this answers."
