"""An IRC bot that remembers people across its channels: irc.py HOST PORT '#channel,#another'"""

import re
import socket
import sys
from contextlib import suppress

from sessions.client import Client, InvalidRequest

MESSAGE = re.compile(r":(\S+?)!(\S+) PRIVMSG (\S+) :(.+)")
MEMORY = {"recall": 256, "across_rooms": True}
host, port, channels = sys.argv[1:]
client = Client()
mira = client.bot("Mira", "You keep the inn. Be brief.", timezone="UTC", memory=MEMORY)


def answer(nick: str, account: str, target: str, text: str) -> str:
    is_channel = target.startswith(("#", "&"))  # Nothing from a private chat is recalled elsewhere.
    room = mira.room(target.lower() if is_channel else account, shared=is_channel)
    if "forget me" in text.lower() and "mira" in text.lower():
        return f"I have forgotten {client.erase_speaker(speaker=account)} lines."
    if "mira" in text.lower() or not is_channel:
        return room.say(text, name=nick, speaker=account, max_length=80, think=False).text
    room.append({"role": "user", "name": nick, "speaker": account, "content": text})
    return ""


with socket.create_connection((host, int(port))) as irc:
    irc.sendall(b"NICK Mira\r\nUSER mira 0 * :Mira\r\n")
    for line in irc.makefile(encoding="utf-8", errors="replace"):
        if line.startswith("PING"):
            irc.sendall(f"PONG{line[4:].rstrip()}\r\n".encode())
        elif line.split()[1:2] == ["001"]:  # The server's welcome.
            irc.sendall(f"JOIN {channels}\r\n".encode())
        elif found := MESSAGE.match(line):
            with suppress(InvalidRequest):  # Such as a line of only spaces.
                if reply := " ".join(answer(*found.groups()).split()):
                    to = found[3] if found[3].startswith(("#", "&")) else found[1]
                    irc.sendall(f"PRIVMSG {to} :{reply}".encode()[:440] + b"\r\n")
