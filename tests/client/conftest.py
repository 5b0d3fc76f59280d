import asyncio
import inspect
import os
import re
from collections.abc import AsyncIterable

import pytest

from sessions.client import AsyncBot, AsyncClient, AsyncConversation, Client
from tests.support.openai_client import RECITING
from tests.support.server import Server


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith("SESSIONS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("scripted"), command=RECITING) as server:
        yield server


@pytest.fixture
def url(scripted):
    return str(scripted.http.base_url)


@pytest.fixture
def uuid(request):
    return re.sub(r"\W", "_", request.node.name)[:200]


class Driven:
    """An asyncio object behind blocking calls, so that one test covers both clients."""

    def __init__(self, runner, target):
        self._runner, self._target = runner, target

    def __getattr__(self, name):
        found = getattr(self._target, name)
        if name == "documents":
            return Driven(self._runner, found)
        return (lambda *a, **k: self._result(found(*a, **k))) if callable(found) else found

    def __iter__(self):
        pieces = aiter(self._target)
        while (text := self._result(anext(pieces, None))) is not None:
            yield text

    def _result(self, value):
        async def awaited():
            return await value if inspect.isawaitable(value) else value

        result = self._runner.run(awaited())
        is_async = isinstance(result, AsyncBot | AsyncConversation | AsyncIterable)
        return Driven(self._runner, result) if is_async else result


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    clients = []

    def connect(*args, **options):
        if request.param == "blocking":
            clients.append(Client(*args, **options))
        else:
            clients.append(Driven(runner, AsyncClient(*args, **options)))
        return clients[-1]

    with asyncio.Runner() as runner:
        yield connect
        for client in clients:
            client.close()


@pytest.fixture
def client(connect, url):
    return connect(url)
