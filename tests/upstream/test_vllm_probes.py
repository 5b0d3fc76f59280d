"""The engine in front of a router with a replica down, and of a vLLM that defers constraints."""

import json
from contextlib import ExitStack, closing

import pytest

from sessions.backends.loader import load_tokenizer
from sessions.config.loading import load_settings
from sessions.engine.base import Delta
from sessions.engine.cancellation import Cancellation, CancelReason
from sessions.errors import Unsupported, UpstreamFailed
from sessions.upstream import engine as engine_module
from sessions.upstream.engine import UpstreamEngine
from tests.support.engine import result, submit
from tests.support.server import eventually
from tests.support.tiny import build_tokenizer
from tests.support.vllm import Vllm

FIX = "without --reasoning-parser"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    size = build_tokenizer(folder).get_vocab_size()
    (folder / "config.json").write_text(json.dumps({"vocab_size": size}))
    return folder


@pytest.fixture
def vllm(folder):
    """One for each test, because an earlier engine's last probe may still be on its way."""
    with Vllm(folder) as vllm:
        yield vllm


@pytest.fixture
def start(folder, vllm, monkeypatch):
    def start():
        given = {"model": str(folder), "upstream": vllm.url, "upstream_retry": 0}
        settings = load_settings(given, environ={})
        engine = stack.enter_context(closing(UpstreamEngine(load_tokenizer(settings), settings)))
        eventually(lambda: vllm.probes)
        return engine

    monkeypatch.setattr(engine_module, "_HEALTH_PERIOD_SECONDS", 0.01)
    monkeypatch.setattr(engine_module, "_TICK_SECONDS", 0.005)
    with ExitStack() as stack:
        yield start


def ask(engine, prompt="Hi", **fields):
    return submit(engine, engine.model.tokenizer.encode(prompt), max_length=100, **fields)


def test_a_router_is_healthy_while_one_replica_is(start, vllm):
    vllm.health, vllm.readiness = 503, 200
    engine = start()
    eventually(lambda: vllm.readiness_checks > 3)
    assert engine.outage is None
    vllm.health, vllm.readiness = 200, 503
    eventually(lambda: engine.outage)
    assert result(ask(engine)).text == vllm.reply


def test_a_missing_readiness_is_asked_for_again_only_after_a_failure(start, vllm):
    engine = start()
    assert result(ask(engine)).text == vllm.reply
    assert vllm.readiness_checks == 1
    vllm.readiness, vllm.health = 200, 503
    eventually(lambda: vllm.readiness_checks > 2 and not engine.outage)


def test_the_operator_is_told_at_the_start_and_after_an_outage(start, vllm, caplog):
    vllm.defers = True
    engine = start()
    eventually(lambda: FIX in caplog.text)
    vllm.health = 503
    eventually(lambda: engine.outage)
    vllm.health = 200
    eventually(lambda: caplog.text.count(FIX) == 2)


@pytest.mark.parametrize("fault", [400, "hang"])
def test_a_failed_probe_at_the_start_blocks_nothing(start, vllm, caplog, fault):
    vllm.probe_faults = [fault]
    engine = start()
    assert result(ask(engine, choices=["yes", "no"])).text == "yes"
    assert not engine.outage and FIX not in caplog.text


def test_a_deferred_constraint_is_refused_before_any_text_breaks_it(start, vllm):
    engine = start()
    vllm.defers = True  # As after the restart of one replica, which is no outage.
    for field, value, fitting in [
        ("choices", ["yes", "no"], ""),
        ("choices", ["Hello"], "Hello"),
        ("choices", [f"{vllm.reply} Bye."], vllm.reply),
        ("regex", "[0-9]+", ""),
        ("grammar", 'root ::= "a"', ""),
        ("json_schema", CITY, ""),
    ]:
        text = ""
        with pytest.raises(Unsupported, match=f"{field}: .*{FIX}"):
            for event in ask(engine, "<think></think>Hi<think>", **{field: value}):
                text += event.text if isinstance(event, Delta) else ""
        assert fitting.startswith(text)


def test_a_constraint_after_a_closed_thought_needs_no_probe(start, vllm):
    vllm.defers = True
    engine = start()
    prompt = "Hi<think>Hm.</think>"
    assert result(ask(engine, prompt, json_schema=CITY)).text == '{"city": "Oslo"}'
    assert result(ask(engine, prompt, choices=["Zwölf 🙂", "no"])).text == "Zwölf 🙂"
    for vllm.reply in ('{\n  "city": "Oslo"\n}', '{"city":"Oslo"}'):  # Deferred, but they fit.
        assert result(ask(engine, json_schema=CITY)).text == vllm.reply
    assert len(vllm.probes) == 1


def test_a_reply_that_only_our_grammar_rejects_needs_a_probe_that_succeeds(start, vllm):
    engine = start()
    assert result(ask(engine, regex="[0-9]+", lora="pirate")).text == vllm.reply
    [asked], [_, probe] = vllm.seen, vllm.probes
    assert all(probe[name] == asked[name] for name in ("prompt", "model", "cache_salt"))
    vllm.probe_faults = ["hang"]
    cancellation = Cancellation()
    stream = ask(engine, regex="[0-9]+", cancellation=cancellation)
    eventually(lambda: len(vllm.probes) == 3)
    cancellation.cancel(CancelReason.REQUESTED)
    assert result(stream).reason == "cancelled"
    vllm.probe_faults = [(0, "abort")]
    with pytest.raises(UpstreamFailed):
        result(ask(engine, regex="[0-9]+"))
