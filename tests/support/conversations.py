"""What the tests of /v1/conversations share."""

from tests.support.openai_client import ADD, RECITING, TWO_CALLS
from tests.support.server import Server

KEYS = {"ann": "ann-0123456789abcdef", "bob": "bob-0123456789abcdef"}
TOOL = {"type": "function", **ADD["function"]}
THINKS_AND_CALLS = TWO_CALLS.replace("«", "«<think>\nHm.\n</think>\n\n")
ITEMS = [
    {"role": "user", "content": "Add them."},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"role": "assistant", "content": "Sure."},
    {"type": "function_call", "call_id": "one", "name": "add", "arguments": '{"a": 1}'},
    {"type": "function_call", "call_id": "two", "name": "add", "arguments": '{"a": 2}'},
    {"type": "function_call_output", "call_id": "one", "output": "1"},
    {"type": "function_call_output", "call_id": "two", "output": "2"},
]


def start(folder, *flags):
    keys = [f"--api-key={name}={key}" for name, key in KEYS.items()]
    server = Server(folder, "-c", 2048, *keys, *flags, command=RECITING)
    server.http.headers["Authorization"] = f"Bearer {KEYS['ann']}"
    return server


def respond(client, conversation, input, **fields):
    return client.responses.create(conversation=conversation, input=input, **fields)


def listed(server, id):
    return server.get(f"/v1/conversations/{id}/items", order="asc", limit=100)["data"]
