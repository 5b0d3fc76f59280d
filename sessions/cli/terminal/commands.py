"""The commands that call a server, such as `chat` and `list`. They import the client lazily."""

from typing import TYPE_CHECKING, Any

import click

from sessions.cli.options import environ_without_keys
from sessions.cli.terminal import output
from sessions.cli.terminal.calling import JSON, ClientCommand, connected, parse_fields
from sessions.errors import StartError

if TYPE_CHECKING:
    from sessions.client import Summary

_LIMIT = click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=0),
    default=20,
    metavar="N",
    help="Maximum conversations to list. 0: all. [default: 20]",
)


@click.command(cls=ClientCommand)
@click.argument("uuid", required=False)
@click.option("--system", metavar="TEXT", help="A system prompt, which replaces the stored one.")
@click.option("--bot", metavar="NAME", help="Make the conversation a room of this bot.")
@click.option("--image", "images", metavar="FILE", multiple=True, help="First add this picture.")
@click.option(
    "--set",
    "fields",
    multiple=True,
    metavar="NAME=VALUE",
    callback=parse_fields,
    help="A sampling parameter for this chat, such as temperature=0.8. Repeatable.",
)
@click.option("--json", "as_json", is_flag=True, help="Print each reply as one line of JSON.")
def chat(
    uuid: str | None,
    system: str | None,
    bot: str | None,
    images: tuple[str, ...],
    fields: dict[str, Any],
    as_json: bool,
    **server: Any,
) -> None:
    """Chat in the conversation UUID, or in a new conversation.

    Type /help for the commands. From a pipe, each line is a turn and only the replies are printed.
    """
    from sessions.cli.terminal.chat import Chat

    # Open without retries, so that a wrong URL fails at once. The chat retries through restarts.
    with connected(**server) as client:
        uuid = client.open(uuid, system, bot=bot).uuid
    with connected(**server, retry_for=60) as client:
        loop = Chat(client.conversation(uuid), fields, as_json=as_json)
        if images:
            loop.add_pictures(list(images))
        loop.run()


@click.command("list", cls=ClientCommand)
@_LIMIT
@JSON
def list_conversations(limit: int, as_json: bool, **server: Any) -> None:
    """List the conversations, last used first."""
    with connected(**server) as client:
        _write_summaries(client.recent(limit=limit or None), as_json, "There are no conversations.")


@click.command(cls=ClientCommand)
@click.argument("words", nargs=-1, required=True)
@_LIMIT
@JSON
def search(words: tuple[str, ...], limit: int, as_json: bool, **server: Any) -> None:
    """Find conversations that have all WORDS in one message."""
    with connected(**server) as client:
        found = client.search(" ".join(words), limit=limit or None)
        _write_summaries(found, as_json, "No message has those words.")


@click.command(cls=ClientCommand)
@click.argument("uuid")
@JSON
def show(uuid: str, as_json: bool, **server: Any) -> None:
    """Print the conversation UUID, with each reply's provenance and the summary."""
    with connected(**server) as client:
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


@click.command(cls=ClientCommand)
@click.argument("uuids", metavar="UUID...", nargs=-1, required=True)
def rm(uuids: tuple[str, ...], **server: Any) -> None:
    """Delete conversations permanently."""
    from sessions.client import NotFound

    missed = False
    with connected(**server) as client:
        for uuid in dict.fromkeys(uuids):
            try:
                client.conversation(uuid).delete()
                output.write(f"Deleted {output.one_line(uuid)}.")
            except NotFound as error:
                output.write_error(error)
                missed = True
    if missed:
        raise SystemExit(1)


@click.command(cls=ClientCommand)
@click.argument(
    "action",
    type=click.Choice(["load", "unload", "pull", "rm"], case_sensitive=False),
    required=False,
)
@click.argument("name", required=False)
@JSON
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
    with connected(**server) as client:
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
