"""`sessions chat`: a person at a terminal, or lines from a pipe."""

import signal
import sys
from contextlib import suppress
from typing import Any

from sessions.cli.terminal.output import complain, note, one_line, write, write_json, write_messages
from sessions.client import Conversation, Diverged, Reply, SessionsError, Stream

_RECALLED_MESSAGES = 6
_HELP = """\
/undo           Take back the last turn.
/retry          Replace the last reply.
/prompt [TEXT]  Show what the model is sent, if you say TEXT next.
/quit           Leave, as Ctrl-D does.
Ctrl-C stops a reply. To send a line that starts with /, type //."""


class Chat:
    def __init__(self, conversation: Conversation, fields: dict[str, Any], *, as_json: bool):
        self._conversation, self._fields, self._as_json = conversation, fields, as_json

    def run(self) -> None:
        # A turn outlives a client that just dies, so these unwind and cancel it.
        for number in (signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        if sys.stdin.isatty():
            self._converse()
            return
        for raw in sys.stdin.buffer:
            # Piped lines may be anyone's, so none of them is a command.
            if (line := raw.decode("utf-8-sig", "replace").rstrip("\r\n")).strip():
                self._say(line)

    def _converse(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` editing and history.)

        on_screen = sys.stdout.isatty()
        note(f"Conversation {one_line(self._conversation.uuid)}. Type /help for the commands.")
        if on_screen and not self._as_json:
            write_messages(self._conversation.messages()[-_RECALLED_MESSAGES:])
        while True:
            try:
                self._obey(input("> " if on_screen else ""))
            except KeyboardInterrupt:
                note("")
            except SessionsError as error:
                complain(error)
            except EOFError:
                note("")
                return

    def _obey(self, line: str) -> None:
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
                note(f"Removed {_messages(count)}." if count else "There is nothing to undo.")
            case "/retry" if not rest:
                self._print(self._conversation.stream_regenerate(**self._fields))
            case "/prompt":
                prompt = self._conversation.prompt(rest, **self._fields)
                write(prompt["text"])
                used = f"{len(prompt['tokens'])} of {prompt['context_length']} tokens"
                note(f"[{used}, {_messages(prompt['dropped_messages'])} left out]")
            case "/quit" | "/exit":
                raise EOFError
            case "/help":
                note(_HELP)
            case _:
                note(f"{one_line(line.strip())} is not a command. Type /help for the list.")

    def _say(self, line: str) -> None:
        self._print(self._conversation.stream(line, **self._fields))

    def _print(self, stream: Stream) -> None:
        try:
            reply = self._follow(stream)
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

    def _follow(self, stream: Stream) -> Reply:
        """Print the text as it comes, without the white space around it."""
        held, begun = "", False
        try:
            with stream:
                for delta in stream:
                    held = (held + delta if begun else delta.lstrip()).replace("\r\n", "\n")
                    if (ready := held.rstrip()) and not self._as_json:
                        begun, held = True, held[len(ready) :]
                        write(ready, end="")
        except SessionsError:
            if begun:
                write()
            raise
        if not self._as_json:
            write()
        return stream.reply


def _messages(count: int) -> str:
    return "1 message" if count == 1 else f"{count} messages"
