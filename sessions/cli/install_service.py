"""`sessions service install`, which writes a systemd unit for this installation."""

import glob
import grp
import json
import os
import pwd
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from sessions.backends import cuda_toolkit
from sessions.backends.loader import find_adapters
from sessions.cli.doctor import device_in_use
from sessions.config.loading import names_in_environ, names_in_file, setting_name
from sessions.config.model_tables import from_table
from sessions.config.settings import Settings, flag_of
from sessions.errors import StartError
from sessions.model_files.source import companions, find_model, names_hub_model
from sessions.models.catalog import offered_models
from sessions.shipped import shipped

# The system unit's ProtectHome and PrivateTmp hide these from the service.
_HIDDEN_FOLDERS = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
_SECRET_SETTINGS = ("api_key", "upstream_key")
# The system unit copies the key file, which only root may be able to read, for the service.
_SHIPPED_KEY_FILE = "/etc/sessions/api-key"
# Variables of other programs that the service needs too. Only a user unit shares the folders.
_DEVICE_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "GGML_VK_VISIBLE_DEVICES"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"),
)
_FOLDER_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "XDG_DATA_HOME")
# What two services must not share: their folders, and that copy.
_UNITS_OWN = re.compile(r"(?:(?<=Directory=)|(?<=%C/)|(?<=/run/)|(?<=Description=chat-))sessions")


def install(
    settings: Settings,
    flags: Mapping[str, object],
    config: str | None,
    *,
    user: bool,
    name: str | None,
    folder: Path | None,
    force: bool,
) -> Iterator[str]:
    """Write the unit, and yield the lines to print."""
    # The service will not inherit this shell's variables, so they become flags too.
    given = {*flags, *names_in_environ(os.environ)}
    if secrets := sorted(given.intersection(_SECRET_SETTINGS)):
        flag = flag_of(f"{secrets[0]}_file")
        raise StartError(f"Anyone can read a unit. Put the key in a file, and give {flag}.")
    if name is not None and not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        raise StartError("--name should have 1 to 64 letters, digits, dots, dashes or underscores.")
    # With the prefix, no name can take over the unit or the folders of another program.
    unit = f"sessions-{name}" if name else "sessions"
    _check_tables(settings, given)
    _check_models_exist(settings)
    if user and name and not settings.data_dir:  # Two services cannot share a data folder.
        settings = replace(settings, data_dir=settings.data_folder.with_name(unit))
    config = config or os.environ.get("SESSIONS_CONFIG")
    path = (folder or _unit_folder(user=user)) / f"{unit}.service"
    text = _unit(settings, given, Path(config).expanduser() if config else None, unit, user=user)
    try:
        if path.exists() and path.read_text(errors="replace") != text and not force:
            raise StartError(f"{path} exists and differs. Add --force to replace it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    except OSError as error:
        raise StartError(f"Cannot write {path}: {error.strerror}. Use sudo, or --user.") from None
    yield f"Wrote {path}. Next:"
    for command in _next_commands(settings, unit, user=user):
        yield f"  {command}"


def _unit_folder(*, user: bool) -> Path:
    if user:
        return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd/user"
    return Path("/etc/systemd/system")


def _next_commands(settings: Settings, unit: str, *, user: bool) -> Iterator[str]:
    if not user:
        if "sessions" not in (account.pw_name for account in pwd.getpwall()):
            yield "sudo useradd --system --home-dir /nonexistent --shell /usr/sbin/nologin sessions"
        for folder in _written_folders(settings):
            yield f"sudo install -d -m 700 -o sessions {shlex.quote(str(folder))}"
    systemctl = "systemctl --user" if user else "sudo systemctl"
    yield f"{systemctl} daemon-reload && {systemctl} enable {unit}"
    yield f"{systemctl} restart {unit}"
    if user:
        # Without sudo, this is refused wherever polkit is missing.
        yield 'sudo loginctl enable-linger "$USER"   # to keep it running after you log out'


def _unit(
    settings: Settings, given: set[str], config: Path | None, unit: str, *, user: bool
) -> str:
    """The shipped unit, with this installation's command, credentials and bind mounts."""
    values = _flag_values(settings, given, config)
    if settings.api_key_file:
        values["api_key_file"] = settings.api_key_file if user else Path(f"/run/{unit}-api-key")
    lines = []
    if config and not user and _is_hidden(config):
        values["config"] = copy = Path(f"/run/{unit}.toml")
        lines += _copy_for_service(config, copy)
    command = [sys.executable, "-P", "-m", "sessions", "serve", *_arguments(values)]
    lines.append("ExecStart=" + " ".join(map(_command_word, command)))
    if settings.upstream_key_file:
        source = str(settings.upstream_key_file.absolute()).replace("%", "%%")
        lines.append(f"LoadCredential=upstream-key:{source}")
    lines += (f"Environment={_quote(f'{name}={value}')}" for name, value in _variables(user=user))
    template = "sessions-user.service" if user else "sessions.service"
    text = _UNITS_OWN.sub(unit, (shipped("systemd") / template).read_text())
    if any(group.gr_name == "render" for group in grp.getgrall()):  # A missing one fails a start.
        text = text.replace("SupplementaryGroups=video", "SupplementaryGroups=video render")
    if not user and (mounts := _bind_mounts(settings)):
        lines += mounts
        # ProtectHome=yes makes the folders inaccessible, and nothing can be mounted below those.
        text = text.replace("ProtectHome=yes", "ProtectHome=tmpfs")
    text = text.partition("\n")[2]  # Drop the shipped unit's opening comment.
    if settings.api_key_file:
        text = text.replace(_SHIPPED_KEY_FILE, _command_word(str(settings.api_key_file.absolute())))
    else:
        text = re.sub(r"^(# Root copies|Exec\w+=\+).*\n", "", text, flags=re.M)
    return re.sub(r"^ExecStart=.*", lambda _: "\n".join(lines), text, flags=re.M)


def _copy_for_service(file: Path, copy: Path) -> list[str]:
    """A bind mount would keep the old file once an editor has replaced it."""
    command = f"+install -T -m 400 -o sessions {_command_word(str(file.absolute()))} {copy}"
    return [f"ExecStartPre={command}", f"ExecReload={command}", f"ExecStopPost=+rm -f {copy}"]


def _variables(*, user: bool) -> Iterator[tuple[str, object]]:
    if toolkit := cuda_toolkit.from_environment():  # The service has another PATH.
        yield "CUDA_HOME", toolkit
    yield from ((name, os.environ[name]) for name in _DEVICE_VARIABLES if name in os.environ)
    for name in _FOLDER_VARIABLES if user else ():
        if folder := os.environ.get(name):
            yield name, Path(folder).expanduser().absolute()


def _flag_values(settings: Settings, given: set[str], config: Path | None) -> dict[str, object]:
    """The settings that the unit passes as flags."""
    values: dict[str, object] = {name: getattr(settings, name) for name in sorted(given)}
    for name in _SECRET_SETTINGS:
        values.pop(f"{name}_file", None)  # `_unit` decides how a key file is passed.
    # Pin a GPU, so that a start before it is ready is retried and does not use the CPU.
    is_chosen = "device" in given or (config and "device" in names_in_file(config))
    default = offered_models(settings)[0].settings
    if not (is_chosen or default.upstream) and device_in_use(default) == "cuda":
        values["device"] = "cuda"
    # Paths become absolute flags, as the service has another home and working folder.
    paths = {
        "data_dir": settings.data_dir,
        "cache_dir": settings.cache_dir,
        "template_dir": settings.template_dir,
        "config": config,
        "models_dir": settings.models_dir,
        "embedding_model": _local(settings.embedding_model),
    }
    values |= {name: path for name, path in paths.items() if path}
    # A flag would hide later changes to the file from SIGHUP, so absolute paths stay in the file.
    for name in ("model", "draft_model", "mmproj"):
        source = getattr(settings, name)
        if _local(source) and not _is_absolute(source):
            values[name] = _local(source)
    adapters = find_adapters(settings.lora)
    if not all(map(_is_absolute, settings.lora)):
        values["lora"] = tuple(f"{name}={path.absolute()}" for name, path in adapters.items())
    return values


def _local(model: str) -> Path | None:
    """The model's path, or None for a Hugging Face id."""
    path = Path(model).expanduser()
    return path if model and os.path.exists(path) else None  # noqa: PTH110


def _is_absolute(location: str) -> bool:
    """For a PATH or a NAME=PATH."""
    return bool(re.match(r"([^=/]+=)?/", location))


def _check_tables(settings: Settings, given: set[str]) -> None:
    """The service reads the [models] tables itself, with another home and working folder."""
    for name, table in settings.models.items():
        own = from_table(settings, name, table).settings
        keys = map(setting_name, table) if isinstance(table, dict) else ()
        if "models" in given and "upstream_key" in keys:
            raise StartError(f"Anyone can read a unit. Give {name} an upstream_key_file.")
        locations = [*own.lora, *filter(_local, own.sources)]
        if own.upstream_key_file:
            locations.append(str(own.upstream_key_file))
        for location in locations:
            if not _is_absolute(location):
                raise StartError(f"In [models.{name}], systemd needs an absolute path: {location}")


def _check_models_exist(settings: Settings) -> None:
    """Otherwise a typing error would show only in the journal. A hub id is not looked up."""
    for config in offered_models(settings):
        for model in config.settings.sources:
            folder = settings.models_dir
            if not (
                (folder and folder.absolute() in Path(model).parents) or names_hub_model(model)
            ):
                find_model(model)


def _model_files(settings: Settings) -> Iterator[Path | None]:
    yield settings.models_dir
    for config in offered_models(settings):
        for path in filter(None, map(_local, config.settings.sources)):
            yield from (path, *companions(path))
        if config.settings.upstream_key_file != settings.upstream_key_file:  # No credential.
            yield config.settings.upstream_key_file
        yield from find_adapters(config.settings.lora).values()


def _written_folders(settings: Settings) -> list[Path]:
    return [folder.absolute() for folder in (settings.data_dir, settings.cache_dir) if folder]


def _bind_mounts(settings: Settings) -> list[str]:
    """The unit's lines that let the service reach its files from inside the sandbox."""
    needed = [Path(sys.prefix), Path(sys.base_prefix), shipped("templates").parent]
    if (toolkit := cuda_toolkit.from_environment()) and toolkit.is_dir():
        needed.append(toolkit)
    for path in (settings.template_dir, *_model_files(settings)):
        if path:
            needed += _files_to_mount(path)
    if folder := settings.models_dir:  # A mount of each model would fail once it is deleted.
        needed = [path for path in needed if folder.absolute() not in path.absolute().parents]
    hidden = sorted({str(path.absolute()) for path in needed if _is_hidden(path)})
    read_only = [f"BindReadOnlyPaths={_quote(path)}" for path in hidden]
    return read_only + [f"BindPaths={_quote(str(path))}" for path in _written_folders(settings)]


def _is_hidden(path: Path) -> bool:
    return any(path.absolute().is_relative_to(folder) for folder in _HIDDEN_FOLDERS)


def _files_to_mount(path: Path) -> list[Path]:
    """`path`, the other shards if it is a split GGUF file, and the targets of their symlinks."""
    pattern = re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-*", glob.escape(path.name))
    parts = list(path.iterdir() if path.is_dir() else path.parent.glob(pattern))
    links = [part.resolve() for part in (path, *parts) if part.is_symlink() and part.exists()]
    return ([path] if path.is_dir() else parts) + links


def _arguments(values: Mapping[str, object]) -> Iterator[str]:
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool) and name != "remote":  # --remote has no --no- form.
            yield f"--{flag}" if value else f"--no-{flag}"
            continue
        for item in value if isinstance(value, tuple) else [value]:
            item = item.absolute() if isinstance(item, Path) else item
            yield f"--{flag}={json.dumps(item) if isinstance(item, dict) else item}"


def _command_word(text: str) -> str:
    return _quote(text).replace("$", "$$")


def _quote(text: str) -> str:
    """Quote one word for a unit file. In a bind mount, a bare colon would end the path."""
    text = text.replace("%", "%%")
    if re.fullmatch(r"[\w%@=,./+-]+", text):
        return text
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))
