"""The `sessions` command. Each subcommand imports what it needs when it runs, so --help is fast."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from sessions.cli import model_tools
from sessions.cli.options import CONTEXT, given_flags, settings_loader, with_settings
from sessions.cli.terminal import bots as terminal_bots
from sessions.cli.terminal import commands as terminal
from sessions.config.settings import Settings
from sessions.errors import SessionsError, StartError


@with_settings
def serve(settings: Settings) -> None:
    """Serve conversations over HTTP.

    Each flag is also an environment variable and a key of the --config file: --data-dir is
    SESSIONS_DATA_DIR and data_dir.
    """
    from sessions.web.server.gunicorn import run

    run(settings, reread=settings_loader())


@with_settings
def doctor(settings: Settings) -> None:
    """Show the installed packages, the devices, and a model's back end, memory and template.

    Takes the same flags as serve, and downloads no weights.
    """
    from sessions.cli.doctor import report

    for line in report(settings):
        click.echo(line)


def backup(settings: Settings, file: Path, force: bool) -> None:
    """Copy the conversation database to FILE, and check the copy. The service may be running."""
    from sessions.transfer.backup import back_up, erase_outdated_files

    count = back_up(settings.data_folder, file, force=force)
    erase_outdated_files(settings.kv_cache_folder, settings.data_folder)
    click.echo(f"Wrote {_count_phrase(count)} to {file}.")


def check(settings: Settings, file: Path | None) -> None:
    """Look for damage in the conversation database, or in the backup FILE.

    The database is only read, so this is safe while the service runs.
    """
    from sessions.store.sqlite import faults
    from sessions.store.sqlite.database import FILE_NAME

    path = file or settings.data_folder / FILE_NAME
    if damage := faults.find_damage_at(path):
        advice = "Use another backup." if file else faults.ADVICE
        raise StartError(f"{path} is damaged: {damage}. {advice}")
    click.echo(f"Found no damage in {path}.")


def export_(settings: Settings, file: Path | None, owner: str | None, force: bool) -> None:
    """Write the bots and conversations as JSON Lines, to FILE or to standard output."""
    from sessions.transfer.backup import atomic_output
    from sessions.transfer.export import export

    if file is None or file == Path("-"):
        export(settings.data_folder, sys.stdout.buffer, owner)
        return
    with (
        atomic_output(settings.data_folder, file, force=force) as partial,
        partial.open("wb") as out,
    ):
        count = export(settings.data_folder, out, owner)
    click.echo(f"Wrote {_count_phrase(count)} to {file}.")


def import_(
    settings: Settings,
    files: tuple[Path, ...],
    owner: str | None,
    if_taken: Any,
    if_invalid: Any,
    as_json: bool,
) -> None:
    """Import the conversations in FILES, which can also be folders and ZIP archives.

    A file is an export, OpenAI or ShareGPT data, or chats from Open WebUI, SillyTavern,
    text-generation-webui or ChatGPT. - is standard input. The exit status is 1 if invalid records
    were left out, and the rest was imported.
    """
    from sessions.transfer.export import import_all
    from sessions.transfer.omissions import Omissions
    from sessions.transfer.reading import read_conversations
    from sessions.transfer.sources import sources

    omissions = Omissions(if_invalid)
    try:
        records = read_conversations(sources(files, omissions), settings, owner, omissions)
        stored, skipped, bots = import_all(settings.data_folder, records, if_taken, omissions)
    except (StartError, SessionsError, OSError, UnicodeError) as error:
        raise StartError(f"{_printable(str(error)).rstrip('.')}. Nothing was imported.") from None
    except MemoryError:
        raise StartError("A conversation does not fit in memory. Nothing was imported.") from None
    for problem in omissions.problems:
        click.echo(_printable(problem), err=True)
    left_out = omissions.counts
    if as_json:
        report: dict[str, object] = {"imported": stored, "skipped": skipped}
        if bots:
            report["bots"] = bots
        if left_out:
            report["left_out"] = {what.name.lower(): count for what, count in left_out.items()}
        click.echo(json.dumps(report))
    else:
        and_skipped = f", and skipped {skipped}" if skipped else ""
        and_bots = f" and {bots} {'bot' if bots == 1 else 'bots'}" if bots else ""
        click.echo(f"Imported {_count_phrase(stored)}{and_bots}{and_skipped}.")
        if left_out:
            phrases = (what.phrase(count) for what, count in left_out.most_common())
            click.echo(f"Left out: {', '.join(phrases)}.")
    if omissions.problems:
        raise SystemExit(1)


def _printable(message: str) -> str:
    """A message may quote a key or a file's name, so escape terminal control characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)


def install(
    settings: Settings, user: bool, name: str | None, unit_dir: Path | None, force: bool
) -> None:
    """Write a systemd unit that serves with these flags, and print the commands that start it."""
    from sessions.cli import install_service

    config = click.get_current_context().params["config"]
    for line in install_service.install(
        settings, given_flags(), config, user=user, name=name, folder=unit_dir, force=force
    ):
        click.echo(line)


def _count_phrase(conversations: int) -> str:
    return "1 conversation" if conversations == 1 else f"{conversations} conversations"


_PATH = click.Path(path_type=Path)
_FORCE = click.Option(["--force"], is_flag=True, help="Replace an existing file.")
_INSTALL = with_settings(
    install,
    click.Option(["--user"], is_flag=True, help="Write a user unit, which needs no sudo."),
    click.Option(["--name"], metavar="NAME", help="Call the unit and its folders sessions-NAME."),
    click.Option(["--unit-dir"], type=_PATH, metavar="DIR", help="Write the unit to this folder."),
    _FORCE,
)
_EXPORT = with_settings(
    export_,
    click.Argument(["file"], type=_PATH, required=False),
    click.Option(
        ["--owner"], metavar="NAME", help="Export only this API key name's conversations."
    ),
    _FORCE,
    only={"data_dir"},
)
_IMPORT = with_settings(
    import_,
    click.Argument(
        ["files"],
        type=click.Path(exists=True, allow_dash=True, path_type=Path),
        nargs=-1,
        required=True,
    ),
    click.Option(
        ["--owner"], metavar="NAME", help="Assign all conversations to this API key name."
    ),
    click.Option(
        ["--if-taken"],
        type=click.Choice(["fail", "skip", "replace"], case_sensitive=False),
        default="fail",
        show_default=True,
        help="What to do when a conversation's uuid already exists.",
    ),
    click.Option(
        ["--if-invalid"],
        type=click.Choice(["fail", "skip"], case_sensitive=False),
        help="What to do with an invalid record. By default it is skipped, except in an export.",
    ),
    click.Option(["as_json", "--json"], is_flag=True, help="Print the counts as JSON."),
    only={"data_dir", "template", "template_dir"},
)
_BACKUP = with_settings(
    backup, click.Argument(["file"], type=_PATH), _FORCE, only={"data_dir", "cache_dir"}
)
_CHECK = with_settings(
    check,
    click.Argument(["file"], type=click.Path(exists=True, path_type=Path), required=False),
    only={"data_dir"},
)
_COMMANDS = [
    serve,
    doctor,
    *terminal.COMMANDS,
    *terminal_bots.COMMANDS,
    _BACKUP,
    _CHECK,
    _EXPORT,
    _IMPORT,
    *model_tools.COMMANDS,
    click.Group("service", [_INSTALL], help="Set up the service under systemd."),
]


@click.group(context_settings=CONTEXT, commands=_COMMANDS)
@click.version_option(package_name="chat-sessions")
def main() -> None:
    """A conversation service for local language models."""
