"""The `sessions` command. It imports nothing heavy until a command runs."""

import logging
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from sessions.errors import StartError
from sessions.settings import Settings

_CONTEXT = {
    "help_option_names": ["-h", "--help"],
    "token_normalize_func": lambda flag: flag.replace("_", "-"),
    "max_content_width": 100,
}
_METAVARS: dict[object, str] = {int: "N", float: "X", Path | None: "DIR"}


def _option(setting: Field[Any]) -> click.Option:
    """Values stay text here: `config` checks them, wherever they come from."""
    kind, flag = setting.type, "--" + setting.name.replace("_", "-")
    description, aliases = setting.metadata["description"], setting.metadata["aliases"]
    if setting.name == "remote":  # Existing scripts write `-r True`.
        names = [setting.name, *aliases, flag]
        return click.Option(
            names, is_flag=False, flag_value="true", metavar="[BOOL]", help=description
        )
    if kind is bool:
        description += " [default: on]" if setting.default else ""
        names = [setting.name, *aliases, f"{flag}/--no-{flag[2:]}"]
        return click.Option(names, help=description)
    if setting.default and isinstance(setting.default, str | int | float):
        description += f" [default: {setting.default}]"
    if get_origin(kind) is Literal:
        metavar = "|".join(get_args(kind))
    else:
        metavar = "FILE" if flag.endswith("-file") else _METAVARS.get(kind, "TEXT")
    names = [setting.name, flag, *aliases]
    return click.Option(
        names, multiple=get_origin(kind) is tuple, metavar=metavar, help=description
    )


def with_settings(run: Callable[..., None], *further: click.Parameter) -> click.Command:
    """Make `run` a command that has a flag for every setting, and `further` parameters."""

    def callback(config: str | None, **values: object) -> None:
        from sessions.config import load_settings

        own = {str(parameter.name): values.pop(str(parameter.name)) for parameter in further}
        logging.basicConfig(format="%(message)s")
        try:
            run(load_settings(_given_flags(), config), **own)
        except StartError as error:
            click.echo(f"Error: {error}", err=True)
            raise SystemExit(error.exit_status) from None

    config = click.Option(["--config"], metavar="FILE", help="A TOML file of these settings.")
    options: list[click.Parameter] = [*further, *map(_option, fields(Settings)), config]
    return click.Command(run.__name__, _CONTEXT, callback, options, help=run.__doc__)


def _given_flags() -> dict[str, object]:
    context = click.get_current_context()
    names = (setting.name for setting in fields(Settings))
    typed = (n for n in names if context.get_parameter_source(n) is ParameterSource.COMMANDLINE)
    return {name: context.params[name] for name in typed}


@with_settings
def serve(settings: Settings) -> None:
    """Serve conversations over HTTP.

    Each flag is also a SESSIONS_* variable and a key of the --config file.
    """
    from sessions.web.server import run

    run(settings)


@with_settings
def doctor(settings: Settings) -> None:
    """Show what is installed, the devices, and the back end that a model would get.

    It takes the flags of serve, and downloads no weights.
    """
    from sessions.backends.doctor import report

    for line in report(settings):
        click.echo(line)


def backup(settings: Settings, file: Path, force: bool) -> None:
    """Copy the conversations to FILE, also while the service runs.

    Of the flags of serve, only --data-dir and --config matter.
    """
    from sessions.conversation.database import back_up

    click.echo(f"Wrote {back_up(settings.data_folder, file, force=force)} conversations to {file}.")


def install(settings: Settings, user: bool, unit_dir: Path | None, force: bool) -> None:
    """Write a systemd unit that serves with these flags, and print the next command."""
    from sessions import unit

    config = click.get_current_context().params["config"]
    for line in unit.install(
        settings, _given_flags(), config, user=user, folder=unit_dir, force=force
    ):
        click.echo(line)


_PATH = click.Path(path_type=Path)
_FORCE = click.Option(["--force"], is_flag=True, help="Replace an existing file.")
_INSTALL = with_settings(
    install,
    click.Option(["--user"], is_flag=True, help="A unit for your own account, without sudo."),
    click.Option(["--unit-dir"], type=_PATH, metavar="DIR", help="Write it here instead."),
    _FORCE,
)
_COMMANDS = [
    serve,
    doctor,
    with_settings(backup, click.Argument(["file"], type=_PATH), _FORCE),
    click.Group("service", [_INSTALL], help="Run under systemd."),
]


@click.group(context_settings=_CONTEXT, commands=_COMMANDS)
@click.version_option(package_name="chat-sessions")
def main() -> None:
    """A conversation service for local language models."""
