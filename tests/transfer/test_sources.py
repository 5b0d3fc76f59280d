"""Several files, folders and archives, and the memory that reading them takes."""

import io
import json
import tracemalloc
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from sessions.config.settings import Settings
from sessions.transfer import json_records
from sessions.transfer.omissions import Omissions
from sessions.transfer.reading import read_conversations
from sessions.transfer.sources import sources
from tests.support.chat_files import (
    chatgpt,
    chatgpt_message,
    exported,
    first_texts,
    lines,
    open_webui,
    sharegpt,
    tavern_header,
    tavern_line,
)
from tests.support.database import run


def shard(*texts):
    return json.dumps([chatgpt(chatgpt_message("user", text), id=text) for text in texts])


def zipped(files):
    with ZipFile(data := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


EXPORT = {
    "conversations-001.json": shard("c"),
    "conversations-000.json": shard("a", "b"),
    "group_chats.json": '{"chats": [{}, {}]}',
    "user.json": '{"id": "u"}',
    "._conversations-000.json": "\0",
}
LEFT_OUT = {"group_chats": 2, "other_files": 1}


@pytest.mark.parametrize(
    "paths, left_out",
    [
        (["export/conversations-000.json", "export/conversations-001.json"], None),
        (["export"], LEFT_OUT),
        (["export.zip"], LEFT_OUT),
        (["portal.zip"], LEFT_OUT),
    ],
)
def test_a_chatgpt_export_in_each_form(tmp_path, monkeypatch, paths, left_out):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "export").mkdir()
    for name, content in EXPORT.items():
        (tmp_path / "export" / name).write_text(content)
    (tmp_path / "export.zip").write_bytes(zipped({f"a/{n}": c for n, c in EXPORT.items()}))
    inner = "User Online Activity/Conversations__1-chatgpt-0001.zip"
    (tmp_path / "portal.zip").write_bytes(zipped({inner: zipped(EXPORT)}))
    result = run(tmp_path, "import", *paths, "--json")
    assert (result.exit_code, json.loads(result.stdout).get("left_out")) == (0, left_out)
    assert first_texts(tmp_path) == ["a", "b", "c"]


def test_each_file_in_an_archive_is_a_chat_of_its_own(tmp_path):
    files = {f"Cook/{text}.jsonl": lines(tavern_line("Ann", text)) for text in "ab"}
    result = run(tmp_path, "import", "-", input=zipped(files | {"card\x1b.json": "{}"}))
    assert result.stderr == "card\\x1b.json: Line 1 is of no known kind.\n"
    assert [each["metadata"]["title"] for each in exported(tmp_path)] == ["a", "b"]


@pytest.mark.parametrize(
    "damage, problem",
    [
        (lambda data: data[:-30], "damaged or incomplete"),
        (lambda data: data[:60] + bytes(20) + data[80:], "damaged or incomplete"),
        (lambda data: data.replace(b".json", b".html"), "has no .json or .jsonl file"),
    ],
)
def test_a_bad_archive_is_named(tmp_path, damage, problem):
    result = run(tmp_path, "import", "-", input=damage(zipped({"conversations.json": shard("a")})))
    assert problem in result.stderr and exported(tmp_path) == []


TEXT = "x" * 20_000
FILES = {
    "one-line": lambda n: json.dumps([chatgpt(chatgpt_message("user", TEXT))] * n).encode(),
    "indented": lambda n: json.dumps([open_webui({"content": TEXT})] * n, indent=1).encode(),
    "jq": lambda n: json.dumps({"internal": [[TEXT, ""]]}, indent=1).encode() * n,
    "lines": lambda n: lines(tavern_header(), tavern_line("Ann", TEXT)).encode() * n,
    "zip": lambda n: zipped({"all.json": json.dumps([sharegpt(("human", TEXT))] * n)}),
}


@pytest.mark.parametrize("form", FILES)
def test_memory_does_not_follow_the_file(tmp_path, monkeypatch, form):
    monkeypatch.setattr(json_records, "_CHUNK", 10_000)
    (tmp_path / "file").write_bytes(FILES[form](150))
    files = sources([tmp_path / "file"], omissions := Omissions())
    tracemalloc.start()
    count = sum(1 for _ in read_conversations(files, Settings(), None, omissions))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 150 and peak < 1_000_000  # The texts take three times that.
