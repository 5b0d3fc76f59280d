"""The commands that call a server, such as `chat` and `list`. They import the client lazily."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from sessions.cli.options import environ_without_keys
from sessions.cli.terminal import output
from sessions.errors import StartError

if TYPE_CHECKING:
    from sessions.client import Client, Summary

_JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_LIMIT = click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=0),
    default=20,
    metavar="N",
    help="Maximum conversations to list. 0: all. [default: 20]",
)


class _ClientCommand(click.Command):
    """A command that calls a server, and so has the options --url and --key."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        url = "The server's URL. [default: SESSIONS_URL, or http://127.0.0.1:8013]"
        self.params += [
            click.Option(["--url"], metavar="URL", help=url),
            click.Option(["--key"], metavar="KEY", help="The API key. [default: SESSIONS_KEY]"),
        ]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Treat a negative uuid, such as the chat id -100123, as an argument and not as flags."""
        options = [each for each in self.params if isinstance(each, click.Option)]
        flags_with_value = {
            flag for option in options if not option.is_flag for flag in option.opts
        }
        end = args.index("--") if "--" in args else len(args)
        ids: list[str] = []
        others: list[str] = []
        for before, arg in zip(["", *args], args[:end], strict=False):
            if re.match(r"-\d", arg) and before not in flags_with_value:
                ids.append(arg)
            else:
                others.append(arg)
        if ids:
            args = [*others, "--", *ids, *args[end + 1 :]]
        return super().parse_args(ctx, args)


@contextmanager
def _client(url: str | None, key: str | None, retry_for: float = 0) -> Iterator["Client"]:
    from sessions.client import Client, SessionsError

    try:
        with Client(url, key, retry_for=retry_for) as client:
            yield client
    except SessionsError as error:
        output.write_error(error)
        raise SystemExit(1) from None


def _parse_fields(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    fields = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise click.BadParameter(f"{pair!r} should be NAME=VALUE, such as temperature=0.8.")
        if name in ("query", "uuid"):
            raise click.BadParameter(f"{name} is not a sampling parameter.")
        # Scalars stay text: the server converts numbers, and `stop=1` must mean the string "1".
        try:
            fields[name] = json.loads(value) if value.startswith(("[", "{", '"')) else value
        except ValueError:
            fields[name] = value
    return fields


@click.command(cls=_ClientCommand)
@click.argument("uuid", required=False)
@click.option("--system", metavar="TEXT", help="A system prompt, which replaces the stored one.")
@click.option(
    "--set",
    "fields",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_fields,
    help="A sampling parameter for this chat, such as temperature=0.8. Repeatable.",
)
@click.option("--json", "as_json", is_flag=True, help="Print each reply as one line of JSON.")
def chat(
    uuid: str | None, system: str | None, fields: dict[str, Any], as_json: bool, **server: Any
) -> None:
    """Chat in the conversation UUID, or in a new conversation.

    Type /help for the commands. From a pipe, each line is a turn and only the replies are printed.
    """
    from sessions.cli.terminal.chat import Chat

    # Open without retries, so that a wrong URL fails at once. The chat retries through restarts.
    with _client(**server) as client:
        uuid = client.open(uuid, system).uuid
    with _client(**server, retry_for=60) as client:
        Chat(client.conversation(uuid), fields, as_json=as_json).run()


@click.command("list", cls=_ClientCommand)
@_LIMIT
@_JSON
def list_conversations(limit: int, as_json: bool, **server: Any) -> None:
    """List the conversations, last used first."""
    with _client(**server) as client:
        _write_summaries(client.recent(limit=limit or None), as_json, "There are no conversations.")


@click.command(cls=_ClientCommand)
@click.argument("words", nargs=-1, required=True)
@_LIMIT
@_JSON
def search(words: tuple[str, ...], limit: int, as_json: bool, **server: Any) -> None:
    """Find conversations that have all WORDS in one message."""
    with _client(**server) as client:
        found = client.search(" ".join(words), limit=limit or None)
        _write_summaries(found, as_json, "No message has those words.")


@click.command(cls=_ClientCommand)
@click.argument("uuid")
@_JSON
def show(uuid: str, as_json: bool, **server: Any) -> None:
    """Print the conversation UUID, with each reply's provenance and the summary."""
    with _client(**server) as client:
        conversation = client.conversation(uuid)
        messages = conversation.messages()
        summary = conversation.summary()
        if as_json:
            whole = conversation.info() | {"messages": [each.raw for each in messages]}
            if summary:
                whole["summary"] = summary
            output.write_json(whole)
        else:
            output.write_messages(messages, with_details=True)
            if summary:
                output.write_summary(summary)


@click.command(cls=_ClientCommand)
@click.argument("uuids", metavar="UUID...", nargs=-1, required=True)
def rm(uuids: tuple[str, ...], **server: Any) -> None:
    """Delete conversations permanently."""
    from sessions.client import NotFound

    missed = False
    with _client(**server) as client:
        for uuid in dict.fromkeys(uuids):
            try:
                client.conversation(uuid).delete()
                output.write(f"Deleted {output.one_line(uuid)}.")
            except NotFound as error:
                output.write_error(error)
                missed = True
    if missed:
        raise SystemExit(1)


@click.command(cls=_ClientCommand)
@click.argument(
    "action",
    type=click.Choice(["load", "unload", "pull", "rm"], case_sensitive=False),
    required=False,
)
@click.argument("name", required=False)
@_JSON
@click.option("--data-dir", metavar="DIR", help="For pull and rm: the service's data folder.")
@click.option("--cache-dir", metavar="DIR", help="For pull and rm: the service's cache folder.")
@click.option("--config", metavar="FILE", help="For pull and rm: the service's TOML file.")
def models(action: str | None, name: str | None, as_json: bool, **options: Any) -> None:
    """List the server's models, after loading or unloading the one called NAME.

    `pull OWNER/REPO:Q4_K_M` downloads or updates a model from Hugging Face, for the service on this
    machine to offer. `rm NAME` deletes it.
    """
    server = {each: options.pop(each) for each in ("url", "key")}
    if action and not name:
        raise click.UsageError(f"Name the model to {action}.")
    if name and action in ("pull", "rm"):
        if server["url"]:
            raise click.UsageError(f"Run {action} on the service's own machine, without --url.")
        _change_pulled(action, name, **options)
        return
    with _client(**server) as client:
        if name:
            (client.load_model if action == "load" else client.unload_model)(name)
        offered = client.models()
    if as_json:
        output.write_json(offered)
    else:
        output.write_models(offered)


def _change_pulled(action: str, name: str, config: str | None, **folders: str | None) -> None:
    from sessions.cli import pull
    from sessions.config.loading import load_settings

    try:
        given = {setting: value for setting, value in folders.items() if value}
        settings = load_settings(given, config, environ_without_keys())
        output.write((pull.pull if action == "pull" else pull.remove)(settings, name))
    except (StartError, OSError) as error:
        raise click.ClickException(str(error)) from None


def _write_summaries(found: list["Summary"], as_json: bool, if_none: str) -> None:
    if as_json:
        output.write_json([each.raw for each in found])
    elif found:
        output.write_table(found)
    else:
        output.note(if_none)


COMMANDS: list[click.Command] = [chat, list_conversations, show, search, rm, models]
