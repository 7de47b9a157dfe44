import json
import re

import pytest

from outrider_services.tools.bench.workload import read_workload
from outrider_services.tools.errors import CommandError

TEXT = '{"category": "a", "prompt": "café\u2028au lait"}\n\n  \n{"prompt": "b", "max_completion_tokens": 9.0}\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_any_line_ending_read_the_same(tmp_path, encoding, newline):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert [(row.line, row.category, row.fields) for row in read_workload(path)] == [
        (1, "a", {"prompt": "café\u2028au lait"}),
        (4, None, {"prompt": "b", "max_tokens": 9}),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'["a"]', "expected an object"),
        (b'{"text": "a"}', 'either "messages" or "prompt"'),
        (b'{"prompt": "a", "messages": []}', 'either "messages" or "prompt"'),
        (b'{"messages": ["a"]}', '"role" and "content"'),
        (b'{"prompt": ["a", "b"]}', "must be a string"),
        (b'{"prompt": "a", "max_tokens": "9"}', 'whole number, not "9"'),
        (b'{"prompt": "a", "n": 2}', '"n" must be 1'),
        (b'{"prompt": "caf\xe9"}', "save it as UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(b'{"prompt": "fine"}\n\n' + line)
    with pytest.raises(CommandError, match=f"rows.jsonl, line 3: .*{re.escape(cause)}"):
        read_workload(path)


def test_skip_applies_before_limit(workload):
    assert [row.line for row in read_workload(workload, skip=10, limit=3)] == [11, 12, 13]


def test_the_built_in_workload_has_32_different_chats():
    assert len({str(row.fields["messages"]) for row in read_workload(None)}) == 32


CHATS = [{"messages": [{"role": "user", "content": text}]} for text in ("[INST] café", "{name}, 1")]


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("plain.txt", "\n[INST] café\n\n{name}, 1 \n", [2, 4]),
        ("prompts", "[INST] café\n{name}, 1", [1, 2]),
        ("rows.txt", "\n".join(map(json.dumps, CHATS)), [1, 2]),
        ("array.json", json.dumps(CHATS), [1, 1]),
        ("array.jsonl", "\n" + json.dumps(CHATS, indent=2), [3, 11]),
        ("strings.json", '[\n"[INST] café",\n\n"{name}, 1"]', [2, 4]),
    ],
)
def test_text_and_arrays_read_the_same_as_jsonl(tmp_path, name, content, lines):
    (tmp_path / name).write_bytes(content.replace("\n", "\r\n").encode("utf-8-sig"))
    assert [(row.line, row.fields) for row in read_workload(tmp_path / name)] == list(zip(lines, CHATS, strict=True))


@pytest.mark.parametrize("bad", ['{"text": "a"}', '{"prompt" "a"}', "7"])
def test_a_bad_item_of_an_array_is_named_by_its_line(tmp_path, bad):
    (tmp_path / "rows.json").write_text(f'[\n  {{"prompt": "a"}},\n  {bad},\n  "b"\n]')
    with pytest.raises(CommandError, match=r"rows\.json, line 3: "):
        read_workload(tmp_path / "rows.json")
