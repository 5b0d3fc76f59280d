"""An upstream as one of several models."""

from contextlib import closing

import pytest

from sessions.config.loading import load_settings
from sessions.engine.cancellation import Cancellation
from sessions.errors import ModelFailed
from sessions.service import build_service
from tests.support.scripted import ScriptedBackend, reciting
from tests.support.server import free_port
from tests.support.vllm import Vllm


def test_the_first_request_finds_an_adapter_and_an_outage_shows_no_key(tmp_path, checkpoint):
    with Vllm(checkpoint) as vllm:
        up = {"model": str(checkpoint), "upstream": vllm.url}
        down = up | {"upstream": f"127.0.0.1:{free_port()}", "upstream_retry": 0}
        tables = {"up": up, "down": down | {"upstream_key": "secret"}}
        given = {"models": tables, "data_dir": tmp_path / "data", "cache_dir": tmp_path / "cache"}
        backend = ScriptedBackend(reciting(b"ok"))
        with closing(build_service(load_settings(given, environ={}), lambda _: backend)) as service:
            assert service.models.choose("up:pirate").adapter == "pirate"
            with pytest.raises(ModelFailed, match="'down' could not be loaded") as raised:
                service.pool.load(service.models.require("down").model, Cancellation())
            assert "secret" not in str(raised.value)
