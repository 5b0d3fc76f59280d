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
        metavar = _METAVARS.get(kind, "TEXT")
    names = [setting.name, flag, *aliases]
    return click.Option(
        names, multiple=get_origin(kind) is tuple, metavar=metavar, help=description
    )


def with_settings(run: Callable[[Settings], None]) -> click.Command:
    """Make `run` a command that has a flag for every setting."""

    def callback(config: str | None, **values: object) -> None:
        from sessions.config import load_settings

        source = click.get_current_context().get_parameter_source
        flags = {k: v for k, v in values.items() if source(k) is ParameterSource.COMMANDLINE}
        logging.basicConfig(format="%(message)s")
        try:
            run(load_settings(flags, config))
        except StartError as error:
            raise click.ClickException(str(error)) from None

    config = click.Option(["--config"], metavar="FILE", help="A TOML file of these settings.")
    options: list[click.Parameter] = [*map(_option, fields(Settings)), config]
    return click.Command(run.__name__, _CONTEXT, callback, options, help=run.__doc__)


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


@click.group(context_settings=_CONTEXT, commands=[serve, doctor])
@click.version_option(package_name="chat-sessions")
def main() -> None:
    """A conversation service for local language models."""
