"""Reads the file of `--chat-template`, and checks at start-up that it compiles."""

from pathlib import Path

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from outrider.errors import StartupError, first_line
from outrider_services.tools.text_file import read_text_file

_MAX_BYTES = 256 << 10  # over ten times the longest real template


class _GenerationTag(Extension):
    """transformers' own tag, which marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def read_chat_template(path: Path) -> str:
    source = read_text_file(path, _MAX_BYTES)
    _compile(source, path)
    if "messages" not in source:
        raise StartupError(f"{path} is not a chat template: it never uses the messages")
    return source


def _compile(source: str, path: Path) -> None:
    environment = ImmutableSandboxedEnvironment(extensions=[_GenerationTag, loopcontrols])
    try:
        environment.from_string(source)
    except TemplateSyntaxError as error:
        raise StartupError(f"{path}, line {error.lineno}: {first_line(error):.200}") from error
    except (RecursionError, MemoryError, SyntaxError) as error:  # Jinja compiles to Python, which sets these limits.
        if isinstance(error, SyntaxError) and "too many" not in error.msg:
            raise StartupError(f"{path} cannot be compiled: {error.msg}") from None
        raise StartupError(f"{path} is nested deeper than the limit of 20 loops, or about 60 other levels") from None
    except ValueError as error:
        raise StartupError(f"{path} has a number longer than the limit of 4300 digits") from error
