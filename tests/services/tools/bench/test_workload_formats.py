"""Tables, ShareGPT and batch files, and files that are large or not workloads at all."""

import gzip
import json
import os
import re
import threading
import tracemalloc

import pytest

from outrider_services.tools.bench.workload import read_workload
from outrider_services.tools.errors import CommandError

PROMPTS = ['Say "café", twice;\nthen stop.', "Why?"]
QUOTED = '"Say ""café"", twice;\nthen stop."'


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def sharegpt(*turns, **fields):
    return {"id": "x", "conversations": [{"from": speaker, "value": value} for speaker, value in turns], **fields}


def batched(body, url="/v1/chat/completions"):
    return {"custom_id": "a", "method": "POST", "url": url, "body": body}


def jsonl(values, **options):
    return "".join(json.dumps(value, **options) + "\n" for value in values)


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_workload(tmp_path / name, **options)

    return write_and_read


SHAREGPT = [sharegpt(("human", prompt), ("gpt", "No.")) for prompt in PROMPTS]
FILES = {
    "headless.csv": (f"sep=,\n{QUOTED}\nWhy?\n", [2, 4]),
    "one.csv": (f"prompt\n{QUOTED}\nWhy?\n", [2, 4]),
    "pandas.csv": (f",prompt,answer\n0,{QUOTED},a\n1,Why?,b", [2, 4]),
    "excel.CSV": (f"sep=;\nExport;;\n\nID;Question;\n1;{QUOTED};\n;;\n2;Why?;\n", [5, 8]),
    "joined.tsv": (f"id\tprompt\n1\t{QUOTED}\n\ufeffid\tprompt\n2\tWhy?\n", [2, 5]),
    "table.txt": (f"id, Prompt\n1, {QUOTED}\n2, Why?\n", [2, 4]),
    "sharegpt.json": (json.dumps(SHAREGPT), [1, 1]),
    "sharegpt.txt": (jsonl(SHAREGPT), [1, 2]),
    "jq.json": (jsonl(SHAREGPT, indent=1), [1, 14]),
    "batch.jsonl": (jsonl(batched({"model": "m", "messages": chat(("user", one))}) for one in PROMPTS), [1, 2]),
    "tuning.jsonl": (jsonl({"messages": chat(("user", one), ("assistant", "No."))} for one in PROMPTS), [1, 2]),
}


@pytest.mark.parametrize(("encoding", "is_packed"), [("utf-8-sig", False), ("utf-16", True)])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_two_requests(read, name, encoding, is_packed):
    text, lines = FILES[name]
    content = text.replace("\n", "\r\n").encode(encoding)
    rows = read(f"{name}.gz", gzip.compress(content)) if is_packed else read(name, content)
    assert [row.fields for row in rows] == [{"messages": chat(("user", prompt))} for prompt in PROMPTS]
    assert [row.line for row in rows] == lines


def test_a_table_gives_its_other_columns(read):
    first, second = read(
        "a.csv", "Category;System prompt;prompt;Max tokens;temperature\nsql;Be brief;a, b;9E+00;0,7\n;;c;;NA"
    )
    messages = chat(("system", "Be brief"), ("user", "a, b"))
    assert (first.category, first.fields) == ("sql", {"messages": messages, "max_tokens": 9, "temperature": 0.7})
    assert (second.category, second.fields) == (None, {"messages": chat(("user", "c"))})
    cell = json.dumps(messages).replace('"', '""')
    assert read("b.csv", f'messages\n"{cell}"')[0].fields == {"messages": messages}
    assert read("c.csv", "prompt\nWell, why; how?")[0].fields == {"messages": chat(("user", "Well, why; how?"))}


def test_a_lone_column_needs_no_header_if_it_starts_with_a_sentence(read, capsys):
    prompts = ["Well, is 1,000 a lot?", "Why"]
    assert [row.fields["messages"][0]["content"] for row in read("a.csv", "\n".join(prompts))] == prompts
    assert "a.csv, line 1: read as a prompt" in capsys.readouterr().err


def test_a_last_answer_stays_only_if_the_server_is_asked_to_continue_it(read, capsys):
    answered = {"messages": chat(("user", "a"), ("assistant", "b"))}
    content = jsonl([answered, answered | {"continue_final_message": True}])
    assert [len(row.fields["messages"]) for row in read("a.jsonl", content)] == [1, 2]
    assert "line 1: the chat's last answer is left out" in capsys.readouterr().err
    assert [len(row.fields["messages"]) for row in read("a.jsonl", content, is_timed=False)] == [1, 1]


def test_only_wanted_rows_count_towards_the_limit(read):
    assert [row.line for row in read("a.txt", "a\n" * 9, limit=2, is_wanted=lambda row: row.line % 3 == 0)] == [3, 6]


def test_a_conversation_runs_from_the_users_first_turn_to_the_last(read, capsys):
    long = sharegpt(("gpt", "cut"), ("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d"), system="s")
    with_call = sharegpt(("human", "a"), ("function_call", "{}"), ("observation", "1"), ("gpt", "b"), ("human", "c"))
    rows = read("a.jsonl", jsonl([long, sharegpt(), with_call, sharegpt(("gpt", "alone"))]))
    assert [row.fields["messages"] for row in rows] == [
        chat(("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c")),
        chat(("user", "a")),
    ]
    assert "a.jsonl, line 2 and 1 more: left out" in capsys.readouterr().err


@pytest.mark.parametrize("first", ["Hello, world", "Read this text, then the question", '["a", "b"] sorted is what?'])
def test_prompts_that_resemble_another_format_stay_plain(read, first):
    assert [row.fields["messages"][0]["content"] for row in read("a.txt", f"{first}\nNo, why?")] == [first, "No, why?"]


REFUSED = {
    "foreign.csv": ("Frage des Kunden\nWarum?", 'line 1: the header .* name that column "prompt"'),
    "heading.csv": ("What our customers asked in May\nQuestion\nWhy?", "line 1: the header"),
    "numbered.csv": ("1,Why is it so?\n2,And how?", "line 1: the header"),
    "spaced.csv": ("1, Why is it so?\n2, And how?", "line 1: the header"),
    "titled.csv": ("What our customers asked in May\nid;frage\n1;Warum?", "line 1: the header"),
    "labelled.csv": ("question,Why?\nquestion,How?", "line 2: .* add a header"),
    "unknown.txt": ("id,frage\n1,Warum?", "line 1: the header 'id,frage'"),
    "alpaca.csv": ("instruction,input\na,b", 'line 1: "instruction" and "input" could each'),
    "turns.csv": ("role,content\nuser,a\nassistant,b", "line 1: its rows are single messages"),
    "comma.csv": ("id,prompt\n1,a\n2,Well, why?", "line 3: the header has 2 cells, and this row 3; put a cell in"),
    "break.csv": ("prompt,id\na\nb,1", "line 2: the header has 2 cells, and this row 1"),
    "quote.csv": ('prompt\na\n"b\nc', "line 3: a cell's quotes do not match"),
    "gap.csv": ("id,prompt\n1,", 'line 2: its "prompt" is empty'),
    "thousand.csv": ("prompt;max_tokens\na;1.000", "line 2: \"max_tokens\" is '1.000'"),
    "speaker.jsonl": (jsonl([sharegpt(("narrator", "a"))]), 'line 1: .* not "narrator"'),
    "embed.jsonl": (jsonl([batched({"input": "a"}, "/v1/embeddings")]), 'line 1: .* not "/v1/embeddings"'),
    "wrapped.json": ('{\n"data": ["a"]}', r'line 1: .* its fields are \["data"\]'),
    "python.txt": ("{'prompt': 'a'}", "line 1: not JSON"),
    "cut.json": ('[\n"a",\n"b"', "line 3: .* ends before its"),
    "deep.jsonl": ('"a"\n' + '{"a":' * 100_000, "line 2: nested deeper than the limit of 100"),
    "nested.jsonl": ('{"prompt": "a", "b": ' + "[" * 500 + "]" * 500 + "}", "line 1: nested deeper"),
    "deep.csv": ("messages\n" + "[" * 100_000, "line 2: nested deeper"),
    "digits.json": ('[{"prompt": "a", "seed": ' + "9" * 5000 + "}]", "line 1: .* limit of 100 digits"),
    "digits.csv": ("prompt,max_tokens\na," + "9" * 5000, "line 2: .* write a plain number"),
    "wide.txt": ("a\n".encode("utf-32"), "line 1: .* save it as UTF-8"),
    "unmarked.txt": ("a\n".encode("utf-16-le"), "line 1: .* save it as UTF-8"),
    "late.txt": (b"a\n" * 20_000 + b"caf\xe9", "line 20001: .* save it as UTF-8"),
    "short.jsonl.gz": (gzip.compress(b'"a"\n' * 99)[:-9], "damaged or cut short"),
    "a.parquet": (b"PAR1\x15\x04", "is a Parquet file"),
    "a.xlsx": (b"PK\x03\x04\x14", "is a spreadsheet"),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    "a.yaml": ("- prompt: a", "are not read"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_for_certain_gets_one_line_with_the_cause(read, name):
    content, cause = REFUSED[name]
    with pytest.raises(CommandError, match=f"{re.escape(name)}.*{cause}") as caught:
        read(name, content)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 400


@pytest.mark.parametrize(("name", "start"), [("a.txt", ""), ("a.json", '["'), ("a.csv", 'prompt\n"')])
def test_an_endless_row_is_refused_at_its_limit(read, name, start):
    with pytest.raises(CommandError, match="limit of 8 MiB"):
        read(name, start + "a" * (9 << 20))


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [("a.jsonl", "", '{"prompt": "a"}\n'), ("a.json", "[", '"a",'), ("a.csv", "prompt\n", "a\n"), ("a.txt", "", "a\n")],
)
def test_of_3_gb_only_the_wanted_rows_are_read(tmp_path, name, start, row):
    (path := tmp_path / name).write_text(start + row * 50_000)
    os.truncate(path, 3 << 30)
    tracemalloc.start()
    try:
        assert len(read_workload(path, skip=2, limit=3)) == 3
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(CommandError, match=f"{name} is larger than the limit of 256 MiB; give --limit"):
        read_workload(path)


def test_a_small_gzip_file_cannot_unpack_past_the_limit(read, monkeypatch):
    monkeypatch.setattr("outrider_services.tools.bench.workload.text._MAX_READ", 1 << 20)
    with pytest.raises(CommandError, match="past the limit of 1 MiB"):
        read("a.json.gz", gzip.compress(b"[" + b" " * (2 << 20)), limit=1)


def test_values_are_whole_wherever_a_piece_of_the_file_ends(read, monkeypatch):
    values = [{"prompt": f"é\U0001f600 {index}", "echo": False, "top_p": -1.5e-3} for index in range(20)]
    for size in range(1, 40):
        monkeypatch.setattr("outrider_services.tools.text_file.PIECE", size)
        assert [row.fields for row in read("a.json", json.dumps(values))] == values


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_text, args=["id,prompt\n1,a\n"], daemon=True).start()
    assert [row.line for row in read_workload(path)] == [2]
