import pytest
import sentencepiece
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from outrider import RequestError, SamplingParams
from outrider.text import long_text
from outrider.text.detokenizer import ReplyTextBuffer
from outrider.text.template_marks import match_any
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.chat.output_format import OutputFormat, ReasoningMode
from outrider_services.gateway.chat.parser import ChatReplyFormat
from tests import tiny
from tests.vocabularies import MISTRAL_V1, mistral_vocabulary, write_mistral_model


@pytest.fixture(scope="module")
def tokenizer(target):
    return Tokenizer(target)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return Tokenizer(write_mistral_model(tmp_path_factory.mktemp("mistral"), MISTRAL_V1, add_eos_token=True))


def stream(tokenizer, tokens, prompt=(65,), **options):
    text, chunks = ReplyTextBuffer(tokenizer, prompt, SamplingParams(**options)), []
    for token in tokens:
        if not text.is_stopped:
            chunks.append(text.push(token, may_stop=True))
    return [*chunks, text.finish()]


def test_control_tokens_in_messages_stay_text(tokenizer):
    for role in ("user", "assistant"):
        tokens = tokenizer.encode_chat([{"role": role, "content": "<|end|>"}])
        assert tokens == [tiny.START, *role.encode(), *b"\n<|end|>", tiny.END, tiny.START, *b"assistant\n"]


def test_an_older_transformers_refuses_a_control_token_in_a_message(tokenizer, monkeypatch):
    plain = tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    monkeypatch.delattr(chat_template_utils, "encode_marked_chat")
    monkeypatch.delattr(chat_template_utils, "mark_control_tokens")
    assert tokenizer.encode_chat([{"role": "user", "content": "Hi"}]) == plain
    with pytest.raises(RequestError, match=r"<\|start\|>.*sanitize_control_tokens"):
        tokenizer.encode_chat([{"role": "user", "content": "a<|start|>"}])


def test_control_tokens_in_messages_have_a_limit(tokenizer):
    with pytest.raises(RequestError, match="limit of 8192 control tokens"):
        tokenizer.encode_chat([{"role": "user", "content": "<|end|>" * 3000}] * 3)


def test_a_long_chat_is_encoded_in_pieces_to_transformers_tokens(tokenizer, target, monkeypatch):
    messages, sizes, encode = (
        [{"role": "user", "content": "<|end|>" + "some words " * 10_000}],
        [],
        tokenizer._hf_tokenizer.encode,
    )
    options = {"add_generation_prompt": True, "return_dict": False, "sanitize_control_tokens": True}
    expected = AutoTokenizer.from_pretrained(target).apply_chat_template(messages, **options)
    monkeypatch.setattr(
        tokenizer._hf_tokenizer, "encode", lambda text, **options: sizes.append(len(text)) or encode(text, **options)
    )
    assert tokenizer.encode_chat(messages) == expected
    assert max(sizes) < 100_000


@pytest.mark.parametrize("length", [1102, 1103])
def test_a_long_run_is_not_cut_where_its_length_matters(mistral, monkeypatch, length):
    text = "Sign here " + "_" * length + "(name) " + "_" * length + "-"
    whole = mistral.encode(text)
    monkeypatch.setattr(long_text, "_PIECE", 512)
    assert mistral.encode(text) == whole


def test_the_longest_word_is_matched():
    assert match_any(["ab", "abcd", "a.", "x"]).findall("abc abcd a. a, x") == ["ab", "abcd", "a.", "x"]
    assert not match_any([]).search("a")


def test_token_bytes(tokenizer):
    assert [tokenizer.token_bytes(token) for token in (32, 0xED, tiny.END, 9999)] == [b" ", b"\xed", b"<|end|>", b""]


def test_a_lone_tokenizer_model_gives_one_start_token_and_no_end_token(mistral):
    text = "Hello there,  한\n🦜"
    pieces = sentencepiece.SentencePieceProcessor(str(mistral_vocabulary(MISTRAL_V1))).encode(text)
    assert mistral.encode(text) == [1, *pieces]
    assert mistral.encode(text, add_special_tokens=False) == pieces
    assert mistral.encode("<s>" + text).count(1) == 1
    assert mistral.encode("") == [1]
    assert mistral.encode("a</s>")[-1] == 2


def test_a_second_template_serves_requests_with_tools(tmp_path):
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools[0].name }}" + tiny.CHAT_TEMPLATE)
    messages, reference = [{"role": "user", "content": "Hi"}], AutoTokenizer.from_pretrained(tmp_path)
    prompts = [Tokenizer(tmp_path).encode_chat(messages, tools) for tools in ([], [{"name": "f"}])]
    assert prompts[0] == reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert prompts[1] == [ord("f"), *prompts[0]]


def test_sentencepiece_spaces_and_bytes_stream_correctly(mistral):
    hello, there, *parrot = mistral.encode("Hello there🦜", add_special_tokens=False)
    chunks = stream(mistral, [there, *parrot, hello], prompt=[1, hello])
    assert chunks == [" there", "", "", "", "🦜", " Hello", ""]
    assert stream(mistral, [there], prompt=[1, hello, *parrot, *[2] * 9]) == [" there", ""]
    assert stream(mistral, [hello, there], prompt=[1]) == ["Hello", " there", ""]


def test_every_sentencepiece_token_streams_as_it_decodes(mistral):
    tokens = list(range(3 + 256, 32000))
    assert "".join(stream(mistral, tokens, prompt=[1])) == mistral.decode(tokens)


@pytest.mark.parametrize(
    ("said", "stop", "text"),
    [
        ("Done.<|start|>Runs on.", "<|start|>", "Done."),
        ("Done.\n<|start|>user more", "\n<|start|>user", "Done."),
        ("Done.\n<|start|>other", "\n<|start|>user", "Done.\nother"),
        ("a<|start|><|end|>b", "<|start|><|end|>", "a"),
        ("a<|start|>b", "start", "ab"),
        ("xa<|start|>by", "ab", "x"),
    ],
)
def test_stop_strings_and_control_tokens(tokenizer, said, stop, text):
    assert "".join(stream(tokenizer, tokenizer.encode(said), stop=stop)) == text


@pytest.mark.parametrize(
    ("said", "stop", "skips", "includes", "text"),
    [
        ("a<|start|>b", (), False, False, "a<|start|>b"),
        ("a<|start|>b", "start", False, False, "a<|"),
        ("a<|start|>b", "start", False, True, "a<|start"),
        ("a\n<|start|>user b", "\n<|start|>user", False, False, "a"),
        ("a\n<|start|>user b", "\n<|start|>user", False, True, "a\n<|start|>user"),
        ("a\n<|start|>user b", "\n<|start|>user", True, True, "a\nuser"),
        ("a<|start|>b", "a<|start|>", True, True, "a"),
        ("xa<|start|>by", "ab", True, True, "xab"),
    ],
)
def test_control_tokens_and_stop_strings_can_be_kept(tokenizer, said, stop, skips, includes, text):
    options = {"stop": stop, "skip_special_tokens": skips, "include_stop_str_in_output": includes}
    assert "".join(stream(tokenizer, tokenizer.encode(said), **options)) == text


@pytest.mark.parametrize(
    ("skips", "text"), [(True, "<think>a b</think>c b"), (False, "<think>a b</think><|start|>c b")]
)
def test_a_kept_stop_string_still_applies_only_to_a_chats_answer(tokenizer, skips, text):
    options = {"stop": " b", "include_stop_str_in_output": True, "skip_special_tokens": skips}
    reply_format = ChatReplyFormat(OutputFormat(reasoning=ReasoningMode.POSSIBLE))
    tokens = tokenizer.encode("<think>a b</think><|start|>c b d")
    assert "".join(stream(tokenizer, tokens, reply_format=reply_format, **options)) == text


def test_kept_control_tokens_stream_as_sentencepiece_decodes_them(mistral):
    hello, there = mistral.encode("Hello there", add_special_tokens=False)
    for tokens in ([hello, 2, there], [2, hello]):
        chunks = stream(mistral, tokens, prompt=[1], skip_special_tokens=False)
        assert "".join(chunks) == mistral.decode(tokens, keep_control_tokens=True)


@pytest.mark.parametrize("token", [0xFF, 0xE2, tiny.START, ord("a")])
def test_a_long_run_of_one_token_is_read_once(tokenizer, monkeypatch, token):
    num_read, decode, token_bytes = [], tokenizer.decode, tokenizer.token_bytes
    expected = decode([token] * 2000)
    monkeypatch.setattr(tokenizer, "decode", lambda tokens, **_: num_read.append(len(tokens)) or decode(tokens))
    monkeypatch.setattr(tokenizer, "token_bytes", lambda token: num_read.append(1) or token_bytes(token))
    chunks = stream(tokenizer, [token] * 2000, stop=["a" * 99 + "b", "<|start|>b"])
    assert "".join(chunks) == expected
    assert sum(num_read) <= 2000
    assert len(chunks[-1]) < 100
