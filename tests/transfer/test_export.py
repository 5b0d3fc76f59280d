"""Export and import."""

import json
import shutil
import tracemalloc
from pathlib import Path

import pytest

from sessions.errors import StartError
from sessions.transfer import export
from tests.support.chat_files import exported
from tests.support.database import run
from tests.support.server import ROOT, SCRIPTED, Server

TURN = [{"role": "user", "content": "Hi é"}, {"role": "assistant", "content": "Yo"}]
SHARED = [{"from": "human", "value": "Hi é"}, {"from": "GPT", "value": "Yo"}]
LINE = json.dumps({"messages": TURN}, ensure_ascii=False)


@pytest.mark.slow
def test_an_export_round_trips_whole_into_a_running_server(tmp_path):
    with Server(tmp_path / "old", "-c", 128, command=SCRIPTED) as old:
        old.put(uuid="#a/é", template="chatml", settings={"logit_bias": [[5, False]], "stop": "x"})
        old.put(uuid=7, infix="\x1b\x7f\u2028\0")
        for n in range(8):
            old.chat(7, f"Line {n} 🙂", name="Ann", metadata={"n": [n, None, 2**70]})
        old.chat("#a/é", "Hi")
        old.put(uuid=7, resume=True, messages=[{"role": "system", "content": c} for c in "ab"])
        old.chat(7, "Again")
        assert "Wrote 2" in run(old.folder, "export", tmp_path / "all.jsonl").output
        with Server(tmp_path / "new", "-c", 128, command=SCRIPTED) as new:
            report = run(new.folder, "import", tmp_path / "all.jsonl", "--json").stdout
            assert json.loads(report) == {"imported": 2, "skipped": 0}
            assert run(new.folder, "export").stdout == (tmp_path / "all.jsonl").read_text()
            for path in ("?q=line", "/7", "/%23a%2Fé", "/7/prompt?query=a"):
                imported, original = (each.get("/sessions" + path) for each in (new, old))
                assert imported | {"revision": ""} == original | {"revision": ""}  # It is random.
            assert new.chat(7, "On")["reply_id"] == old.chat(7, "On")["reply_id"]
    assert (tmp_path / "all.jsonl").read_text().replace("\n", "").isprintable()


def test_the_export_format_is_byte_for_byte_the_released_one(tmp_path):
    release = ROOT / "tests/data/releases/d458334"
    recorded = (release / "export.jsonl").read_text()
    shutil.copy(release / "sessions.db", tmp_path)
    assert run(tmp_path, "export").stdout == recorded
    run(tmp_path / "imported", "import", release / "export.jsonl")
    assert run(tmp_path / "imported", "export").stdout == recorded


@pytest.mark.parametrize(
    "data",
    [
        LINE.encode(),
        b"\xef\xbb\xbf" + LINE.encode() + b"\r\n\r\n",
        json.dumps(TURN).encode(),
        json.dumps([each | {"provenance": "web", "pinned": "1 May"} for each in TURN]).encode(),
        json.dumps(
            {"messages": TURN, "memory": {"summary": "Hi"}, "summary": {"end": "noon"}}
        ).encode(),
        json.dumps(TURN, indent=1).encode(),
        json.dumps({"model": "any", "messages": TURN}, indent=2).encode(),
        json.dumps([{"id": "a_0", "conversations": SHARED}], indent=2).encode(),
        json.dumps([{"Conversations": SHARED}]).encode(),
        json.dumps([{"role": m["role"], "text": m["content"], "id": 2**60} for m in TURN]).encode(),
    ],
)
def test_other_programs_files_are_read_as_they_are_saved(tmp_path, data):
    assert run(tmp_path, "import", "-", input=data).output == "Imported 1 conversation.\n"
    [record] = exported(tmp_path)
    assert [{key: m[key] for key in ("role", "content")} for m in record["messages"]] == TURN
    assert (record["owner"], record["format"]["template"]) == ("default", "model")


@pytest.mark.parametrize(
    "data, problem",
    [
        (f"{LINE}\n\n{LINE[:-3]}\n{LINE}", "Line 3 is not valid JSON"),
        (f'{LINE}\n{{"messages": [{{"role": "narrator"}}]}}', "Line 2: messages[0].role should"),
        (f'[\n{LINE},\n{LINE},\n{{"text": 1}}\n]', "Record 3 is of no known kind"),
        (f"[\n{LINE},\n{LINE}", "Record 3 is not valid JSON"),
        (f'{LINE}\n{{"messages": [\n{LINE}\n{LINE}', "Line 2 is not valid JSON"),
        ('[{"role": "user", "body": "Hi"}]', "Line 1: messages[0] should have its text in content"),
        ('[{"role": "user", "stats": {"\\u001b[2J": []}}]', r"messages[0].stats.\x1b[2J"),
        (f"{LINE}\n7", "Line 2 is of no known kind"),
        (f"{LINE}\n".encode() + LINE.encode("cp1252"), "Line 2 is not UTF-8"),
        ('{"id": 1, "messages": []}\n' * 2, "Line 2 repeats the uuid '1'"),
        ('{"version": 99, "messages": []}', "newer release"),
        (f"[\n{LINE},\n{{oops}},\n{LINE}\n]", "Record 2 is not valid JSON"),
        ('{\n"messages": []\n}\n\n{\n"text": 1\n}', "Record 2 is of no known kind"),
        ('{"window": {"date": "soon", "key": "k"}, "messages": []}', "Line 1: window.date"),
        ("[" * 5000 + "]" * 5000, "Line 1 is nested too deep"),
        (f"[\n{LINE}]".encode("cp1252"), "The file is not UTF-8"),
    ],
)
def test_a_bad_record_is_named_and_nothing_is_stored(tmp_path, data, problem):
    result = run(tmp_path, "import", "-", "--if-invalid", "fail", input=data)
    assert result.exit_code and problem in result.stderr and "Nothing was imported" in result.stderr
    assert exported(tmp_path) == []


def test_an_export_that_jq_has_indented_imports_and_lone_surrogates_are_replaced(tmp_path):
    records = [{"messages": [{"role": "user", "content": text}]} for text in ("a🙂", "b\ud83d")]
    run(tmp_path, "import", "-", input="\n".join(json.dumps(each, indent=2) for each in records))
    assert [each["messages"][0]["content"] for each in exported(tmp_path)] == ["a🙂", "b\ufffd"]


def test_a_taken_uuid_fails_or_is_skipped_or_replaced_and_no_id_is_reused(tmp_path):
    shutil.copy(ROOT / "tests/data/format-1.db", tmp_path / "sessions.db")
    data = run(tmp_path, "export").stdout
    assert "--if-taken" in run(tmp_path, "import", "-", input=data).stderr
    assert "skipped 2" in run(tmp_path, "import", "-", "--if-taken", "skip", input=data).output
    run(tmp_path, "import", "-", "--if-taken", "replace", input=data)
    run(tmp_path, "import", "-", "--owner", "ann", input=data)
    records = exported(tmp_path)
    assert [record["owner"] for record in records] == ["default", "default", "ann", "ann"]
    assert [m["id"] for record in records for m in record["messages"]] == list(range(5, 13))
    assert records[3]["messages"][2]["query_id"] == 11
    assert len(run(tmp_path, "export", "--owner", "ann").stdout.splitlines()) == 2


def test_an_export_comes_back_whichever_limits_its_server_had(tmp_path):
    messages = [TURN[0] | {"metadata": "m" * 20_000}]
    record = {"uuid": "u" * 300, "settings": {"stop": ["s" * 2000] * 70}, "messages": messages}
    assert "at most 256" in run(tmp_path, "import", "-", input=json.dumps(record)).stderr
    run(tmp_path, "import", "-", input=json.dumps(record | {"version": 1}))
    [stored] = exported(tmp_path)
    assert (stored["uuid"], stored["settings"]) == (record["uuid"], record["settings"])
    assert stored["messages"][0]["metadata"] == messages[0]["metadata"]


def test_replies_keep_their_queries_in_a_long_copy(tmp_path):
    messages = [TURN[0]] + [
        TURN[n % 2] | {"id": 1000 + n, "query_id": 999 + n if n % 2 else None} for n in range(500)
    ]
    run(tmp_path, "import", "-", input=json.dumps(messages))
    stored = exported(tmp_path)[0]["messages"]
    assert [message["id"] for message in stored] == list(range(1, 502))
    assert [reply["query_id"] for reply in stored[2::2]] == list(range(2, 502, 2))


def test_an_export_to_a_full_disk_says_so(tmp_path):
    run(tmp_path, "import", "-", input=LINE)
    with Path("/dev/full").open("wb", 0) as out, pytest.raises(StartError, match="No space left"):
        export.export(tmp_path, out)


def test_export_holds_one_message_at_a_time(tmp_path):
    long = {"messages": [{"role": "user", "content": "word " * 1000}] * 1000}
    run(tmp_path, "import", "-", input=json.dumps(long))
    with (tmp_path / "out").open("wb") as out:
        tracemalloc.start()
        export.export(tmp_path, out)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 500_000 < 5_000_000 < out.tell()
