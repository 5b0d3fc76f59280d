"""Unique words. Every message has some, so a word identifies its message in any file."""

import re
from string import ascii_lowercase

LETTERS = 14
END = "9"
PATTERN = f"[a-z]{{{LETTERS}}}{END}"
# A word's tail is enough to identify it, and also finds a copy that is partly overwritten.
_TAIL_LETTERS = 10
_TAIL = re.compile(f"{END}(?<=([a-z]{{{_TAIL_LETTERS}}}){END})".encode())


def new_word(chance):
    return "".join(chance.choices(ascii_lowercase, k=LETTERS)) + END


def words_in(text):
    return re.findall(PATTERN, text)


def found_in(path, words):
    """Those of `words` that a file holds, as UTF-8 or as the scripted model's 32-bit tokens."""
    tails = {tail.decode() for tail in _TAIL.findall(path.read_bytes().replace(b"\0", b""))}
    return {word for word in words if word[-_TAIL_LETTERS - 1 : -1] in tails}
