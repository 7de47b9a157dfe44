"""Every option of `outrider serve`. Each field is a flag, an OUTRIDER_* variable and a key of the YAML file."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from outrider.errors import StartupError, first_line

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENV_PREFIX = "OUTRIDER_"

_Name = Annotated[str, Field(min_length=1)]


def _default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "outrider"


def _expand_home(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise StartupError(f"{path} starts with the home folder of an unknown user") from error


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=_ENV_PREFIX, extra="forbid", frozen=True, allow_inf_nan=False)

    target: _Name = Field(DEFAULT_TARGET, description="The model to serve: a hub name or a folder.")
    draft: _Name | None = Field(
        None, description=f"The draft model, or 'none'. The default target comes with {DEFAULT_DRAFT}."
    )
    host: _Name = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    state_dir: Path = Field(
        default_factory=_default_state_dir,
        description="Where logs and speed profiles are kept. Default: ~/.local/state/outrider.",
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field("auto", description="The weights' precision.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where the models run.")
    api_key: SecretStr | None = Field(None, description="The key that /v1 routes require.")
    admin_key: SecretStr | None = Field(None, description="The key that /admin routes require.")
    max_model_len: int | None = Field(None, ge=2, description="The most tokens in a prompt and its reply together.")
    kv_cache_gb: float | None = Field(None, gt=0, description="Memory for the KV cache.")
    draft_precision: Literal["auto", "exact"] = Field(
        "auto", description="'exact' runs the draft unquantised and whole."
    )
    learn: bool = Field(True, description="Keep replies in memory, as guesses for later requests with the same key.")
    threads: int | None = Field(None, ge=1, description="CPU threads for the models. Default: every usable core.")
    max_requests: int = Field(256, ge=1, description="The most requests running or queued; more get a 429.")
    config: Path | None = Field(None, description="A YAML file with any of these options.")

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_blanks_and_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        # An empty key is usually an unset shell variable, and must not start an open server.
        if isinstance(value, str) and not value.strip():
            raise ValueError("must not be empty")
        # YAML reads yes, no, on and off as booleans, which would pass for 1 and 0.
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("must not be true or false")
        return value.strip() if isinstance(value, str) else value

    @field_validator("state_dir")
    @classmethod
    def _anchor(cls, path: Path) -> Path:
        return _expand_home(path).absolute()  # replicas have another HOME

    @field_validator("api_key", "admin_key")
    @classmethod
    def _fit_in_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not (key.get_secret_value().isascii() and key.get_secret_value().isprintable()):
            raise ValueError("must be printable ASCII")
        return key

    @model_validator(mode="after")
    def _keep_keys_apart(self) -> Self:
        if self.api_key is not None and self.api_key == self.admin_key:
            raise ValueError("the admin key must differ from the API key")
        return self

    @property
    def draft_model(self) -> str | None:
        if self.draft is None:
            return DEFAULT_DRAFT if self.target == DEFAULT_TARGET else None
        return None if self.draft.lower() == "none" else self.draft


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def variable_name(field: str) -> str:
    return _ENV_PREFIX + field.upper()


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """A flag beats a variable, which beats the file. An error names the place that the value came from."""
    variables = EnvSettingsSource(Settings)()
    config = flags.get("config") or variables.get("config")
    from_file = _read_config(_expand_home(config)) if config else {}
    try:
        return Settings(**from_file | variables | dict(flags))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]  # the input may be a key
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if not problem["loc"]:
            raise StartupError(reason) from None
        field = str(problem["loc"][0])
        origin = flag_name(field) if field in flags else variable_name(field)
        if field not in flags and field not in variables:
            origin = f"{config}: {field}"
        raise StartupError(f"{origin} {reason}") from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()  # as bytes, so that YAML's own rules pick the encoding
        root, values = yaml.compose(content, yaml.SafeLoader), yaml.safe_load(content)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r" '[^']{3,}'", "", error.problem or "")  # what it quotes may be a key
        raise StartupError(f"{path}{line}: not valid YAML: {problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise StartupError(f"{path} is not valid YAML in UTF-8 or UTF-16: {first_line(error)}") from error
    if values is None:
        return {}
    if not isinstance(root, yaml.MappingNode) or not isinstance(values, dict):
        raise StartupError(f"{path} must hold lines of the form 'key: value'")

    known = [field for field in Settings.model_fields if field != "config"]
    options = {}
    for key, _ in root.value:  # the nodes, because the loaded mapping hides repeated keys
        place, field = f"{path}, line {key.start_mark.line + 1}", str(key.value).replace("-", "_")
        if field not in known:
            hint = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(field, known, 1))
            raise StartupError(f"{place}: unknown key {key.value!r}{hint}")
        if field in options:
            raise StartupError(f"{place}: {field} is given twice")
        # A key with nothing after it is refused as empty, rather than taken for the default.
        options[field] = "" if values[key.value] is None else values[key.value]
    return options
