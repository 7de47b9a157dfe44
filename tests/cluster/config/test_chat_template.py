import pytest

from outrider.errors import StartupError
from outrider_cluster.config.chat_template import read_chat_template


@pytest.mark.parametrize(
    "tags", ["{%generation%}{%endgeneration%}", "{%-\tgeneration-%}{{ a.generation }}{%endgeneration%}"]
)
def test_the_generation_tag_in_any_spelling(tmp_path, tags):
    (path := tmp_path / "template.jinja").write_text("{{ messages }}" + tags)
    assert read_chat_template(path).endswith(tags)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_as_windows_saves_it(tmp_path, encoding):
    (path := tmp_path / "template.jinja").write_text("é\n{{ messages }}", encoding=encoding, newline="\r\n")
    assert read_chat_template(path) == "é\n{{ messages }}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        pytest.param("{{" + "(" * 5000 + "1" + ")" * 5000 + "}}", "nested deeper than the limit", id="brackets"),
        pytest.param("{% if a %}" * 3000 + "{% endif %}" * 3000, "nested deeper than the limit", id="conditions"),
        pytest.param("{% if a %}" * 110 + "{% endif %}" * 110, "nested deeper than the limit", id="indentation"),
        pytest.param("{% for a in b %}" * 25 + "{% endfor %}" * 25, "limit of 20 loops", id="loops"),
        pytest.param("{{" + "9" * 5000 + "}}", "limit of 4300 digits", id="number"),
        pytest.param("{% " + "a" * 5000 + " %}", "line 1: Encountered unknown tag", id="tag"),
        pytest.param("{% generation %}{% endif %}", "line 1", id="unclosed"),
        pytest.param(None, "limit of 256 KiB", id="3 GB"),
    ],
)
def test_a_bad_template_gets_one_line(tmp_path, source, cause):
    with (path := tmp_path / "template.jinja").open("w") as file:
        file.write("{{ messages }}" + source) if source else file.truncate(3 << 30)
    with pytest.raises(StartupError, match=cause) as refusal:
        read_chat_template(path)
    path.unlink()
    assert str(refusal.value).startswith(str(path))
    assert len(str(refusal.value)) < 400
