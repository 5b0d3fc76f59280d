"""Programs written against a release keep working, and what it stored opens whole."""

import json
import logging
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress

import pytest

from sessions.config.loading import load_settings
from sessions.errors import StartError
from sessions.store.store import Store
from tests.released.record import export, send, start_server
from tests.released.surface import public_surface
from tests.support.server import BIN, ROOT

FORMATS = sorted((ROOT / "tests/data/releases").iterdir())
RELEASES = [folder for folder in FORMATS if (folder / "surface.json").exists()]
_BY_NAME = {"indirect": True, "ids": lambda folder: folder.name}
each_release = pytest.mark.parametrize("release", RELEASES, **_BY_NAME)

# These differ from run to run, or are prose for a person.
VARYING = {
    *("id", "item_id", "call_id", "created", "created_at", "completed_at", "rate", "timings"),
    *("cached_tokens", "build_info", "message"),
}

# From CHANGELOG.md: the defaults that have changed, and the fields that restore the old sampling.
NEW_DEFAULTS = {"repetition_penalty": 1, "reasoning": "separate"}
UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1}
REMOVED = re.compile("row.split", re.I)  # The changelog has the upgrade step.
UPGRADE_STEPS = {
    "/complete": {"repetition_penalty": 1.15},
    **dict.fromkeys(("/v1/completions", "/v1/chat/completions", "/v1/responses"), UNFILTERED),
}


@pytest.fixture(scope="module", params=FORMATS, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def server(release, tmp_path_factory):
    """Today's server on the release's database."""
    folder = tmp_path_factory.mktemp("released")
    shutil.copy(release / "sessions.db", folder)
    with closing(sqlite3.connect(folder / "sessions.db")) as db, db:
        db.execute("UPDATE receipts SET created = '9999'")  # They are kept for a day.
    with start_server(folder) as server:
        yield server


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_holds(now, then, where, varying=()):
    """`now` has all that `then` had. An object may have gained fields, but not `ignored`."""
    if isinstance(then, dict):
        assert isinstance(now, dict) and then.keys() <= now.keys(), where
        assert now.get("ignored") == then.get("ignored"), where
        for name, value in then.items():
            if name not in varying or (name == "message" and isinstance(value, dict)):
                assert_holds(now[name], value, f"{where} {name}", varying)
    elif isinstance(then, list):
        assert isinstance(now, list) and len(now) == len(then), where
        for index, (new, old) in enumerate(zip(now, then, strict=True)):
            assert_holds(new, old, f"{where}[{index}]", varying)
    else:
        assert now == then, where


@each_release
def test_all_that_the_docs_showed_is_still_there(release, server):
    server.complete("Hi")
    now = public_surface(server)
    for kind, facts in json.loads((release / "surface.json").read_text()).items():
        assert {fact for fact in facts if not REMOVED.search(fact)} <= set(now[kind]), kind


@each_release
def test_every_variable_is_still_read(release, caplog):
    for variable in json.loads((release / "surface.json").read_text())["variables"]:
        with caplog.at_level(logging.WARNING), suppress(StartError):
            load_settings(environ={} if REMOVED.search(variable) else {variable: "1"})
    assert "is no setting" not in caplog.text
    load_settings(environ={"SESSIONS_ABSENT": "1"})
    assert "is no setting" in caplog.text


@each_release
def test_each_api_keeps_its_defaults_names_and_errors(release, server):
    for exchange in lines((release / "stateless.jsonl").read_text()):
        request = exchange["request"]
        if request["path"] == "/model":
            exchange["reply"]["body"]["defaults"] |= NEW_DEFAULTS
        elif request["body"]:
            steps = UPGRADE_STEPS.get(request["path"], {})
            request["body"] = steps | request["body"]
        assert_holds(send(server, request), exchange["reply"], str(request)[:200], VARYING)


def test_the_database_reads_as_it_did(release, server):
    for exchange in lines((release / "reads.jsonl").read_text()):
        request = exchange["request"]
        varying = {"version", "instruction"}  # The summary's instruction is a default.
        assert_holds(send(server, request), exchange["reply"], request["path"], varying)


def test_a_retry_gets_the_stored_reply_and_changes_nothing(release, server):
    """Unless its message has changed since, or is quoted by a response of format 4."""
    erased = {"chat", "think", "append"}
    if release.name == "d458334":
        erased |= {"stream", "again", "edit", "calls", "result"}
    for exchange in lines((release / "retries.jsonl").read_text()):
        now, then = send(server, exchange["request"]), exchange["reply"]
        if exchange["request"]["key"] in erased:
            assert now["status"] == 409
            continue
        if isinstance(then["body"], list):  # A replayed stream has its text in one delta.
            now["body"], then["body"] = now["body"][-1], then["body"][-1]
        assert_holds(now, then, exchange["request"]["key"])
    recorded = lines((release / "export.jsonl").read_text())
    assert_holds(lines(export(server.folder)), recorded, "export")


@pytest.mark.slow
def test_the_export_imports_whole(release, tmp_path):
    command = [BIN / "sessions", "import", release / "export.jsonl", "--data-dir", tmp_path]
    subprocess.run(command, check=True)
    assert_holds(lines(export(tmp_path)), lines((release / "export.jsonl").read_text()), "export")


@pytest.mark.slow
def test_stored_windows_and_response_chains_go_on(release, tmp_path):
    recorded = lines((release / "export.jsonl").read_text())
    shutil.copy(release / "sessions.db", tmp_path)

    def window(conversations):
        return next(each["window"] for each in conversations if each["uuid"] == "long")

    with start_server(tmp_path) as server:
        assert server.chat("long", "More")["dropped_messages"] > 0
        assert window(lines(export(tmp_path))) == window(recorded)
        messages = [message for each in recorded for message in each["messages"]]
        for id in [message["response"]["id"] for message in messages if "response" in message]:
            body = {"input": "«On.»", "previous_response_id": id}
            reply = server.http.post("/v1/responses", json=body).json()
            assert reply["output"][0]["content"][0]["text"] == "On."


def test_the_migration_folds_the_stored_words_anew(tmp_path):
    shutil.copy(ROOT / "tests/data/releases/30f8a24/sessions.db", tmp_path)
    with closing(Store(tmp_path)) as store:
        found = [len(store.matching("ann", 9, None, q).found) for q in ("दिन", "दान", "hé")]
    assert found == [1, 0, 2]
