"""Two personas talk. Each has its own conversation, in which the other is the user."""

from sessions.client import Client

PERSONAS = {
    "Cook": "You are a ship's cook, proud of your stew. Answer in one sentence.",
    "Captain": "You are a ship's captain, tired of stew. Answer in one sentence.",
}

with Client() as client:
    chats = {name: client.open(system=persona) for name, persona in PERSONAS.items()}
    line = "What is for dinner?"
    for name in ["Cook", "Captain", "Cook", "Captain"]:
        print(f"{name}: ", end="")
        stream = chats[name].stream(line, max_length=60)
        for text in stream:
            print(text, end="", flush=True)
        print()
        line = stream.reply.text
