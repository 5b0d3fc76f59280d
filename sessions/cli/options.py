"""Commands whose flags are settings."""

import logging
import os
from collections.abc import Callable, Container, Mapping
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from sessions.config.settings import Settings
from sessions.errors import SessionsError, StartError

CONTEXT = {
    "help_option_names": ["-h", "--help"],
    "token_normalize_func": lambda flag: flag.replace("_", "-"),
    "max_content_width": 100,
}
_METAVARS: dict[object, str] = {int: "N", int | None: "N", float: "X", Path | None: "DIR"}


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


def with_settings(
    run: Callable[..., None], *further: click.Parameter, only: Container[str] | None = None
) -> click.Command:
    """A command with `further` parameters, and a flag for each setting, or for `only` some."""

    def callback(config: str | None, **values: object) -> None:
        from sessions.config.loading import load_settings

        own = {str(parameter.name): values.pop(str(parameter.name)) for parameter in further}
        logging.basicConfig(format="%(message)s")
        try:
            run(load_settings(given_flags(), config, _variables(only)), **own)
        except (StartError, SessionsError) as error:
            click.echo(f"Error: {error}", err=True)
            raise SystemExit(getattr(error, "exit_status", 1)) from None

    config = click.Option(["--config"], metavar="FILE", help="A TOML file of these settings.")
    chosen = (setting for setting in fields(Settings) if only is None or setting.name in only)
    options: list[click.Parameter] = [*further, *map(_option, chosen), config]
    name = run.__name__.strip("_").replace("_", "-")
    return click.Command(name, CONTEXT, callback, options, help=run.__doc__)


def _variables(only: Container[str] | None) -> Mapping[str, str]:
    """A command that serves nothing is not held up by the variables for keys."""
    if only is None:
        return os.environ
    return {name: value for name, value in os.environ.items() if "KEY" not in name}


def given_flags() -> dict[str, object]:
    context = click.get_current_context()
    names = (setting.name for setting in fields(Settings))
    typed = (n for n in names if context.get_parameter_source(n) is ParameterSource.COMMANDLINE)
    return {name: context.params[name] for name in typed}
