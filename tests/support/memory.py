"""A scripted model that writes summaries, and conversations long enough to need them."""

import re

from sessions.caller import Caller
from sessions.records import Message
from tests.support.engine import settle
from tests.support.erasure import KINDS
from tests.support.scripted import EOS, ByteTokenizer, ScriptedBackend

INSTRUCTION = "SUM UP"
CAT = "My cat is called Biscuit."


def summarising(tokens, adapter):
    """Asked to sum up, it names the first and last line that it knows of. Else it says `Fine.`"""
    text = bytes(token for token in tokens if token < 256).decode(errors="replace")
    said = re.split(r"ASSISTANT:|assistant\n", text)[-1]
    prompt = text.removesuffix(said)
    reply = "Fine."
    if INSTRUCTION in prompt[-40:]:
        numbers = [int(number) for number in re.findall(r"[Ll]ine (\d+)", prompt)] or [0]
        reply = f"From line {min(numbers)} to line {max(numbers)}."
    return reply.encode()[len(said)] if len(said) < len(reply) else EOS


def backend(kind="full", template=None, model=summarising, **options):
    tokenizer = ByteTokenizer(chat_template=template)
    return ScriptedBackend(model, tokenizer, **{"context": 1024} | KINDS[kind] | options)


def lines(numbers, name=None):
    return [Message("user", f"Line {number}, about nothing much.", name) for number in numbers]


def rest(bot):
    """Wait for all that happens in idle time."""
    assert bot.service.idle_work.wait_until_done(60)
    settle(bot.engine)


def append(bot, *messages):
    result = bot.conversations.change(
        bot.conversation_id, lambda editor: {"added": editor.append(messages)}, Caller()
    )
    return result["added"]


def stored(bot):
    with bot.service.store.history(bot.conversation_id) as history:
        return history.conversation
