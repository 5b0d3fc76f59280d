"""Loading the settings: flags override `SESSIONS_*` variables, which override the TOML file."""

import json
import logging
import os
import re
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import TypeAdapter, ValidationError

from sessions.config.api_keys import ApiKeys, KeyFromFile
from sessions.config.settings import EngineSettings, Settings, flag_of
from sessions.errors import InvalidRequest, StartError
from sessions.params.memory import MemoryFields
from sessions.params.sampling import ChatFields
from sessions.params.validation import Fields, first_problem, fold_case

log = logging.getLogger(__name__)

_PREFIX = "SESSIONS_"
# These variables are not settings. URL and KEY are read by the client.
_OTHER_VARIABLES = ("CONFIG", "URL", "KEY")
_NOT_NUMBERS = ("true", "false", "inf", "infinity", "nan")  # pydantic would accept these.
_MIN_CONTEXT = 16
_SECRET_SETTINGS = ("api_key", "upstream_key", "upstream_command", "models")
USED_WITH_UPSTREAM = ("model", "length", "slots", "cache_dir", "prefetch", "unload_after")
_TABLES: dict[str, type[Fields]] = {"generation": ChatFields, "memory": MemoryFields}
_EXAMPLES = {
    "generation": '{"temperature": 0.7}',
    "memory": '{"recall": 512}',
    "models": '{"big": {"model": "big.gguf"}}',
}
_TYPES: dict[str, Any] = {field.name: field.type for field in fields(Settings)}
_ALIASES = {
    alias.removeprefix("--").replace("-", "_"): field.name
    for field in fields(Settings)
    for alias in field.metadata["aliases"]
    if alias.startswith("--")
}
_NAMES = {name: name for name in _TYPES} | _ALIASES


class _Given(NamedTuple):
    """A setting's raw value, and the flag, variable or file key that errors should name."""

    value: object
    source: str


def load_settings(
    flags: Mapping[str, object] | None = None,
    file: str | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Merge and validate the settings. A bad value raises a `StartError` that names its source."""
    file = file or environ.get(f"{_PREFIX}CONFIG")
    given = _from_file(file) if file else {}
    given |= _from_environ(environ)
    given |= {name: _Given(value, flag_of(name)) for name, value in (flags or {}).items()}

    settings = _validate(given)
    _check_tables(settings)
    key_file = _credential("api-key", environ) or settings.api_key_file
    settings = with_keys_from_file(replace(settings, api_key_file=key_file))
    settings = _with_upstream(settings, environ)
    # Someone who mixes up the two variables would otherwise run an open service without knowing.
    if f"{_PREFIX}KEY" in environ and not settings.api_key:
        raise StartError(
            f"{_PREFIX}KEY is a client's key. Give the service {_PREFIX}API_KEY too, or unset it."
        )
    return settings


def with_values(base: Settings, values: Mapping[str, object], where: str) -> Settings:
    """`base` with the raw `values` of the table `where`, validated as the file's own keys are."""
    given = {name: _Given(value, f"{name} in {where}") for name, value in values.items()}
    own = _validate(given)
    settings = replace(base, **{name: getattr(own, name) for name in given})
    try:
        _check_tables(settings)
        return _with_upstream(settings, {})  # systemd's credential is the default model's.
    except StartError as error:
        raise StartError(f"In {where}: {error}") from None


def _from_file(file: str) -> dict[str, _Given]:
    given = {}
    for key, value in read_toml(_expand_home(file)).items():
        if not (name := setting_name(key)):
            raise StartError(f"{file} has the unknown key {key!r}.{did_you_mean(key)}")
        given[name] = _Given(value, f"{key} in {file}")
    return given


def _from_environ(environ: Mapping[str, str]) -> dict[str, _Given]:
    given = {}
    for variable, text in environ.items():
        key = variable.removeprefix(_PREFIX)
        if not variable.startswith(_PREFIX) or key in _OTHER_VARIABLES:
            continue
        # An empty variable counts as unset. But an empty or misspelt API key variable is an
        # error, because ignoring it would leave the service open.
        if not text and not key.startswith("API_KEY"):
            continue
        if name := setting_name(key):
            given[name] = _Given(text, variable)
        elif "KEY" in key:
            raise StartError(f"{variable} is no setting.{did_you_mean(key)}")
        else:
            log.warning("%s is no setting and has no effect.%s", variable, did_you_mean(key))
    return given


def _validate(given: Mapping[str, _Given]) -> Settings:
    values = {name: _coerce(name, value, source) for name, (value, source) in given.items()}
    try:
        settings = TypeAdapter(Settings).validate_python(values)
    except ValidationError as error:
        field, problem = first_problem(error)
        name = re.split(r"[.\[]", field)[0]  # `tensor_split[1]` is a part of `tensor_split`.
        value, source = given[name]
        shown = "" if name.startswith(_SECRET_SETTINGS) else f", not {value!r}"
        raise StartError(f"{source} {problem}{shown}.") from None
    if 0 < settings.length < _MIN_CONTEXT:
        raise StartError(f"{given['length'].source} should be 0, or at least {_MIN_CONTEXT}.")
    for name, parsed in (
        ("expire_after", "expiry"),
        ("unload_after", "idle_time"),
        ("kv_cache_stateless", "stateless_time"),
    ):
        try:
            getattr(settings, parsed)
        except ValueError as error:
            raise StartError(f"{given[name].source} {error}.") from None
    return settings


def names_in_environ(environ: Mapping[str, str]) -> set[str]:
    """The names of the settings that environment variables set."""
    keys = (
        name.removeprefix(_PREFIX) for name in environ if name.startswith(_PREFIX) and environ[name]
    )
    return {name for key in keys if (name := setting_name(key))}


def names_in_file(file: Path) -> set[str]:
    """The names of the settings that a configuration file sets."""
    return set(_from_file(str(file)))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise StartError(f"{path} is not valid TOML: {error}.") from None


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def with_keys_from_file(settings: Settings) -> Settings:
    """Add the keys that the key file holds now, in place of any that it held before."""
    file = settings.api_key_file
    lines = [line.strip() for line in _read_text(file).splitlines()] if file else []
    keys = [re.sub(r"\s+=\s+", "=", line) for line in lines if line and not line.startswith("#")]
    if file and not keys:
        raise StartError(f"{file} holds no API key. Put one on each line.")
    given = [key for key in settings.api_key if not isinstance(key, KeyFromFile)]
    settings = replace(settings, api_key=(*given, *map(KeyFromFile, keys)))
    ApiKeys(settings.api_key)  # Raises if a key is malformed.
    return settings


def _credential(name: str, environ: Mapping[str, str]) -> Path | None:
    """The file of a systemd credential: a copy of a key file that only root may read."""
    folder = environ.get("CREDENTIALS_DIRECTORY")
    return Path(folder, name) if folder and Path(folder, name).exists() else None


def _with_upstream(settings: Settings, environ: Mapping[str, str]) -> Settings:
    """Check and normalise the upstream settings. Errors quote no value: it may contain a key."""
    if not settings.upstream.strip():
        if settings.upstream_command:
            raise StartError("--upstream-command needs --upstream, the URL at which it listens.")
        return replace(settings, upstream="")
    if settings.upstream_command:
        _check_command(settings.upstream_command)
    key = _upstream_key(settings, environ)
    header = settings.upstream_header.strip(" :")
    if not re.fullmatch(r"[\w-]*", header, re.ASCII):
        raise StartError("--upstream-header should be a header's name, such as X-Session-ID.")
    if settings.lora:
        raise StartError("With --upstream, adapters are the upstream's own. Leave out --lora.")
    for field in fields(EngineSettings):
        if field.name not in USED_WITH_UPSTREAM and getattr(settings, field.name) != field.default:
            log.warning("%s has no effect with --upstream.", flag_of(field.name))
    url = _base_url(settings)
    return replace(
        settings, upstream=url, upstream_key=key, upstream_header=header, draft_model="", mmproj=""
    )


def _check_command(command: str) -> None:
    try:
        if not shlex.split(command):
            raise ValueError("no program")
    except ValueError as error:
        raise StartError(f"--upstream-command is no command line: {str(error).lower()}.") from None


def _upstream_key(settings: Settings, environ: Mapping[str, str]) -> str:
    file = _credential("upstream-key", environ) or settings.upstream_key_file
    key = (_read_text(file) if file else settings.upstream_key).strip()
    if (file or key) and not re.fullmatch(r"[!-~]+", key):
        raise StartError(f"{file or '--upstream-key'} should hold one key, in ASCII with no space.")
    return key


def _base_url(settings: Settings) -> str:
    """The upstream's root URL. The scheme may be missing, and OpenAI's /v1 may be added."""
    typed = settings.upstream.strip()
    with suppress(ValueError):
        url = urlsplit(typed if "://" in typed else f"http://{typed}")
        is_plain = re.fullmatch(r"[!-~]+", typed) and set(typed).isdisjoint("@?#")
        if is_plain and url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"
    raise StartError(
        "--upstream should be a URL such as http://127.0.0.1:8000. A key goes in --upstream-key."
    )


def setting_name(key: str) -> str | None:
    """The setting that a file key or a variable without its prefix refers to."""
    return _NAMES.get(key.lower().replace("-", "_"))


def did_you_mean(key: str) -> str:
    close = get_close_matches(key.lower(), _NAMES, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _expand_home(path: str) -> Path:
    # Path.expanduser raises for an unknown user.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _coerce(name: str, value: object, source: str) -> object:
    """Convert text, or a loosely typed TOML value, to the shape that the setting's type needs."""
    kind = _TYPES[name]
    if name == "api_key_file" and value == "":
        raise StartError(f"{source} is empty. Name a file, or leave it out.")
    if get_origin(kind) is tuple:
        return _coerce_list(name, value, source)
    if get_origin(kind) is Literal or name == "cache_type":
        # A file may give `true` or `false` for a choice of on and off.
        return {"True": "on", "False": "off"}.get(str(value), fold_case(value))
    if get_origin(kind) is dict and isinstance(value, str):
        try:
            return json.loads(value)
        except ValueError:
            raise StartError(f"{source} should be JSON, such as {_EXAMPLES[name]}.") from None
    if Path in get_args(kind) and isinstance(value, str):
        return _expand_home(value) if value else None
    if kind in (int, float, int | None) and str(value).lower() in _NOT_NUMBERS:
        raise StartError(f"{source} should be a number, not {value!r}.")
    if kind is str and isinstance(value, int | float):
        return str(value)
    return value


def _coerce_list(name: str, value: object, source: str) -> Sequence[object]:
    items = value if isinstance(value, list | tuple) else [value]
    if name != "api_key":
        return [part for item in items for part in _split_at_commas(item)]
    if source.startswith(_PREFIX):  # A key may contain commas, so a variable splits at spaces.
        items = str(value).split()
    return items or [""]  # `ApiKeys` refuses an empty key, where no key would mean an open service.


def _split_at_commas(item: object) -> list[object]:
    """Split a comma-separated list, unless the text is an existing PATH or NAME=PATH."""
    if not isinstance(item, str):
        return [item]
    paths = [_expand_home(item), _expand_home(item.split("=", 1)[-1])]
    if "," in item and any(map(os.path.exists, paths)):
        return [item]
    return [part.strip() for part in item.split(",") if part.strip()]


def _check_tables(settings: Settings) -> None:
    if any(key.lower() == "model" for key in settings.generation):
        raise StartError("The generation settings cannot choose a model. Use --model.")
    for name, table in _TABLES.items():
        try:
            unknown = table.parse(getattr(settings, name), settings).ignored()
        except InvalidRequest as error:
            raise StartError(f"In the {name} settings, {error}") from None
        if unknown:
            raise StartError(f"The {name} settings have the unknown field {unknown[0]!r}.")
