"""Tiny random checkpoints, written as the hub stores real ones."""

import copy
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

# Ids 0 to 255 are the bytes themselves, so any text can be written as a list of ids.
WORDS = ["the", "ing", "STOP", "a.b"]
START, END, SECOND_END = range(256 + len(WORDS), 259 + len(WORDS))
VOCAB_SIZE = SECOND_END + 1
# Settings at which these families differ from Llama in every way that they can.
GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 0.4, "residual_multiplier": 0.22, "logits_scaling": 3.0}
SMOLLM3 = {"num_hidden_layers": 4, "no_rope_layer_interval": 2, "pad_token_id": None}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_tokenizer(folder, swap=None):
    pieces = [bytes_to_unicode()[byte] for byte in range(256)] + WORDS
    if swap:
        pieces[swap[0]], pieces[swap[1]] = pieces[swap[1]], pieces[swap[0]]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|second_end|>"])
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=CHAT_TEMPLATE)
    fast.save_pretrained(folder)


def build_config(family="llama", **overrides):
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,  # large enough that the next token depends on the whole context
        "bos_token_id": START,
        "eos_token_id": [END, SECOND_END],
    }
    return AutoConfig.for_model(family, **copy.deepcopy(settings | overrides))


def build_model(family="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    return vary_vectors(AutoModelForCausalLM.from_config(build_config(family, **overrides)))


def vary_vectors(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start as constants, which would hide mistakes
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save(model, folder, dtype=torch.bfloat16, swap=None, **options):
    model.to(dtype).save_pretrained(folder, **options)
    write_tokenizer(folder, swap)
    return folder


def write_checkpoint(folder, family="llama", seed=0, **overrides):
    return save(build_model(family, seed, **overrides), folder)


def edit_config(folder, **changes):
    """A value of ... removes its key."""
    content = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))
