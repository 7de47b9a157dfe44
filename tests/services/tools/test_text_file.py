import pytest

from outrider.errors import StartupError
from outrider_services.tools.text_file import read_text_file

TEXT = "name: café\n\n\U0001f600 \u0a0d\u2028x\nlast"  # in UTF-16, U+0A0D has the bytes of CR and LF


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        (tmp_path / "file").write_bytes(content)
        return read_text_file(tmp_path / "file", 1 << 10)

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_marked_file_gives_its_text_with_any_line_ending_and_wherever_a_piece_ends(read, monkeypatch, encoding):
    for size in (1, 2, 3, 5, 1000):
        monkeypatch.setattr("outrider_services.tools.text_file.PIECE", size)
        for newline in ("\n", "\r\n", "\r"):
            assert read(f"\ufeff{TEXT}\n".replace("\n", newline).encode(encoding)) == f"{TEXT}\n"


@pytest.mark.parametrize("text", ["", "a", TEXT])
def test_a_file_with_no_mark_is_utf_8(read, text):
    assert read(text.encode()) == text


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("\ufeff日本\n".encode("utf-32-le"), 1),  # whose mark starts as UTF-16's does
        ("\ufeffa\n".encode("utf-32-be"), 1),
        ("a\n".encode("utf-16-le"), 1),
        ("a\n".encode("utf-16-be"), 1),
        ("a\rb\rcafé".encode("cp1252"), 3),
        ("a\r\n日本\r\n".encode("shift_jis"), 2),
        ("\u0a0d\nb".encode("utf-16")[:-1], 2),
        (b"a\n" + "b\r\n".encode("utf-16-le"), 2),  # as PowerShell's >> appends
    ],
)
def test_other_encodings_are_refused_with_their_line(read, content, line):
    with pytest.raises(StartupError, match=f"file, line {line}: .*; save it as UTF-8$"):
        read(content)


def test_the_limit_is_named(read):
    assert len(read(b"a" * 1024)) == 1024
    with pytest.raises(StartupError, match="file is larger than the limit of 1 KiB"):
        read(b"a" * 1025)
