"""What holds for every kind of file: names, the summary, errors, and going on with a chat."""

import json
import random
import re
from urllib.parse import quote

import pytest

from sessions.errors import StartError
from sessions.transfer import json_records
from sessions.transfer.kinds import KINDS
from tests.support.chat_files import (
    MENU_CALL,
    chatgpt,
    chatgpt_message,
    exported,
    first_texts,
    in_every_format,
    lines,
    open_webui,
    sharegpt,
    tavern_header,
    tavern_line,
)
from tests.support.database import run
from tests.support.server import SCRIPTED, Server


def test_any_text_comes_through_every_format_however_it_is_saved(read, monkeypatch):
    pieces = [*"a é猫🙂\n\r\t\\\"'{[<>&\0\u2028", "&amp;", "</b>", "<tool_call>", "null", "12"]
    rng = random.Random(1)

    def text():
        return "".join(rng.choices(pieces, k=rng.randint(0, 6))) + "."

    for _ in range(40):
        pairs = [[text(), text()] for _ in range(rng.randint(1, 3))]
        result = text()
        *before, last = (each for pair in pairs for each in pair)
        for records in in_every_format(pairs, result):
            options = {"indent": rng.choice([None, 1]), "ensure_ascii": rng.random() < 0.5}
            saved = "\n".join(json.dumps(each, **options) for each in records)
            saved = saved.replace("\n", rng.choice(["\n", "\r\n"]))
            monkeypatch.setattr(json_records, "_CHUNK", rng.choice([7, 10_000]))
            [found], _ = read(saved.encode(rng.choice(["utf-8", "utf-8-sig"])))
            assert [message.content for message in found.messages] == [*before, "", result, last]
            [call] = found.messages[-3].tool_calls
            assert json.loads(call["function"]["arguments"]) == MENU_CALL["arguments"]
            assert (found.messages[-2].tool_call_id, found.left_out) == (call["id"], {})


def _places(value):
    """Each container inside `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def test_a_damaged_file_imports_or_gets_an_error_that_names_the_line(read):
    rng = random.Random(2)
    junk = [None, "", "x", "\ud800", "1", 0, -1, 1e300, True, [], [[]], [None], {}, {"a": {}}, [{}]]
    originals = [json.dumps(each) for each in in_every_format([["a", "b"], ["c", "d"]], "e")]
    refused = 0
    for original in originals * 150:
        records = json.loads(original)
        for _ in range(rng.randint(1, 2)):
            container, key = rng.choice(list(_places(records)))
            container[key] = json.loads(json.dumps(rng.choice(junk)))
        try:
            read(lines(*records).encode(), "fail")
        except StartError as error:
            assert re.match(r"Line \d", str(error))
            refused += 1
    assert 100 < refused < 800


@pytest.mark.slow
def test_every_import_goes_on_in_a_running_server(tmp_path):
    formats = in_every_format([["Hello?", "Ahoy."], ["Food?", "Stew."]], "Lentils")
    formats[3][0]["title"] = "A/b? #1\n100% é"
    with Server(tmp_path, "-c", 2048, command=SCRIPTED) as server:
        run(tmp_path, "import", "-", input="".join(lines(*records) for records in formats))
        uuids = [conversation["uuid"] for conversation in exported(tmp_path)]
        assert len(uuids) == len(formats)
        for uuid in uuids:
            path = f"/sessions/{quote(uuid, safe='')}"
            prompt = server.get(f"{path}/prompt", query="More?")["text"]
            assert re.search("Hello.*Ahoy.*Food.*menu.*Monday.*Lentils.*Stew.*More", prompt, re.S)
            assert "No result" not in prompt
            server.chat(uuid, "More?")
            assert server.said(quote(uuid, safe=""))[-3:] == ["Stew.", "More?", "ok"]
        forced = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
        reply = server.chat("with tools", "And now?", **forced)
        assert [call["function"]["name"] for call in reply.get("tool_calls", ())] == ["menu"], reply


def test_equal_titles_and_a_second_import_lose_nothing(tmp_path):
    def chat(id, text):
        return chatgpt(chatgpt_message("user", text), id=id)

    first = [chat("a", "1"), chat("b", "2"), chat(None, "3"), chat(None, "4"), chat("a", "5")]
    assert "Imported 5" in run(tmp_path, "import", "-", input=lines(first)).output
    stored = exported(tmp_path)
    assert all(re.fullmatch(r"Supper \w{8}(-2)?", each["uuid"]) for each in stored)
    assert "--if-taken" in run(tmp_path, "import", "-", input=lines(first)).stderr
    newer = lines([chat("c", "6"), *first])
    assert "skipped 5" in run(tmp_path, "import", "-", "--if-taken", "skip", input=newer).output
    assert exported(tmp_path)[:5] == stored
    assert [each["messages"][0]["content"] for each in exported(tmp_path)] == list("123456")


def test_a_renamed_chat_meets_its_older_copy(tmp_path):
    def chat(title, text):
        return lines(chatgpt(chatgpt_message("user", text), id="a", title=title))

    run(tmp_path, "import", "-", input=chat("Old", "1"))
    [old] = exported(tmp_path)
    assert old["uuid"] in run(tmp_path, "import", "-", input=chat("New", "2")).stderr
    run(tmp_path, "import", "-", "--if-taken", "skip", input=chat("New", "2"))
    assert exported(tmp_path) == [old]
    run(tmp_path, "import", "-", "--if-taken", "replace", input=chat("New", "2"))
    [new] = exported(tmp_path)
    assert (new["uuid"], new["metadata"]["title"]) == (old["uuid"], "New")
    run(tmp_path, "import", "-", "--owner", "ann", input=chat("Newer", "3"))
    assert first_texts(tmp_path) == ["2", "3"]


def test_temporary_chats_of_open_webui_are_told_apart_by_their_content(tmp_path):
    for text in "ab":
        record = open_webui({"role": "user", "content": text}) | {"id": "local:socket"}
        run(tmp_path, "import", "-", "--if-taken", "replace", input=lines(record))
    assert [each["messages"][0]["content"] for each in exported(tmp_path)] == ["a", "b"]


def test_a_file_gives_its_name_to_chats_without_a_title(tmp_path):
    name = "Cook\x1b " + "x" * 100
    chats = [(tavern_header(), tavern_line("Ann", text)) for text in "ab"]
    (tmp_path / f"{name}.jsonl").write_text(lines(*chats[0], *chats[1]))
    run(tmp_path, "import", tmp_path / f"{name}.jsonl")
    stored = exported(tmp_path)
    assert [each["metadata"] for each in stored] == [{"title": name}] * 2
    assert all(re.fullmatch(r"Cook x{54} \w{8}", each["uuid"]) for each in stored)


def test_the_summary_counts_what_the_stored_conversations_lack(tmp_path):
    data = lines(tavern_line("Cook", "a", swipes=["a", "b", "c"], extra={"image": "a.png"}))
    assert run(tmp_path, "import", "-", input=data).output == (
        "Imported 1 conversation.\nLeft out: 2 swipes or other versions of messages, 1 image.\n"
    )
    again = run(tmp_path, "import", "-", "--if-taken", "skip", input=data)
    assert again.output == "Imported 0 conversations, and skipped 1.\n"


@pytest.mark.parametrize(
    "data",
    ['{"version": 2}', '[{"instruction": "a"}]', "<html>", "a,b\n1,2", "7"],
)
def test_a_file_of_no_known_kind_gets_the_list_of_kinds(tmp_path, data):
    error = run(tmp_path, "import", "-", input=data).stderr
    assert "Nothing was imported" in error and all(kind.name in error for kind in KINDS)


@pytest.mark.parametrize(
    "records, problem",
    [
        ([sharegpt(("function_call", "menu()"))], "conversations[0] should have its call as"),
        ([sharegpt(tools="[{")], "tools should be a list of tools"),
        ([[{"role": "user", "content": [{"type": "text"}]}]], "should have text or value"),
        ([[{"role": "user", "content": [{"type": "txt", "text": "a"}]}]], "unknown type 'txt'"),
        ([chatgpt({"content": {}})], "mapping.1.message.author is required"),
        ([open_webui({"role": "cook"})], "history.messages.1.role should be"),
        ([tavern_header(), tavern_line("Ann", [])], "lines[1].mes should be a valid string"),
        ([{"internal": [["a", "b"], 7]}], "internal[1].texts should be"),
    ],
)
def test_a_bad_field_is_named(tmp_path, records, problem):
    error = run(tmp_path, "import", "-", "--if-invalid", "fail", input=lines(*records)).stderr
    assert "Line 1: " in error and problem in error
    assert exported(tmp_path) == []
