import re

import pytest

from outrider_services.bench.errors import BenchError
from outrider_services.bench.workload import read_workload

TEXT = '{"category": "a", "prompt": "café\u2028au lait"}\n\n  \n{"prompt": "b", "max_completion_tokens": 9.0}\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_and_line_ending_reads_the_same(tmp_path, encoding, newline):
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
        (b'{"prompt": "caf\xe9"}', "save the file as UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(b'{"prompt": "fine"}\n\n' + line)
    with pytest.raises(BenchError, match=f"rows.jsonl, line 3: .*{re.escape(cause)}"):
        read_workload(path)


def test_skip_applies_before_limit(workload):
    assert [row.line for row in read_workload(workload, skip=10, limit=3)] == [11, 12, 13]


def test_the_built_in_workload_has_32_different_chats():
    assert len({str(row.fields["messages"]) for row in read_workload(None)}) == 32
