"""Reads the settings from flags, OUTRIDER_* variables, the YAML file or a Serve application's arguments."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from outrider.errors import StartupError
from outrider_cluster.config.paths import expand_home
from outrider_cluster.config.settings import Settings, flag_name, variable_name
from outrider_cluster.config.variables import is_service_link, refuse_unknown, suggest_option
from outrider_cluster.config.yaml_file import Entry, read_entries

_SWITCHES = [name for name, field in Settings.model_fields.items() if field.annotation is bool]


def load_arguments(arguments: Mapping[str, Any]) -> Settings:
    """Returns the settings from a Serve application's `args`: keys as in the file, which override variables."""
    options = _as_options(Entry("the application's args", *argument) for argument in arguments.items())
    if dropped := sorted(options.keys() & {"host", "port"}):
        raise StartupError(f"the application's args: {dropped[0]} is Serve's own; give it under http_options")
    return load_settings(options)


def check_variables() -> None:
    refuse_unknown(Settings.model_fields, _SWITCHES)


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """Returns the settings. Flags override variables, which override the file. An error names the value's source."""
    check_variables()
    variables = EnvSettingsSource(Settings)()
    if is_service_link(variable_name("port"), variables.get("port", "")):
        del variables["port"]
    config = flags.get("config") or variables.get("config")
    from_file = _as_options(read_entries(expand_home(config))) if config else {}
    if config and not from_file:  # most likely a mount or a template that failed
        raise StartupError(f"{config} holds no options; fill it in, or leave out --config")
    try:
        return Settings(**from_file | variables | dict(flags))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]  # the input may be a key
        reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if not first["loc"]:
            raise StartupError(reason) from None
        field = str(first["loc"][0])
        origin = flag_name(field) if field in flags else variable_name(field)
        if field not in flags and field not in variables:
            origin = f"{config}: {field}"
        raise StartupError(f"{origin} {reason}") from None


def _as_options(entries: Iterable[Entry]) -> dict[str, Any]:
    known = [field for field in Settings.model_fields if field != "config"]
    options = {}
    for entry in entries:
        field = entry.name.replace("-", "_")
        if field not in known:
            meant, is_negated = suggest_option(field, known, _SWITCHES)
            hint = f"; did you mean {meant}{': false' * is_negated}?" if meant else ""
            raise StartupError(f"{entry.place}: unknown key {entry.name!r}{hint}")
        if field in options:
            raise StartupError(f"{entry.place}: {field} is given twice")
        # A key with nothing after it is refused as empty, rather than taken for the default.
        options[field] = "" if entry.value is None else entry.value
    return options
