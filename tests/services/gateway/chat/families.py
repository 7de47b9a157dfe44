"""The formats of the families after Llama: a vocabulary for each, and what its model would write."""

from transformers import AutoTokenizer

from tests import tiny
from tests.services.gateway.chat import templates

_HARMONY = ["<|channel|>", "<|constrain|>", "<|message|>", "<|return|>", "<|call|>"]
_GEMMA = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
# The template, the special tokens, and the other added tokens.
FAMILIES = {
    "harmony": (templates.HARMONY, _HARMONY, []),
    "xml": (templates.XML, [], ["<think>", "</think>", "<tool_call>", "</tool_call>"]),
    "gemma": (templates.GEMMA, [*_GEMMA, "<|tool_response>", "<tool_response|>"], []),
    "granite": (templates.GRANITE, ["<|tool_call|>", "<|start_of_role|>"], []),
    "phi": (templates.PHI, [], ["<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"]),
    "ministral": (templates.MINISTRAL, ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"], []),
}
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"


def write_family_tokenizer(folder, family):
    """Its end token is <|end|>, as in some GGUF files of gpt-oss, and no file lists any that the family adds."""
    template, special, plain = FAMILIES[family]
    tiny.write_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=template, bos_token="<|start|>")
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(plain)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def write_family_model(folder, family):
    size = write_family_tokenizer(folder, family)
    tiny.build_model(vocab_size=size, num_hidden_layers=1, max_position_embeddings=2048).save_pretrained(folder)
    return folder


def harmony_call(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


def xml_call(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def gemma_call(name, arguments):
    """A single quote in `arguments` stands for Gemma's own."""
    return f"<|tool_call>call:{name}{arguments}<tool_call|>".replace("'", '<|"|>')
