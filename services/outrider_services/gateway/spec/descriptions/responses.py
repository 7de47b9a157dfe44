"""The fields of the Responses API."""

from outrider_services.gateway.spec.descriptions.shared import ANSWERED_CALL, CALL_ID, FORMAT_LABELS

_NAMESPACE = {"namespace": "The namespace that holds the tool, if one does."}

BY_CLASS = {
    "ResponseBody": {
        "input": "The user's text, or a conversation's items. It is required if no other field gives a message.",
        "instructions": "The first system message. It is not carried over from an earlier response.",
        "previous_response_id": "Puts that stored response's input and output before `input`.",
        "reasoning": "How much the model reasons, and where the response shows it.",
        "text": "The form of the answer.",
        "include": "`reasoning.encrypted_content` adds the reasoning in the form that stateless clients send back.",
        "max_output_tokens": "The most tokens to generate. It is lowered to fit the context.",
        "metadata": "The caller's own labels, which the response repeats.",
    },
    "ReasoningOptions": {
        "summary": "Unless it is `none`, the whole reasoning is the item's `summary` instead of its `content`.",
        "generate_summary": "The older name of `summary`.",
    },
    "TextOptions": {"format": "Plain text, any JSON object, or JSON that follows a schema."},
    "TextFormat": FORMAT_LABELS,
    "_Item": {"id": "The id that an earlier response gave the item."},
    "ReasoningItem": {
        "summary": "Read as the reasoning if the item has no other.",
        "encrypted_content": "The reasoning as an earlier response encoded it. It is read if `content` is empty.",
    },
    "_CallItem": {"call_id": CALL_ID, **_NAMESPACE},
    "CustomCallItem": {"input": "The text that the tool was called with."},
    "CallOutputItem": {"call_id": ANSWERED_CALL, "output": "What the tool returned."},
    "ItemReference": {"id": "The id of an item of a stored response."},
    "CustomTool": {"format": "The form of the tool's input."},
    "CustomFormat": {
        "syntax": "The language of `definition`.",
        "definition": "A grammar, which is shown to the model but not enforced.",
    },
    "WebSearchTool": {"type": "A hosted tool. It is left out of the prompt, so the model never calls it."},
    "NamespaceTool": {"name": "Each of the namespace's tools becomes the function `NAMESPACE.NAME`."},
    "ChosenTool": _NAMESPACE,
}
