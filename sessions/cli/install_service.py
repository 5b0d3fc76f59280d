"""Writing a systemd unit for this installation."""

import glob
import json
import os
import pwd
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from sessions.backends.loader import find_adapters
from sessions.cli.doctor import device_in_use
from sessions.config.loading import named_by, named_in
from sessions.config.settings import Settings
from sessions.errors import StartError
from sessions.shipped import shipped

_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")  # By ProtectHome and PrivateTmp.
_KEYS = ("api_key", "upstream_key")


def install(
    settings: Settings,
    flags: Mapping[str, object],
    config: str | None,
    *,
    user: bool,
    folder: Path | None,
    force: bool,
) -> Iterator[str]:
    """Write the unit, and yield what to tell the person."""
    given = {*flags, *named_by(os.environ)}  # The unit will not have this shell's variables.
    for name in given & set(_KEYS):
        flag = f"--{name.replace('_', '-')}-file"
        raise StartError(f"Anyone can read a unit. Put the key in a file, and give {flag}.")
    config = config or os.environ.get("SESSIONS_CONFIG")
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd/user"
    path = (folder or (own if user else Path("/etc/systemd/system"))) / "sessions.service"
    text = _unit(settings, given, Path(config).expanduser() if config else None, user=user)
    try:
        if path.exists() and path.read_text(errors="replace") != text and not force:
            raise StartError(f"{path} exists and differs. Add --force to replace it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    except OSError as error:
        raise StartError(f"Cannot write {path}: {error.strerror}. Use sudo, or --user.") from None
    yield f"Wrote {path}. Next:"
    systemctl = "systemctl --user" if user else "sudo systemctl"
    if not user and "sessions" not in (account.pw_name for account in pwd.getpwall()):
        yield "  sudo useradd --system --home-dir /nonexistent --shell /usr/sbin/nologin sessions"
    for owned in () if user else filter(None, (settings.data_dir, settings.cache_dir)):
        yield f"  sudo install -d -m 700 -o sessions {shlex.quote(str(owned.absolute()))}"
    yield f"  {systemctl} daemon-reload && {systemctl} enable sessions"
    yield f"  {systemctl} restart sessions"
    if user:
        yield "  loginctl enable-linger   # to keep it running after you log out"


def _unit(settings: Settings, given: set[str], config: Path | None, *, user: bool) -> str:
    values: dict[str, object] = {name: getattr(settings, name) for name in sorted(given)}
    for name in _KEYS:
        values.pop(f"{name}_file", None)  # It becomes a credential.
    in_file = named_in(config) if config else set()
    if not settings.upstream and ("device" in given or "device" not in in_file):
        values["device"] = device_in_use(settings)
    # As flags, since the service has another home and working folder than this shell.
    paths = {name: getattr(settings, name) for name in ("data_dir", "cache_dir", "template_dir")}
    model, adapters = Path(settings.model).expanduser(), find_adapters(settings.lora)
    paths |= {"config": config, "model": model if os.path.exists(model) else None}  # noqa: PTH110
    values |= {name: path for name, path in paths.items() if path}
    if adapters:
        values["lora"] = tuple(f"{name}={path.absolute()}" for name, path in adapters.items())
    written = [path for path in (settings.data_dir, settings.cache_dir) if path]
    read = [Path(sys.prefix), Path(sys.base_prefix), shipped("templates").parent]
    for path in filter(None, (config, settings.template_dir, paths["model"], *adapters.values())):
        read += _with_parts(path)

    program = [sys.executable, "-P", "-m", "sessions", "serve"]
    command = " ".join(_word(word).replace("$", "$$") for word in [*program, *_arguments(values)])
    lines = [f"ExecStart={command}"]
    for name in _KEYS:
        if file := getattr(settings, f"{name}_file"):
            place = str(file.absolute()).replace("%", "%%")
            lines.append(f"LoadCredential={name.replace('_', '-')}:{place}")
    text = (shipped("systemd") / f"sessions{'-user' if user else ''}.service").read_text()
    if not user:
        hidden = sorted(
            {str(p.absolute()) for p in read if any(map(p.absolute().is_relative_to, _HIDDEN))}
        )
        lines += [f"BindReadOnlyPaths={_word(path)}" for path in hidden]
        lines += [f"BindPaths={_word(str(path.absolute()))}" for path in written]
        if hidden or written:  # Nothing can be mounted below a folder that is made inaccessible.
            text = text.replace("ProtectHome=yes", "ProtectHome=tmpfs")
    text = re.sub(r"^(#.*install.*|LoadCredential=.*)\n", "", text, flags=re.M)
    return re.sub(r"^ExecStart=.*", lambda _: "\n".join(lines), text, flags=re.M)


def _with_parts(path: Path) -> list[Path]:
    """With a split GGUF file's other parts, and whatever links among them lead to."""
    pattern = re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-*", glob.escape(path.name))
    parts = list(path.iterdir() if path.is_dir() else path.parent.glob(pattern))
    links = [part.resolve() for part in (path, *parts) if part.is_symlink()]
    return ([path] if path.is_dir() else parts) + links


def _arguments(values: Mapping[str, object]) -> Iterator[str]:
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool) and name != "remote":
            yield f"--{flag}" if value else f"--no-{flag}"
            continue
        for item in value if isinstance(value, tuple) else [value]:
            item = item.absolute() if isinstance(item, Path) else item
            yield f"--{flag}={json.dumps(item) if isinstance(item, dict) else item}"


def _word(text: str) -> str:
    """Quoted as systemd reads it."""
    text = text.replace("%", "%%")
    if re.fullmatch(r"[\w%@=:,./+-]+", text):
        return text
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))
