"""The fields of Anthropic's Messages API."""

from outrider_services.gateway.spec.descriptions.shared import ANSWERED_CALL, BY_NAME, CALL_ID

BY_CLASS = {
    "CountTokensBody": {
        "system": "The system prompt, as text or blocks.",
        "messages": "The conversation so far, oldest first. The reply continues a last `assistant` message.",
        "thinking": "Whether the model reasons. Without it, the chat template decides.",
        "output_config": "The reasoning effort, and the form of the answer.",
        "output_format": "The older name of `output_config.format`.",
    },
    "MessagesBody": {
        "max_tokens": "The most tokens to generate. It may exceed the context. 0 only fills the prefix cache.",
        "stop_sequences": BY_NAME["stop"],
    },
    "MessageParam": {
        "clear_at": "Drops a system message from the prompt once a user message follows it.",
        "output_config": "Lets a system message change the reasoning effort.",
    },
    "PlainTextSource": {"media_type": "Only plain text can be read.", "data": "The document's text."},
    "DocumentBlockParam": {
        "source": "The document itself.",
        "title": "Put before the document in the prompt.",
        "context": "Put between the title and the document in the prompt.",
    },
    "ThinkingBlockParam": {
        "thinking": "The reasoning of an earlier reply.",
        "signature": "As the earlier reply had it. It is not checked, and holds any reasoning that was omitted.",
    },
    "ToolUseBlockParam": {"id": CALL_ID, "input": BY_NAME["arguments"]},
    "ToolResultBlockParam": {
        "tool_use_id": ANSWERED_CALL,
        "is_error": "The call failed, so the model sees `Error:` before the result.",
        "status": "`failed` is the same as `is_error`.",
    },
    "ToolParam": {
        "input_schema": BY_NAME["parameters"],
        "input_examples": "Examples of the arguments, which become `examples` in the schema.",
        "eager_input_streaming": "Stream the arguments as they come, instead of once they are whole.",
    },
    "ToolChoiceParam": {
        "type": BY_NAME["tool_choice"],
        "name": "The tool to call, if `type` is `tool`.",
        "disable_parallel_tool_use": "Allow at most one call in a reply.",
    },
    "ThinkingConfig": {
        "type": "`enabled` and `adaptive` switch reasoning on, and the others off.",
        "budget_tokens": "Chooses a reasoning effort if none is given. It is not a limit.",
        "display": "`omitted` leaves the reasoning's text out of the reply.",
    },
    "OutputConfig": {"format": "Makes the answer JSON that follows a schema."},
}
