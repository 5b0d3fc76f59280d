"""One odd record neither spoils the file nor vanishes uncounted."""

import json
import random

import pytest

from sessions.transfer import json_records
from sessions.transfer.left_out import LeftOut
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

ODD_RECORDS = [
    None,
    7,
    "text",
    {},
    {"title": float("nan")},
    {"messages": 7},
    {"from": "a data set", "conversations": [{"from": "nobody", "value": "a"}]},
    {"mapping": {}, "title": []},
    {"chat": {"history": 7}},
    {"internal": [], "metadata": 7},
]
ODD_LINES = [b'{"messages": [{"role": "us', b'[{"role": "us', b"\0\0\0", b'{"title": "\xc3']
# A conversation with a message for each text. Where the text is a list, the message is invalid.
CHATS = {
    "chatgpt": lambda texts: [chatgpt(*(chatgpt_message("user", {"parts": [t]}) for t in texts))],
    "open-webui": lambda texts: [open_webui(*({"role": "user", "content": t} for t in texts))],
    "sillytavern": lambda texts: [tavern_header(), *(tavern_line("Ann", t) for t in texts)],
    "text-generation-webui": lambda texts: [{"internal": [[t, ""] for t in texts]}],
    "sharegpt": lambda texts: [sharegpt(*(("human", t) for t in texts))],
}


@pytest.mark.parametrize("kind", CHATS)
def test_every_record_is_imported_or_counted(read, monkeypatch, kind):
    rng = random.Random(kind)
    for _ in range(60):
        chats = [[f"{c}.{m}🙂" for m in range(rng.randint(1, 3))] for c in range(rng.randint(1, 4))]
        odd_messages = rng.randint(0, 2) * (kind != "sharegpt")
        written = [list(texts) for texts in chats]
        for texts in rng.choices(written, k=odd_messages):
            texts.insert(rng.randint(0, len(texts)), [7])
        records = [json.dumps(each).encode() for texts in written for each in CHATS[kind](texts)]
        is_list = rng.random() < 0.5
        odd = [json.dumps(each).encode() for each in ODD_RECORDS] + ([] if is_list else ODD_LINES)
        odd_records = rng.choices(odd, k=rng.randint(0, 3))
        for record in odd_records:
            records.insert(rng.randint(0, len(records)), record)
        comma = rng.choice([b",", b",\n"])
        monkeypatch.setattr(json_records, "_CHUNK", rng.choice([20, 10_000]))
        found, omissions = read(b"[%b]" % comma.join(records) if is_list else b"\n".join(records))
        said = [message.content for each in found for message in each.messages]
        assert said == [text for texts in chats for text in texts]
        assert omissions.counts[LeftOut.INVALID_RECORDS] == len(odd_records)
        assert omissions.counts[LeftOut.INVALID_MESSAGES] == odd_messages
        assert len(omissions.problems) == len(odd_records) + odd_messages


def said(text, **fields):
    return sharegpt(("human", text), **fields)


def test_the_rest_is_stored_and_the_command_says_what_is_missing(tmp_path):
    data = lines(said("a", id=1), said("b", id=1), {"messages": 7}, said("c"))
    result = run(tmp_path, "import", "-", input=data)
    assert result.stdout == "Imported 2 conversations.\nLeft out: 2 invalid records.\n"
    assert [line[:6] for line in result.stderr.splitlines()] == ["Line 2", "Line 3"]
    assert (result.exit_code, first_texts(tmp_path)) == (1, ["a", "c"])


@pytest.mark.parametrize("depth", [700, 3000])
def test_a_record_that_is_nested_too_deep_spoils_no_other(tmp_path, depth):
    deep = '{"messages": [{"role": "user", "content": "a", "metadata": %s}]}'
    data = f"[\n{deep % ('[' * depth + ']' * depth)}, {json.dumps(said('b'))}]"
    result = run(tmp_path, "import", "-", input=data)
    assert "Imported" in result.stdout and first_texts(tmp_path)[-1] == "b"


def test_a_bad_line_does_not_split_a_sillytavern_chat(read):
    first, last = lines(tavern_line("Ann", "a")), lines(tavern_line("Ann", "b"))
    odd = lines({"is_user": True, "name": "Ann"}, {})
    [chat], omissions = read(f'{first}{{"mes": "cu\n{odd}{last}'.encode())
    assert [message.content for message in chat.messages] == ["a", "b"]
    assert len(omissions.problems) == 3


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("damage", [("]}", ""), ('"user"', '"usr"')])
def test_an_export_is_restored_whole_unless_told_otherwise(tmp_path, place, damage):
    run(tmp_path / "old", "import", "-", input=lines(*map(said, "abc")))
    saved = run(tmp_path / "old", "export").stdout.splitlines(keepends=True)
    saved[place] = saved[place].replace(*damage)
    result = run(tmp_path, "import", "-", input="".join(saved))
    assert f"Line {place + 1}" in result.stderr and "--if-invalid skip" in result.stderr
    assert (result.exit_code, exported(tmp_path)) == (4, [])
    result = run(tmp_path, "import", "-", "--if-invalid", "skip", "--json", input="".join(saved))
    assert json.loads(result.stdout)["left_out"] == {"invalid_records": 1}
    assert first_texts(tmp_path) == [text for text in "abc" if text != "abc"[place]]


def test_a_list_that_breaks_off_fails_as_its_loss_cannot_be_counted(tmp_path):
    data = json.dumps([said("a"), said("b")], indent=1)[:-20]
    assert "Record 2 is not valid JSON" in run(tmp_path, "import", "-", input=data).stderr
    assert exported(tmp_path) == []
    result = run(tmp_path, "import", "-", "--if-invalid", "skip", input=data)
    assert "1 unreadable rest of a file" in result.stdout and first_texts(tmp_path) == ["a"]


@pytest.mark.parametrize("chunk", range(1, 14))
def test_a_streamed_list_reads_all_that_a_line_does(read, monkeypatch, chunk):
    texts = '"\\ud83d\\ude42 \\ud83d\\u0041 \\udc00 \\\\ud83d\ttab"'
    data = f'[{{"messages": [{{"role": "user", "content": {texts}}}], "n": [NaN, {2**70}]}}]'
    monkeypatch.setattr(json_records, "_CHUNK", chunk)
    [found], _ = read(data.encode())
    assert found.messages[0].content == "🙂 \ufffdA \ufffd \\ud83d\ttab"
