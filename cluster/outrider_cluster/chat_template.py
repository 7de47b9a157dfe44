"""`--chat-template`."""

from pathlib import Path

from jinja2 import Environment, TemplateSyntaxError

from outrider.errors import StartupError, first_line


def read_chat_template(path: Path) -> str:
    try:
        source = path.read_text("utf-8-sig")
        # transformers' own tag marks the assistant's text, and is as good as an `if` to the parser.
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
            source.replace("endgeneration", "endif").replace(" generation ", " if true ")
        )
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read the chat template {path}: {first_line(error)}") from error
    except TemplateSyntaxError as error:
        raise StartupError(f"{path}, line {error.lineno}: {error.message}") from error
    if "messages" not in source:
        raise StartupError(f"{path} is not a chat template: it never uses the messages")
    return source
