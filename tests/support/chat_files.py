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


def first_texts(folder):
    return [conversation["messages"][0]["content"] for conversation in exported(folder)]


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


def in_every_format(pairs, result):
    """Each format's records for the pairs of query and reply. The last reply follows a call."""
    said = [each for pair in pairs for each in zip(("user", "assistant"), pair, strict=True)]
    *before, (_, last) = said
    arguments = json.dumps(MENU_CALL["arguments"])
    output = [
        {"type": "function_call", "call_id": "c", "name": "menu", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c", "output": [{"text": result}]},
        {"type": "message", "content": [{"type": "output_text", "text": last}]},
    ]
    invocation = {"id": "c", "name": "menu", "parameters": arguments, "result": result}
    steps = [{"tool_calls": [{"id": "c", "function": MENU_CALL}]}, {"content": result}]
    parts = [(role, "text", text) for role, text in before]
    parts += [("assistant", "tool_call", json.dumps(MENU_CALL)), ("tool", "text", result)]
    parts += [("assistant", "text", last)]
    call = [("function_call", json.dumps(MENU_CALL)), ("observation", result), ("gpt", last)]
    return [
        [sharegpt(*before, *call, tools=json.dumps([MENU]), id="with tools")],
        [[{"role": role, "content": [{"type": t, "value": v}]} for role, t, v in parts]],
        [
            open_webui(
                *({"role": role, "content": text, "timestamp": NOON} for role, text in before),
                {"role": "assistant", "output": output},
            )
        ],
        [
            chatgpt(
                *(chatgpt_message(role, text, create_time=NOON) for role, text in before),
                chatgpt_message("assistant", arguments, recipient="menu"),
                chatgpt_message("tool", result, "menu"),
                chatgpt_message("assistant", last),
            )
        ],
        [
            tavern_header(),
            *(tavern_line("Ann" if role == "user" else "Cook", text) for role, text in before),
            tavern_line("System", "", is_system=True, extra={"tool_invocations": [invocation]}),
            tavern_line("Cook", last, send_date="June 19, 2023 2:20pm", swipes=[last]),
        ],
        [
            {
                "internal": pairs,
                "metadata": {f"assistant_{len(pairs) - 1}": {"tool_sequence": steps}},
            }
        ],
    ]
