"""What the commands that call a server share. They import the client lazily."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from sessions.cli.terminal import output

if TYPE_CHECKING:
    from sessions.client import Client

JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class ClientCommand(click.Command):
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
def connected(url: str | None, key: str | None, retry_for: float = 0) -> Iterator["Client"]:
    from sessions.client import Client, SessionsError

    try:
        with Client(url, key, retry_for=retry_for) as client:
            yield client
    except SessionsError as error:
        output.write_error(error)
        raise SystemExit(1) from None


def parse_fields(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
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
