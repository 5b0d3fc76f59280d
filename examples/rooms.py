"""A bot with a memory for many rooms. Each input line is `ROOM NICK TEXT`.

It replies when it is mentioned. "Forget me" erases all that the speaker has said, in every room.
"""

import asyncio
import sys
from collections import defaultdict

from sessions.client import AsyncClient, SessionsError

PERSONA = "You are Cook, a ship's cook in a group chat. Be brief."
EXAMPLE_DIALOGUE = [  # Pinned, so that it sets the tone however long a room talks.
    {"role": "user", "name": "tom", "content": "Cook, is there any cake?", "pinned": True},
    {"role": "assistant", "content": "There is biscuit. Knock the weevils out.", "pinned": True},
]
MEMORY = {"recall": 512}  # Tokens for what has left the context window.
room_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)


async def answer(client: AsyncClient, room: str, nick: str, text: str) -> str | None:
    if text.lower().rstrip(".!") == "forget me":
        await client.erase_speaker(nick)
        return f"{nick}? Never heard of them."
    chat = await client.open(room, PERSONA, messages=EXAMPLE_DIALOGUE, memory=MEMORY)
    if "cook" in text.lower():
        return (await chat.say(text, name=nick, max_length=60)).text.strip()
    await chat.append({"role": "user", "name": nick, "content": text})
    return None


async def on_message(client: AsyncClient, room: str, nick: str, text: str) -> None:
    async with room_locks[room]:  # Keeps each room in order, while rooms run concurrently.
        try:
            if reply := await answer(client, room, nick, text):
                print(room, "Cook:", reply, flush=True)
        except SessionsError as error:
            print(room, "failed:", error, file=sys.stderr)


async def main() -> None:
    async with AsyncClient() as client, asyncio.TaskGroup() as tasks:
        while line := await asyncio.to_thread(sys.stdin.readline):
            if len(words := line.strip().split(maxsplit=2)) == 3:
                tasks.create_task(on_message(client, *words))


asyncio.run(main())
