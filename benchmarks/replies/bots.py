"""One group-chat bot, written for this service and for llama-server."""

from dataclasses import dataclass, field
from uuid import uuid4

from benchmarks.servers import Json, RequestFailed, Server

_MAX_TOKENS = 40  # About one line of a chat.


@dataclass(frozen=True)
class Said:
    """A reply: the text that the bot would post, and its tool calls."""

    text: str
    calls: list[Json] = field(default_factory=list)


class Bot:
    """A room's bot. Apart from the seed, it leaves sampling on the server's defaults.

    With `brief`, it turns thinking off and limits the length, as a chat bot would.
    """

    def __init__(self, server: Server, seed: int, *, brief: bool) -> None:
        self._server = server
        self._seed = 1000 * seed
        self._brief = {
            "max_tokens": _MAX_TOKENS,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        if not brief:
            self._brief = {}

    def _fields(self) -> Json:
        self._seed += 1
        return {"seed": self._seed, **self._brief}


class OurBot(Bot):
    """Follows docs/bots.md."""

    def open(self, persona: str, tools: list[Json], recall: int) -> None:
        self._uuid = str(uuid4())
        setup = {"tools": tools, "memory": {"recall": recall}, "settings": self._brief}
        messages = [{"role": "system", "content": persona}]
        self._server.call("PUT", "/prompt", {"uuid": self._uuid, "messages": messages, **setup})

    def hear(self, *lines: tuple[str, str]) -> None:
        self._append(*({"role": "user", "name": name, "content": text} for name, text in lines))

    def answer(self, name: str, text: str, context: str = "") -> Said:
        return self._chat(name=name, query=text, context=context)

    def report(self, calls: list[Json], result: str, tool_choice: str) -> Said:
        self._append(*({"role": "tool", "tool_call_id": c["id"], "content": result} for c in calls))
        return self._chat(tool_choice=tool_choice)

    def undo(self) -> None:
        self._server.call("POST", f"/sessions/{self._uuid}/undo")

    def _append(self, *messages: Json) -> None:
        self._server.call("POST", f"/sessions/{self._uuid}/messages", {"messages": messages})

    def _chat(self, **fields: object) -> Said:
        reply = self._server.call("POST", "/chat", {"uuid": self._uuid, **fields, **self._fields()})
        return Said(reply["text"], reply.get("tool_calls", []))


class PeerBot(Bot):
    """Keeps the history, writes the names into it, and drops its older half when it is too long."""

    def open(self, persona: str, tools: list[Json], recall: int) -> None:
        self._messages: list[Json] = [{"role": "system", "content": persona}]
        self._tools = {"tools": tools} if tools else {}

    def hear(self, *lines: tuple[str, str]) -> None:
        self._messages += [{"role": "user", "content": f"{name}: {text}"} for name, text in lines]

    def answer(self, name: str, text: str, context: str = "") -> Said:
        self.hear((name, text))
        query = self._messages[-1]
        line = query["content"]
        query["content"] = f"{context}\n\n{line}".lstrip()
        said = self._chat()
        query["content"] = line
        return said

    def report(self, calls: list[Json], result: str, tool_choice: str) -> Said:
        self._messages += [
            {"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls
        ]
        return self._chat(tool_choice=tool_choice)

    def undo(self) -> None:
        del self._messages[-2:]

    def _chat(self, **own: object) -> Said:
        fields = self._fields() | self._tools | own
        while True:
            try:
                body = {"messages": self._messages, **fields}
                reply = self._server.call("POST", "/v1/chat/completions", body)
            except RequestFailed as refusal:
                if "exceed_context_size" in str(refusal):
                    self._drop_older_half()
                    continue
                message = {"role": "assistant", "content": ""}  # It could not parse its own reply.
            else:
                message = reply["choices"][0]["message"]
            self._messages.append(message)
            return Said(message.get("content") or "", message.get("tool_calls") or [])

    def _drop_older_half(self) -> None:
        later = range(len(self._messages) // 2, len(self._messages))
        del self._messages[1 : next(at for at in later if self._messages[at]["role"] == "user")]
