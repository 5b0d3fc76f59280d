"""A bot for many rooms that replies when mentioned. Each input line is `ROOM NICK TEXT`."""

import asyncio
import sys
from collections import defaultdict

from sessions.client import AsyncClient, SessionsError

PERSONA = "You are Cook, a ship's cook in a group chat. Be brief."
room_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)


async def on_message(client: AsyncClient, room: str, nick: str, text: str) -> None:
    async with room_locks[room]:  # Keeps each room in order, while rooms run concurrently.
        try:
            chat = await client.open(room, PERSONA)
            if "cook" in text.lower():
                reply = await chat.say(text, name=nick, max_length=60)
                print(room, "Cook:", reply.text.strip(), flush=True)
            else:
                await chat.append({"role": "user", "name": nick, "content": text})
        except SessionsError as error:
            print(room, "failed:", error, file=sys.stderr)


async def main() -> None:
    async with AsyncClient() as client, asyncio.TaskGroup() as tasks:
        while line := await asyncio.to_thread(sys.stdin.readline):
            if len(words := line.strip().split(maxsplit=2)) == 3:
                tasks.create_task(on_message(client, *words))


asyncio.run(main())
