"""`sessions chat`, which is interactive on a terminal and line by line from a pipe."""

import signal
import sys
from contextlib import suppress
from typing import Any

from sessions.cli.terminal.output import (
    note,
    one_line,
    write,
    write_error,
    write_json,
    write_messages,
)
from sessions.client import Conversation, Diverged, Reply, SessionsError, Stream

_MESSAGES_SHOWN_AT_START = 6
_HELP = """\
/undo           Remove the last turn.
/retry          Regenerate the last reply.
/prompt [TEXT]  Show the prompt that sending TEXT would produce.
/quit           Exit, as Ctrl-D does.
Ctrl-C stops a reply. To send a line that starts with /, type //."""


class Chat:
    """A chat loop on one conversation. `fields` are the sampling parameters of its turns."""

    def __init__(self, conversation: Conversation, fields: dict[str, Any], *, as_json: bool):
        self._conversation = conversation
        self._fields = fields
        self._as_json = as_json

    def run(self) -> None:
        # The server finishes a turn whose client dies. Exiting by exception cancels the turn.
        for number in (signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        if sys.stdin.isatty():
            self._run_interactively()
            return
        for raw in sys.stdin.buffer:
            # Piped input may be untrusted, so it is never read as a slash command.
            line = raw.decode("utf-8-sig", "replace").rstrip("\r\n")
            if line.strip():
                self._say(line)

    def _run_interactively(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401  (Gives `input` line editing and history.)

        on_screen = sys.stdout.isatty()
        note(f"Conversation {one_line(self._conversation.uuid)}. Type /help for the commands.")
        if on_screen and not self._as_json:
            write_messages(self._conversation.messages()[-_MESSAGES_SHOWN_AT_START:])
        while True:
            try:
                self._handle_line(input("> " if on_screen else ""))
            except KeyboardInterrupt:
                note("")
            except SessionsError as error:
                write_error(error)
            except EOFError:
                note("")
                return

    def _handle_line(self, line: str) -> None:
        command, _, rest = line.strip().partition(" ")
        match command.lower():
            case "":
                pass
            case word if not word.startswith("/"):
                self._say(line)
            case word if word.startswith("//"):
                self._say(line.replace("/", "", 1))
            case "/undo" if not rest:
                count = len(self._conversation.undo())
                note(f"Removed {_count_phrase(count)}." if count else "There is nothing to undo.")
            case "/retry" if not rest:
                self._write_reply(self._conversation.stream_regenerate(**self._fields))
            case "/prompt":
                prompt = self._conversation.prompt(rest, **self._fields)
                write(prompt["text"])
                used = f"{len(prompt['tokens'])} of {prompt['context_length']} tokens"
                note(f"[{used}, {_count_phrase(prompt['dropped_messages'])} left out]")
            case "/quit" | "/exit":
                raise EOFError
            case "/help":
                note(_HELP)
            case _:
                note(f"{one_line(line.strip())} is not a command. Type /help for the list.")

    def _say(self, line: str) -> None:
        self._write_reply(self._conversation.stream(line, **self._fields))

    def _write_reply(self, stream: Stream) -> None:
        try:
            reply = self._write_deltas(stream)
        except Diverged as error:
            reply = error.reply
            if not self._as_json:
                note("[The server restarted and wrote this reply instead.]")
                write(reply.text.strip())
        if self._as_json:
            write_json(reply.raw)
        elif reply.finish_reason == "length":
            note("[The reply reached its limit. Start with --set max_length=N for another.]")
        for name in reply.raw.get("ignored", ()):
            note(f"[The server does not know the field {one_line(name)}.]")
            self._fields.pop(name, None)

    def _write_deltas(self, stream: Stream) -> Reply:
        """Print the reply as it streams, without its leading and trailing white space."""
        held = ""  # Trailing white space, which is printed only if more text follows.
        has_written = False
        try:
            with stream:
                for delta in stream:
                    text = held + delta if has_written else delta.lstrip()
                    text = text.replace("\r\n", "\n")
                    ready = text.rstrip()
                    held = text[len(ready) :]
                    if ready and not self._as_json:
                        write(ready, end="")
                        has_written = True
        except SessionsError:
            if has_written:
                write()
            raise
        if not self._as_json:
            write()
        return stream.reply


def _count_phrase(count: int) -> str:
    return "1 message" if count == 1 else f"{count} messages"
