"""`sessions chat`, which is interactive on a terminal and line by line from a pipe."""

import signal
import sys
import warnings
from contextlib import suppress
from typing import Any

from sessions.cli.terminal.output import (
    note,
    one_line,
    write,
    write_dimmed,
    write_error,
    write_json,
    write_messages,
)
from sessions.client import (
    Conflict,
    Conversation,
    Delta,
    Diverged,
    Reply,
    SessionsError,
    SessionsWarning,
    Stream,
)

_MESSAGES_SHOWN = 6
_HELP = """\
/undo           Remove the last turn.
/retry          Regenerate the last reply.
/continue       Extend the last reply.
/image FILE     Add a picture, which your next line can ask about.
/prompt [TEXT]  Show the prompt that sending TEXT would produce.
/quit           Exit, as Ctrl-D does.
Ctrl-C stops a reply. To send a line that starts with /, type //."""


class Chat:
    """A chat loop on one conversation. `fields` are the sampling parameters of its turns."""

    def __init__(self, conversation: Conversation, fields: dict[str, Any], *, as_json: bool):
        self._conversation = conversation
        self._fields = dict(fields)
        if "reasoning" not in map(str.lower, fields):  # The server ignores the case of a name.
            self._fields["reasoning"] = "separate"
        warnings.simplefilter("ignore", SessionsWarning)  # The chat has its own notes for these.
        self._as_json = as_json
        self._last_id: int | None = None
        """The last message that the user knows of. Commands change nothing beyond it."""
        self._known_ids: set[int | None] = set()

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

    def add_pictures(self, paths: list[str]) -> None:
        [added] = self._conversation.append({"role": "user", "content": "", "images": paths})
        self._known_ids.add(added.id)
        self._last_id = added.id

    def _run_interactively(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401  (Gives `input` line editing and history.)

        on_screen = sys.stdout.isatty()
        note(f"Conversation {one_line(self._conversation.uuid)}. Type /help for the commands.")
        self._catch_up(on_screen)
        while True:
            try:
                self._run_line(input("> " if on_screen else ""), on_screen)
            except KeyboardInterrupt:
                note("")
            except SessionsError as error:
                write_error(error)
            except EOFError:
                note("")
                return

    def _run_line(self, line: str, on_screen: bool) -> None:
        try:
            self._handle_line(line)
        except KeyboardInterrupt:
            self._last_id = None  # The partial turn is stored under ids that never arrived.
            raise
        except Conflict as error:
            if error.raw.get("field") != "if_last":
                raise
            self._catch_up(on_screen)
            note("[Another client has changed the conversation. Repeat the command to go ahead.]")

    def _catch_up(self, on_screen: bool) -> None:
        """Take note of the stored messages, and show the newest ones."""
        messages = self._conversation.messages()
        if on_screen and not self._as_json:
            write_messages(messages[-_MESSAGES_SHOWN:])
        self._known_ids = {message.id for message in messages}
        self._last_id = messages[-1].id if messages else None

    def _note_last_message(self) -> None:
        """After a command. If that message is another client's, the next command first shows it."""
        newest = self._conversation.info()["messages"]
        last_id = newest[-1]["id"] if newest else None
        if last_id is None or last_id in self._known_ids or self._last_id is None:
            self._last_id = last_id

    def _handle_line(self, line: str) -> None:
        command, _, rest = line.strip().partition(" ")
        guarded = self._fields | {"if_last": self._last_id}
        match command.lower():
            case "":
                pass
            case word if not word.startswith("/"):
                self._say(line)
            case word if word.startswith("//"):
                self._say(line.replace("/", "", 1))
            case "/undo" if not rest:
                count = len(self._conversation.undo(if_last=self._last_id))
                note(f"Removed {_count_phrase(count)}." if count else "There is nothing to undo.")
                self._note_last_message()
            case "/retry" if not rest:
                self._write_reply(self._conversation.stream_regenerate(**guarded))
                self._note_last_message()
            case "/continue" if not rest:
                self._write_reply(self._conversation.stream_continue(**guarded))
            case "/image" if rest:
                self.add_pictures([rest.strip().strip("'\"")])  # A dropped file comes in quotes.
                note("[The picture was added.]")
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
        reply = self._write_reply(self._conversation.stream(line, **self._fields))
        self._last_id = reply.reply_id
        # Only here: /retry and /continue also ignore valid fields of a turn, such as `name`.
        for name in reply.raw.get("ignored", ()):
            meant = reply.raw.get("did_you_mean", {}).get(name)
            hint = f" Did you mean {one_line(meant)}?" if meant else ""
            note(f"[The server does not know the field {one_line(name)}.{hint}]")
            self._fields.pop(name, None)

    def _write_reply(self, stream: Stream) -> Reply:
        try:
            with stream:
                if self._as_json:
                    list(stream)
                else:
                    _write_deltas(stream)
            reply = stream.reply
        except Diverged as error:
            reply = error.reply
            if not self._as_json:
                note("[The server restarted and wrote this reply instead.]")
                write(reply.text.strip())
        self._known_ids |= {reply.query_id, reply.reply_id}
        if self._as_json:
            write_json(reply.raw)
            return reply
        if labels := [
            " > ".join(filter(None, (s["document"], s["heading"]))) for s in reply.sources
        ]:
            note(f"[Sources: {one_line('; '.join(dict.fromkeys(labels)))}]")
        if reply.finish_reason == "length":
            hint = "Type /continue, or start" if sys.stdin.isatty() else "Start"
            note(f"[The reply reached its limit. {hint} with --set max_length=N.]")
        return reply


class _Trimmer:
    """Strips the leading and trailing white space of a text that arrives in pieces."""

    def __init__(self) -> None:
        self.has_started = False
        self._held = ""  # Trailing white space, which is released only if more text follows.

    def feed(self, piece: str) -> str:
        text = self._held + piece if self.has_started else piece.lstrip()
        text = text.replace("\r\n", "\n")
        ready = text.rstrip()
        self._held = text[len(ready) :]
        if ready:
            self.has_started = True
        return ready


def _write_deltas(stream: Stream) -> None:
    """Print a reply as it streams. Its thought is shown only if standard error is a terminal."""
    deltas = stream.deltas() if sys.stderr.isatty() else (Delta(text=text) for text in stream)
    thought = _Trimmer()
    answer = _Trimmer()
    is_in_thought = False
    try:
        for delta in deltas:
            if reasoning := thought.feed(delta.reasoning):
                write_dimmed(reasoning if is_in_thought else f"[Thinking] {reasoning}")
                is_in_thought = True
            if text := answer.feed(delta.text):
                if is_in_thought:
                    note("\n")
                    is_in_thought = False
                write(text, end="")
    except SessionsError:
        if is_in_thought:
            note("")
        if answer.has_started:
            write()
        raise
    if is_in_thought:
        note("")
    write()


def _count_phrase(count: int) -> str:
    return "1 message" if count == 1 else f"{count} messages"
