"""Checking that a line of a summary gives a fact to the speaker who stated it."""

import re
from collections.abc import Sequence

from sessions.prompt.speakers import one_line, transcript_label
from sessions.records import Message
from sessions.store.search.terms import terms_of

_QUOTED_CHARACTERS = 200
_MATCHED_CHARACTERS = 4000


class Attribution:
    """Corrects the speaker of a summary's line: small models often name the wrong person."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._said = [
            (message, set(terms_of(f"{message.name} {message.content[:_MATCHED_CHARACTERS]}")))
            for message in messages
        ]
        self._names = {message.name for message in messages if message.name}

    def corrected(self, line: str) -> str:
        """A line that starts with a wrong name becomes a quote of the message that it is from."""
        name = next((each for each in self._names if _starts_with(line, each)), "")
        name_terms = set(terms_of(name))
        if not name_terms:
            return line
        claim = set(terms_of(line)) - name_terms
        # Among equal matches, prefer a message that has the name, as its speaker or in its text.
        source, terms = max(
            self._said, key=lambda said: (len(claim & said[1]), name_terms <= said[1])
        )
        if name_terms <= terms or not claim & terms:
            return line
        return f"- {transcript_label(source)} {one_line(source.content)[:_QUOTED_CHARACTERS]}"


def _starts_with(line: str, name: str) -> bool:
    return bool(re.match(rf"\W*{re.escape(name)}(?!\w)", line, re.I))
