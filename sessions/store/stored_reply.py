"""The JSON form in which an idempotency record keeps a turn's reply.

These keys are a storage format. Keep each of them, and read a new key with a default.
"""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

from sessions.engine.base import Finished, TokenLogprob, pack_top
from sessions.records import Json, Passage, Reply


def reply_to_json(reply: Reply) -> Json:
    finished = reply.finished
    return {
        "finished": {
            "text": finished.text,
            "tokens": finished.tokens,
            "reason": finished.reason,
            "stop_text": finished.stop_text,
            "cached_tokens": finished.cached_tokens,
            "seconds": finished.seconds,
            **logprobs_to_json(finished.logprobs),
            "reasoning": finished.reasoning,
            "tool_calls": finished.tool_calls,
            "name": finished.name,
            "warning": finished.warning,
        },
        "prompt_tokens": reply.prompt_tokens,
        "model": reply.model,
        "kind": reply.kind,
        "stream": reply.stream,
        "dropped_messages": reply.dropped_messages,
        "query_id": reply.query_id,
        "reply_id": reply.reply_id,
        "content": reply.content,
        "recalled": reply.recalled,
        "recalled_elsewhere": reply.recalled_elsewhere,
        "sources": [passage.id for passage in reply.sources],  # Their text goes with its document.
    }


def reply_from_json(stored: dict[str, Any]) -> Reply:
    finished = stored["finished"]
    return Reply(
        finished=Finished(
            text=finished["text"],
            tokens=finished["tokens"],
            reason=finished["reason"],
            stop_text=finished["stop_text"],
            cached_tokens=finished["cached_tokens"],
            seconds=finished["seconds"],
            logprobs=logprobs_from_json(finished),
            reasoning=finished.get("reasoning", ""),
            tool_calls=finished.get("tool_calls", ()),
            name=finished.get("name"),
            warning=finished.get("warning", ""),
        ),
        prompt_tokens=stored["prompt_tokens"],
        model=stored["model"],
        kind=stored["kind"],
        stream=stored["stream"],
        dropped_messages=stored.get("dropped_messages", 0),
        query_id=stored["query_id"],
        reply_id=stored["reply_id"],
        content=stored.get("content"),
        recalled=stored.get("recalled", ()),
        recalled_elsewhere=stored.get("recalled_elsewhere", ()),
        sources=[*map(Passage, stored.get("sources", ()))],
        replayed=True,
    )


def logprobs_to_json(logprobs: Sequence[TokenLogprob]) -> Json:
    """The tokens' texts are kept too, as another model may be serving when they are read."""
    if not logprobs:
        return {}
    ids = {each.id for each in logprobs} | {id for each in logprobs for id, _ in each.top}
    packed = [(each.id, each.logprob, b64encode(each.packed_top).decode()) for each in logprobs]
    return {"packed_logprobs": packed, "token_texts": [(id, logprobs[0].text_of(id)) for id in ids]}


def logprobs_from_json(stored: Json) -> list[TokenLogprob]:
    texts: dict[int, str] = dict(stored.get("token_texts", ()))
    logprobs = [
        TokenLogprob(id, logprob, b64decode(top), texts.__getitem__)
        for id, logprob, top in stored.get("packed_logprobs", ())
    ]
    for entry in stored.get("logprobs", ()):  # Earlier releases stored the native API's form.
        texts.update((each["id"], each["token"]) for each in (entry, *entry["top"]))
        top = pack_top((each["id"], each["logprob"]) for each in entry["top"])
        logprobs.append(TokenLogprob(entry["id"], entry["logprob"], top, texts.__getitem__))
    return logprobs
