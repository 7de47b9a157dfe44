"""A GGUF file's vocabulary as transformers' tokenizer.json and tokenizer_config.json."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.model_files.gguf.end_tokens import find_end_tokens
from outrider.model_files.gguf.metadata import Metadata
from outrider.model_files.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

_KEY = "tokenizer.ggml."
TOKENS, TYPES, MERGES, SCORES = (_KEY + name for name in ("tokens", "token_type", "merges", "scores"))
MODEL, PRE = _KEY + "model", _KEY + "pre"
_TEMPLATE = "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' name, and GGUF's
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file does not say
_KEEP_SPACES_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")  # its other added tokens swallow the white space after them
# Converters fill the embedding's spare rows with these. Ollama's numbers them from 0, and calls them user-defined.
_FILLER = re.compile(r"\[PAD\d+\]")
_SPACE = "\u2581"


class Vocabulary:
    """Creating one checks all that can be checked without decoding every token."""

    def __init__(self, metadata: Metadata, vocab_size: int) -> None:
        self._metadata = metadata
        self._architecture = metadata.get("general.architecture", str)
        self._pre = _find_pre_tokenizer(metadata)  # None for SentencePiece
        self._is_gemma4 = metadata.get(MODEL, str) == "gemma4"  # SentencePiece's pieces, with their merges listed
        self._pieces = metadata.strings(TOKENS)
        if not 0 < len(self._pieces) <= vocab_size:
            raise metadata.invalid(TOKENS, f"has {len(self._pieces)} tokens, but the embedding has {vocab_size} rows")
        self._types = metadata.numbers(TYPES, len(self._pieces))
        self.ids = {name: self._find_id(name) for name in (*_SPECIAL_TOKENS.values(), "eot", "eom")}
        self._adds_bos = metadata.get(_KEY + "add_bos_token", bool, self._pre is None or self._pre.adds_bos)
        self._adds_bos |= self._is_gemma4  # as in llama.cpp, since early files say that it does not
        self._added = self._find_added()

    @property
    def end_tokens(self) -> list[int]:
        named = find_end_tokens({token: self._pieces[token] for token in self._added})
        stated = [token for name in ("eos", "eot", "eom") if (token := self.ids[name]) is not None]
        return list(dict.fromkeys([*stated, *named]))

    def build_settings(self) -> dict[str, Any]:
        """The content of tokenizer_config.json."""
        ids = {f"{role}_token": self.ids[name] for role, name in _SPECIAL_TOKENS.items()}
        # transformers would make a control token of an ordinary one that had such a role.
        settings: dict[str, Any] = {role: self._pieces[token] for role, token in ids.items() if token in self._added}
        keys = [key for key in self._metadata.values if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")]
        templates = {key[len(_TEMPLATE) + 1 :] or "default": self._read_template(key) for key in keys}
        if templates:
            listed = [{"name": name, "template": source} for name, source in templates.items()]
            settings["chat_template"] = templates["default"] if keys == [_TEMPLATE] else listed
        return settings | {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}

    def build_tokenizer(self) -> dict[str, Any]:
        """The content of tokenizer.json."""
        pieces, spaces = self._decode(TOKENS), set()
        if self._pre is None and self._architecture.startswith("gemma"):  # the converter respells its runs of spaces
            spaces = {token for token in self._added if not pieces[token].strip(" ")}
            pieces = [_SPACE * len(piece) if token in spaces else piece for token, piece in enumerate(pieces)]
        used = [(piece, token) for token, piece in enumerate(pieces) if self._is_used(token, piece)]
        if len(ids := dict(used)) < len(used):
            twice = next(piece for piece, token in used if ids[piece] != token)
            raise self._metadata.invalid(TOKENS, f"has {twice!r:.100} twice")
        flags = dict.fromkeys(("single_word", "lstrip"), False)
        is_phi3 = self._pre is None and self._architecture == "phi3"
        added = [
            {"id": token, "content": pieces[token], **flags, "special": kind != _USER_DEFINED}
            | {"normalized": token in spaces, "rstrip": is_phi3 and pieces[token] not in _KEEP_SPACES_IN_PHI3}
            for token, kind in self._added.items()
        ]
        content = self._describe_byte_level(self._pre, ids) if self._pre else self._describe_sentencepiece(ids)
        content["model"] |= {"type": "BPE", "vocab": ids}
        return {"version": "1.0", "added_tokens": added, **content, "post_processor": self._describe_start()}

    def _find_added(self) -> dict[int, int]:
        """The type of each token that is matched whole. Older files do not mark the start and end as control tokens."""
        added = {token: kind for token, kind in enumerate(self._types) if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)}
        ends = find_end_tokens({token: self._pieces[token] for token in added})
        roles = self.ids["eos"], self.ids["bos"] if self._adds_bos else None
        added |= {token: _CONTROL for token in (*ends, *roles) if token is not None}
        return {token: kind for token, kind in sorted(added.items()) if self._is_used(token, self._pieces[token])}

    def _is_used(self, token: int, piece: str) -> bool:
        """Whether the original vocabulary has the token."""
        return bool(piece) and (self._types[token] in (_NORMAL, _CONTROL) or not _FILLER.fullmatch(piece))

    def _read_template(self, key: str) -> str:
        """llama.cpp gives a chat prompt its start token too, so unsloth takes that out of the templates it exports."""
        source, token = self._metadata.get(key, str), self.ids["bos"]
        if not (source and self._adds_bos) or token is None or "bos_token" in source or self._pieces[token] in source:
            return source
        return "{{ bos_token }}" + source

    def _read_merges(self, ids: Mapping[str, int]) -> list[str]:
        for merge in (merges := self._decode(MERGES)):
            if merge.replace(" ", "", 1) not in ids:  # the tokenizers library can panic at this
                raise self._metadata.invalid(MERGES, f"has {merge!r:.100}, which makes no token")
        return merges

    def _describe_byte_level(self, pre: PreTokenizer, ids: Mapping[str, int]) -> dict[str, Any]:
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in pre.patterns
        ]
        return {
            "normalizer": {"type": "NFC"} if self._metadata.get(_KEY + "normalizer.nfc", bool, pre.is_nfc) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "decoder": byte_level,
            "model": {"ignore_merges": pre.ignore_merges, "merges": self._read_merges(ids)},
        }

    def _describe_sentencepiece(self, ids: Mapping[str, int]) -> dict[str, Any]:
        """As in SentencePiece and llama.cpp, the text after each control token gets a leading space too."""
        has_prefix = not self._is_gemma4 and self._metadata.get(_KEY + "add_space_prefix", bool, True)
        normalizers = [{"type": "Prepend", "prepend": _SPACE}] * has_prefix + [_replace(" ", _SPACE)]
        decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
        if self._is_gemma4:
            merges: Sequence[object] = self._read_merges(ids)
        else:
            normal = {piece: token for piece, token in ids.items() if self._types[token] == _NORMAL}
            merges = _derive_merges(normal, self._metadata.numbers(SCORES, len(self._pieces)))
        unknown_piece = None if (unknown := self.ids["unknown"]) is None else self._pieces[unknown]
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"unk_token": unknown_piece, "fuse_unk": True, "byte_fallback": True, "merges": merges},
        }

    def _describe_start(self) -> dict[str, Any]:
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        start, special = [], {}
        if self._adds_bos and (token := self.ids["bos"]) is not None:
            piece = self._pieces[token]
            start = [{"SpecialToken": {"id": piece, "type_id": 0}}]
            special = {piece: {"id": piece, "ids": [token], "tokens": [piece]}}
        templates = {"single": [*start, first], "pair": [*start, first, *start, second]}
        return {"type": "TemplateProcessing", **templates, "special_tokens": special}

    def _find_id(self, name: str) -> int | None:
        if (token := self._metadata.find(key := f"{_KEY}{name}_token_id", int)) is None:
            token = None if self._pre or self._is_gemma4 else _SENTENCEPIECE_IDS.get(name)
        if token is None or 0 <= token < len(self._pieces):
            return token
        if name in ("bos", "eos"):
            raise self._metadata.invalid(key, f"is {token}, but there are {len(self._pieces)} tokens")
        return None  # converters have written -1 for a token that the model lacks

    def _decode(self, key: str) -> list[str]:
        try:
            return list(self._metadata.strings(key))
        except UnicodeDecodeError as error:
            raise self._metadata.invalid(key, f"has {error.object!r:.100}, which is not UTF-8") from error


def _find_pre_tokenizer(metadata: Metadata) -> PreTokenizer | None:
    if (kind := metadata.get(MODEL, str)) in ("llama", "gemma4"):
        return None
    if kind != "gpt2":
        raise metadata.unsupported(f"the tokenizer {kind!r} ({MODEL})")
    if (name := metadata.get(PRE, str, "default")) == "default":
        raise metadata.invalid(PRE, "names no pre-tokenizer; convert the model again with a current llama.cpp")
    if name not in PRE_TOKENIZERS:
        raise metadata.unsupported(f"the pre-tokenizer {name!r} ({PRE})")
    return PRE_TOKENIZERS[name]


def _derive_merges(ids: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the best score, and of equals the leftmost.

    Runs of spaces share one score, and preferring the longer left side makes them grow from the left.
    """
    if len({scores[token] for token in ids.values()}) == 1:  # a tokenizer.json had no scores, only an order
        scores = range(0, -len(scores), -1)
    ranked = sorted(
        (-scores[token], -cut, piece[:cut], piece[cut:])
        for piece, token in ids.items()
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    )
    return [(left, right) for *_, left, right in ranked]


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
