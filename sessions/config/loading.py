"""Where settings come from: flags beat `SESSIONS_*` variables, which beat the TOML file."""

import json
import logging
import os
import re
import shlex
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import TypeAdapter, ValidationError

from sessions.config.api_keys import ApiKeys
from sessions.config.settings import EngineSettings, Settings
from sessions.errors import InvalidRequest, StartError
from sessions.sampling_params import SamplingFields
from sessions.validation import first_problem, fold_case

log = logging.getLogger(__name__)

_PREFIX = "SESSIONS_"
_OTHER_VARIABLES = ("CONFIG", "URL", "KEY")  # The last two are for the commands that call a server.
_SHORTEST_CONTEXT = 16
_SECRET = ("api_key", "upstream_key", "upstream_command")
_ALSO_FOR_UPSTREAM = ("model", "length", "slots", "cache_dir", "read_ahead")
_TYPES: dict[str, Any] = {field.name: field.type for field in fields(Settings)}
_NAMES = {name: name for name in _TYPES} | {
    alias[2:].replace("-", "_"): field.name
    for field in fields(Settings)
    for alias in field.metadata["aliases"]
    if alias.startswith("--")
}


def load_settings(
    flags: Mapping[str, object] | None = None,
    file: str | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    given: dict[str, tuple[object, str]] = {}  # Each value, and how to name its source.
    if file := file or environ.get(f"{_PREFIX}CONFIG"):
        for key, value in read_toml(_home(file)).items():
            if not (name := _name(key)):
                raise StartError(f"{file} has the unknown key {key!r}.{_did_you_mean(key)}")
            given[name] = value, f"{key} in {file}"
    for variable, text in environ.items():
        key = variable.removeprefix(_PREFIX)
        # An empty variable is unset, but for a key: that mistake must not leave the service open.
        if key in (variable, *_OTHER_VARIABLES) or not (text or key.startswith("API_KEY")):
            continue
        if name := _name(key):
            given[name] = text, variable
        elif "KEY" in key:
            raise StartError(f"{variable} is no setting.{_did_you_mean(key)}")
        else:
            log.warning("%s is no setting and has no effect.%s", variable, _did_you_mean(key))
    for name, flag in (flags or {}).items():
        given[name] = flag, "--" + name.replace("_", "-")

    values = {name: _tidy(name, value, source) for name, (value, source) in given.items()}
    try:
        settings = TypeAdapter(Settings).validate_python(values)
    except ValidationError as error:
        field, problem = first_problem(error)
        value, source = given[field.split("[")[0].split(".")[0]]
        shown = "" if field.startswith(_SECRET) else f", not {value!r}"
        raise StartError(f"{source} {problem}{shown}.") from None
    if 0 < settings.length < _SHORTEST_CONTEXT:
        raise StartError(f"{given['length'][1]} should be 0, or at least {_SHORTEST_CONTEXT}.")
    try:
        _ = settings.expiry
    except ValueError as error:
        raise StartError(f"{given['expire_after'][1]} {error}.") from None
    _check_generation(settings)
    settings = _with_upstream(_with_keys_from_files(settings, environ), environ)
    if f"{_PREFIX}KEY" in environ and not settings.api_key:  # It must not look protected.
        raise StartError(
            f"{_PREFIX}KEY is a client's key. Give the service {_PREFIX}API_KEY too, or unset it."
        )
    return settings


def named_by(environ: Mapping[str, str]) -> set[str]:
    """The settings that variables give."""
    keys = (
        name.removeprefix(_PREFIX) for name in environ if name.startswith(_PREFIX) and environ[name]
    )
    return {name for key in keys if (name := _name(key))}


def named_in(file: Path) -> set[str]:
    """The settings that a configuration file gives."""
    return {name for key in read_toml(file) if (name := _name(key))}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise StartError(f"{path} is not valid TOML: {error}.") from None


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _with_keys_from_files(settings: Settings, environ: Mapping[str, str]) -> Settings:
    file = _credential("api-key", environ) or settings.api_key_file
    lines = [line.strip() for line in _read_text(file).splitlines()] if file else []
    keys = [re.sub(r"\s+=\s+", "=", line) for line in lines if line and not line.startswith("#")]
    if file and not keys:
        raise StartError(f"{file} holds no API key. Put one on each line.")
    settings = replace(settings, api_key=(*settings.api_key, *keys))
    ApiKeys(settings.api_key)
    return settings


def _credential(name: str, environ: Mapping[str, str]) -> Path | None:
    """systemd's credential stands for a key file, which the service's user need not read."""
    folder = environ.get("CREDENTIALS_DIRECTORY")
    return Path(folder, name) if folder and Path(folder, name).exists() else None


def _with_upstream(settings: Settings, environ: Mapping[str, str]) -> Settings:
    """No message quotes a value, as any may hold a key."""
    if not settings.upstream.strip():
        if settings.upstream_command:
            raise StartError("--upstream-command needs --upstream, the URL at which it listens.")
        return replace(settings, upstream="")
    try:
        if settings.upstream_command and not shlex.split(settings.upstream_command):
            raise ValueError("no program")
    except ValueError as error:
        raise StartError(f"--upstream-command is no command line: {str(error).lower()}.") from None
    file = _credential("upstream-key", environ) or settings.upstream_key_file
    key = (_read_text(file) if file else settings.upstream_key).strip()
    if not re.fullmatch(r"[!-~]+" if file else r"[!-~]*", key):
        raise StartError(f"{file or '--upstream-key'} should hold one key, in ASCII with no space.")
    if not re.fullmatch(r"[\w-]*", header := settings.upstream_header.strip(" :"), re.ASCII):
        raise StartError("--upstream-header should be a header's name, such as X-Session-ID.")
    if settings.lora:
        raise StartError("With --upstream, adapters are the upstream's own. Leave out --lora.")
    for field in fields(EngineSettings):
        if field.name not in _ALSO_FOR_UPSTREAM and getattr(settings, field.name) != field.default:
            log.warning("--%s has no effect with --upstream.", field.name.replace("_", "-"))
    return replace(settings, upstream=_base_url(settings), upstream_key=key, upstream_header=header)


def _base_url(settings: Settings) -> str:
    """People also give it without a scheme, or with OpenAI's /v1."""
    typed = settings.upstream.strip()
    with suppress(ValueError):
        url = urlsplit(typed if "://" in typed else f"http://{typed}")
        is_plain = re.fullmatch(r"[!-~]+", typed) and set(typed).isdisjoint("@?#")
        if is_plain and url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"
    raise StartError(
        "--upstream should be a URL such as http://127.0.0.1:8000. A key goes in --upstream-key."
    )


def _name(key: str) -> str | None:
    return _NAMES.get(key.lower().replace("-", "_"))


def _did_you_mean(key: str) -> str:
    close = get_close_matches(key.lower(), _NAMES, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _home(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's raises on ~nobody


def _tidy(name: str, value: object, source: str) -> object:
    """Turn what a flag, a variable or a loosely written file gives into the setting's shape."""
    kind = _TYPES[name]
    if name == "api_key_file" and value == "":
        raise StartError(f"{source} is empty. Name a file, or leave it out.")
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if name == "api_key":  # A key may hold a comma, but no space.
            return (str(value).split() if source.startswith(_PREFIX) else items) or [""]
        return [part for item in items for part in _split(item)]
    if get_origin(kind) is Literal or name == "cache_type":
        return {"True": "on", "False": "off"}.get(str(value), fold_case(value))
    if get_origin(kind) is dict and isinstance(value, str):
        try:
            return json.loads(value)
        except ValueError:
            raise StartError(f'{source} should be JSON, such as {{"temperature": 0.7}}.') from None
    if Path in get_args(kind) and isinstance(value, str):
        return _home(value) if value else None
    if kind in (int, float, int | None) and str(value).lower() in (
        "true",
        "false",
        "inf",
        "infinity",
        "nan",
    ):
        raise StartError(f"{source} should be a number, not {value!r}.")
    return str(value) if kind is str and isinstance(value, int | float) else value


def _split(item: object) -> list[object]:
    """A list may be one text with commas, unless that text is the path of something."""
    if not isinstance(item, str):
        return [item]
    if "," in item and any(map(os.path.exists, map(_home, (item, item.split("=", 1)[-1])))):
        return [item]
    return [part.strip() for part in item.split(",") if part.strip()]


def _check_generation(settings: Settings) -> None:
    try:
        unknown = SamplingFields.parse(settings.generation, settings).ignored()
    except InvalidRequest as error:
        raise StartError(f"In the generation settings, {error}") from None
    if unknown:
        raise StartError(f"The generation settings have the unknown field {unknown[0]!r}.")
