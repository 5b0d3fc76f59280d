"""FOREVER runs for over a minute, so a turn that is stored as cancelled was ended by the client."""

import asyncio
import signal
import threading
from contextlib import suppress

import pytest

from sessions.client import AsyncClient, Client
from tests.support.server import eventually, forever

ENDLESS = {"query": "FOREVER", "max_length": 0}


def endings(server, uuid):
    messages = server.get(f"/sessions/{uuid}")["messages"]
    return [each["stats"]["finish_reason"] for each in messages if each["role"] == "assistant"]


@pytest.mark.parametrize("way", ["break", "close", "exception"])
def test_leaving_a_stream_cancels_it(scripted, url, uuid, way):
    with Client(url) as client, suppress(ZeroDivisionError):
        stream = client.open(uuid).stream(**ENDLESS)
        for _ in stream:
            if way == "break":
                break
            if way == "exception":
                raise ZeroDivisionError
            stream.close()
    assert endings(scripted, uuid) == ["cancelled"]
    with pytest.raises(RuntimeError, match="read to its end"):
        print(stream.reply)


def test_ctrl_c_cancels_say(scripted, url, uuid):
    def interrupt(steps):
        eventually(lambda: scripted.steps > steps + 5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with Client(url) as client, pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt, args=[scripted.steps]).start()
        client.open(uuid).say(**ENDLESS)
    signal.signal(signal.SIGUSR1, before)
    assert endings(scripted, uuid) == ["cancelled"]


@pytest.mark.parametrize("way", ["break", "close", "exception", "task"])
def test_in_asyncio_it_does_so_even_as_the_program_ends(scripted, url, uuid, way):
    async def main():
        async with AsyncClient(url) as client:
            stream = (await client.open(uuid)).stream(**ENDLESS)
            async for _ in stream:
                if way == "break":
                    break
                if way == "exception":
                    raise ZeroDivisionError
                if way == "task":
                    asyncio.current_task().cancel()
                    await asyncio.sleep(60)
                await stream.close()

    with suppress(ZeroDivisionError, asyncio.CancelledError):
        asyncio.run(main())
    assert endings(scripted, uuid) == ["cancelled"]


def test_a_cancelled_task_ends_its_own_turn_and_not_the_one_ahead(scripted, url, uuid):
    async def main():
        async with AsyncClient(url) as client:
            chat = client.conversation(uuid)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(chat.say("Never mind"), 0.2)
            assert scripted.said(uuid) == []
            assert await chat.cancel() is True
            await chat.say("Hi")

    scripted.put(uuid=uuid)
    with forever(scripted, uuid):
        asyncio.run(main())
    assert scripted.said(uuid)[2:] == ["Never mind", "", "Hi", "ok"]


def test_a_stream_that_nobody_reads_starts_no_turn(client, scripted, uuid):
    chat = client.open(uuid)
    stream = chat.stream(**ENDLESS)
    stream.close()
    assert list(stream) == [] and chat.say("Hi").text == "ok"
    assert scripted.said(uuid) == ["Hi", "ok"]
