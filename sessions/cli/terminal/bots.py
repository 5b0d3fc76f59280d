"""`sessions bots` and `sessions documents`."""

from pathlib import Path
from typing import Any

import click

from sessions.cli.terminal import output
from sessions.cli.terminal.calling import JSON, ClientCommand, connected, parse_fields

_NOT_PUT = ("created", "room_count", "document_count")


@click.command(cls=ClientCommand)
@click.argument("action", type=click.Choice(["show", "put", "rm"], False), required=False)
@click.argument("name", required=False)
@click.option("--system", metavar="TEXT", help="For put: the system prompt.")
@click.option(
    "--set",
    "fields",
    multiple=True,
    metavar="NAME=VALUE",
    callback=parse_fields,
    help="For put: a field such as timezone=Europe/Oslo. Repeatable.",
)
@click.option("--with-rooms", is_flag=True, help="For rm: also delete its rooms.")
@JSON
def bots(action: str | None, name: str | None, as_json: bool, **options: Any) -> None:
    """List the bots, or show, put or delete the one called NAME. put keeps what is not given."""
    from sessions.client import NotFound

    if action and not name:
        raise click.UsageError(f"Name the bot to {action}.")
    with connected(options["url"], options["key"]) as client:
        if not name:
            _write_list(client.bots(), ("name", "room_count", "document_count"), as_json)
        elif action == "show":
            output.write_json(client.bot(name).info(), indent=None if as_json else 2)
        elif action == "rm":
            client.bot(name).delete(with_rooms=options["with_rooms"])
            output.write(f"Deleted {output.one_line(name)}.")
        else:
            try:
                old = {k: v for k, v in client.bot(name).info().items() if k not in _NOT_PUT}
            except NotFound:
                old = {"name": name, "system": "", "updated": ""}
            given = {} if options["system"] is None else {"system": options["system"]}
            client.bot(
                old.pop("name"), if_updated=old.pop("updated"), **old | given | options["fields"]
            )
            output.write(f"Stored {output.one_line(name)}.")


@click.command(cls=ClientCommand)
@click.argument("bot")
@click.argument("action", type=click.Choice(["add", "show", "rm"], False), required=False)
@click.argument("names", metavar="[FILE... | TITLE...]", nargs=-1)
@JSON
def documents(
    bot: str, action: str | None, names: tuple[str, ...], as_json: bool, **server: Any
) -> None:
    """List a bot's documents, add text or Markdown FILEs, or show or delete some by TITLE.

    A file's title is its name without the suffix.
    """
    if action and not names:
        raise click.UsageError(f"Name the documents to {action}.")
    texts = _read(names) if action == "add" else {}
    with connected(**server) as client:
        stored = client.bot(bot).documents
        for title, text in texts.items():
            stored.put(title, text)
        for title in names if action != "add" else ():
            if action == "rm":
                stored.delete(title)
            else:
                output.write("\n".join(stored.get(title).splitlines()))
        if action != "show":
            _write_list(stored.list(), ("title", "characters", "passages"), as_json)


def _read(files: tuple[str, ...]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for path in map(Path, files):
        if path.stem in texts:
            raise click.UsageError(f"Two files would get the title {path.stem!r}. Rename one.")
        try:
            texts[path.stem] = path.read_text("utf-8-sig")
        except OSError as error:
            raise click.ClickException(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeError:
            raise click.ClickException(f"{path} is not text in UTF-8.") from None
    return texts


def _write_list(entries: list[dict[str, Any]], keys: tuple[str, ...], as_json: bool) -> None:
    if as_json:
        output.write_json(entries)
    else:
        header = [key.upper().replace("_COUNT", "S") for key in keys]
        output.write_columns(header, [[str(each[key]) for key in keys] for each in entries])


COMMANDS: list[click.Command] = [bots, documents]
