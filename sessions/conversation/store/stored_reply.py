"""The JSON form in which an idempotency record keeps a turn's reply.

These keys are a storage format. Keep each of them, and read a new key with a default.
"""

from typing import Any

from sessions.conversation.records import Json, Reply
from sessions.engine.base import Finished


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
            "logprobs": finished.logprobs,
            "reasoning": finished.reasoning,
            "tool_calls": finished.tool_calls,
        },
        "prompt_tokens": reply.prompt_tokens,
        "model": reply.model,
        "kind": reply.kind,
        "stream": reply.stream,
        "dropped_messages": reply.dropped_messages,
        "query_id": reply.query_id,
        "reply_id": reply.reply_id,
        "content": reply.content,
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
            logprobs=finished.get("logprobs", ()),
            reasoning=finished.get("reasoning", ""),
            tool_calls=finished.get("tool_calls", ()),
        ),
        prompt_tokens=stored["prompt_tokens"],
        model=stored["model"],
        kind=stored["kind"],
        stream=stored["stream"],
        dropped_messages=stored.get("dropped_messages", 0),
        query_id=stored["query_id"],
        reply_id=stored["reply_id"],
        content=stored.get("content"),
        replayed=True,
    )
