"""What a query is about: its text without the word by which it addresses the bot."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from sessions.prompt.renderer import FixedParts
from sessions.records import Message
from sessions.store.search.terms import clipped_query

_FIRST_WORD = re.compile(r"\W{0,4}(\w+)")
_FEWEST_QUERIES = 3
# After these, a name such as Cook is an ordinary word, or what the query is about.
_NOT_AFTER = "".join(rf"(?<!\b{word} )" for word in ("a", "the", "to", "can", "did", "about"))


def topic_of(fixed: FixedParts, window: Sequence[Message]) -> str:
    """The query is the last of `window`. In "Cook, who can cook?" only the first Cook goes."""
    text = clipped_query(window[-1].content)
    cast = fixed.cast(window)
    names = [*cast.names, *(_trigger_words(window) if cast.is_in_room else ())]
    if not names:
        return text
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    # Only a Latin letter continues a name, as many other scripts have no spaces between words.
    address = rf"(?<![a-z]){_NOT_AFTER}(?:{longest_first})(?![a-z])"
    return re.sub(address, " ", text, count=1, flags=re.I)


def _trigger_words(window: Sequence[Message]) -> list[str]:
    """The word that most of the answered lines start with, such as a nick or `!ask`."""
    answered = [one for one, next_one in pairwise(window) if next_one.role == "assistant"]
    queries = [each.content for each in (*answered, window[-1]) if each.role == "user"]
    words = Counter(found[1].lower() for each in queries if (found := _FIRST_WORD.match(each)))
    least = max(_FEWEST_QUERIES, len(queries) // 2 + 1)
    return [word for word, count in words.items() if count >= least]
