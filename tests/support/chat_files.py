"""Other programs' files, built from short descriptions, and what importing them stores."""

import json

from tests.support.database import run

NOON = 1_700_049_600  # 2023-11-15T12:00:00Z
_DAY = {"properties": {"day": {"enum": ["Monday"]}}, "required": ["day"]}
MENU = {"name": "menu", "parameters": {"type": "object", **_DAY, "additionalProperties": False}}
MENU_CALL = {"name": "menu", "arguments": {"day": "Monday"}}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def exported(folder):
    return [json.loads(line) for line in run(folder, "export").stdout.splitlines()]


def imported(folder, *records):
    """The only stored conversation after importing the records, and the counts of the left out."""
    result = run(folder, "import", "-", "--json", input=lines(*records))
    assert result.exit_code == 0, result.output
    [conversation] = exported(folder)
    return conversation, json.loads(result.stdout).get("left_out", {})


def outline(conversation):
    """One line for each message. A result names the call that its id refers to."""
    calls = {}
    outlined = []
    for message in conversation["messages"]:
        speaker = message["role"]
        if detail := message.get("name") or calls.get(message.get("tool_call_id")):
            speaker += f" {detail}"
        pieces = [f"({message['reasoning']})"] if "reasoning" in message else []
        pieces += [message["content"]] if message["content"] else []
        for call in message.get("tool_calls", ()):
            calls[call["id"]] = f"#{len(calls) + 1}"
            pieces.append(call["function"]["name"] + call["function"]["arguments"])
        outlined.append(" ".join([f"{speaker}:", *pieces]))
    return outlined


def times(conversation):
    return [message["created"][:19] for message in conversation["messages"]]


def chatgpt_message(role, content, author=None, **fields):
    if isinstance(content, str):
        content = {"content_type": "text", "parts": [content]}
    return {"author": {"role": role, "name": author}, "content": content, **fields}


def chatgpt(*messages, **fields):
    """The messages are the nodes "1", "2" and so on, below an empty root."""
    mapping = {"0": {"message": None, "parent": None}}
    for n, message in enumerate(messages, 1):
        mapping[str(n)] = {"message": message, "parent": str(n - 1)}
    return {"title": "Supper", "mapping": mapping, "current_node": str(len(messages)), **fields}


def open_webui(*messages, **fields):
    """The messages have the ids "1", "2" and so on."""
    tree = {
        str(n): {"parentId": str(n - 1) if n > 1 else None, **message}
        for n, message in enumerate(messages, 1)
    }
    history = {"messages": tree, "currentId": str(len(messages))}
    return {"id": "w1", "title": "Supper", "chat": {"history": history, **fields}}


def tavern_header(**fields):
    return {"user_name": "unused", "character_name": "unused", "chat_metadata": {}, **fields}


def tavern_line(name, text, **fields):
    return {"name": name, "is_user": name == "Ann", "mes": text, **fields}


def sharegpt(*turns, **fields):
    return {"conversations": [{"from": who, "value": text} for who, text in turns], **fields}
