"""Building click commands whose options are generated from the settings."""

import logging
import os
from collections.abc import Callable, Container, Mapping
from dataclasses import Field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from sessions.config.settings import Settings, flag_of
from sessions.errors import SessionsError, StartError

CONTEXT = {
    "help_option_names": ["-h", "--help"],
    "token_normalize_func": lambda flag: flag.replace("_", "-"),
    "max_content_width": 100,
}
_METAVARS: dict[object, str] = {int: "N", int | None: "N", float: "X", Path | None: "DIR"}


def _option(setting: Field[Any]) -> click.Option:
    """The option for `setting`. Values stay text, which `load_settings` validates."""
    flags = [flag_of(setting.name), *setting.metadata["aliases"]]
    help_text = _help(setting)
    if setting.name == "remote":  # It takes an optional value: existing scripts write `-r True`.
        return click.Option(
            [setting.name, *flags],
            is_flag=False,
            flag_value="true",
            metavar="[BOOL]",
            help=help_text,
        )
    if setting.type is bool:
        return click.Option([setting.name, *map(_with_negation, flags)], help=help_text)
    return click.Option(
        [setting.name, *flags],
        multiple=get_origin(setting.type) is tuple,
        metavar=_metavar(setting),
        help=help_text,
    )


def _with_negation(flag: str) -> str:
    """Give a long boolean flag its `--no-` form."""
    return f"{flag}/--no-{flag.removeprefix('--')}" if flag.startswith("--") else flag


def _help(setting: Field[Any]) -> str:
    text: str = setting.metadata["description"]
    if backend := setting.metadata["backend"]:
        text += f" [{backend} only]"
    if setting.default is True:
        text += " [default: on]"
    elif setting.default and isinstance(setting.default, str | int | float):
        text += f" [default: {setting.default}]"
    return text


def _metavar(setting: Field[Any]) -> str:
    if get_origin(setting.type) is Literal:
        return "|".join(get_args(setting.type))
    if setting.name.endswith("_file"):
        return "FILE"
    return _METAVARS.get(setting.type, "TEXT")


def with_settings(
    run: Callable[..., None], *parameters: click.Parameter, only: Container[str] | None = None
) -> click.Command:
    """Make a command that calls `run` with the loaded settings and its own `parameters`.

    The command has a flag for every setting, or for those named in `only`.
    """

    def callback(config: str | None, **values: object) -> None:
        from sessions.config.loading import load_settings

        arguments = {str(parameter.name): values[str(parameter.name)] for parameter in parameters}
        environ = os.environ if only is None else environ_without_keys()
        logging.basicConfig(format="%(message)s")
        try:
            run(load_settings(given_flags(), config, environ), **arguments)
        except (StartError, SessionsError) as error:
            click.echo(f"Error: {error}", err=True)
            raise SystemExit(getattr(error, "exit_status", 1)) from None

    config = click.Option(["--config"], metavar="FILE", help="Read settings from this TOML file.")
    chosen = (setting for setting in fields(Settings) if only is None or setting.name in only)
    options: list[click.Parameter] = [*parameters, *map(_option, chosen), config]
    name = run.__name__.strip("_").replace("_", "-")
    return click.Command(name, CONTEXT, callback, options, help=run.__doc__)


def environ_without_keys() -> Mapping[str, str]:
    """For commands that serve nothing, which a mistake in an API key variable must not stop."""
    return {name: value for name, value in os.environ.items() if "KEY" not in name}


def settings_loader() -> Callable[[], Settings]:
    """Loads the running command's settings again, as SIGHUP has the service do."""
    from sessions.config.loading import load_settings

    return partial(load_settings, given_flags(), click.get_current_context().params["config"])


def given_flags() -> dict[str, object]:
    """The settings that were given on the running command's command line."""
    context = click.get_current_context()
    return {
        setting.name: context.params[setting.name]
        for setting in fields(Settings)
        if context.get_parameter_source(setting.name) is ParameterSource.COMMANDLINE
    }
