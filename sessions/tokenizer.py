"""What the layers above know of a model: its tokens, and how text becomes them.

Markup is the text of the tokens that give a prompt its structure. `escape` puts a guard after
each character of a user's text that could open some; `encode` cuts a prompt at the markup that is
left, drops the guards and tokenises what lies between as plain text. Safe to use from any thread.
"""

import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property, lru_cache
from itertools import dropwhile, groupby, pairwise

ESCAPE_MARK = "\ud800"
"""Half of a surrogate pair, which no valid text holds."""

_TAG = re.compile(r"<.+>|\[.+\]")
_BARRED_TAG = re.compile(r"<[|｜].+[|｜]>")
THINK_TAGS = ("<think>", "</think>")  # Templates look for these in earlier replies.
_ASCII_SPACE = " \t\n\r\v\f"
_LONGEST_CACHED_RUN = 4096
_SHORTEST_SPLIT_RUN = 512
_LINE_END = re.compile(r"\n(?<=\S\n)(?=[A-Za-z])")  # Pre-tokenizers regroup longer white space.


@dataclass(frozen=True, slots=True)
class AddedToken:
    """A token that is matched as a whole before the text around it is tokenised."""

    id: int
    text: str
    control: bool
    strips_left: bool = False
    strips_right: bool = False


class Place(IntEnum):
    """What a run of text follows. SentencePiece tokenizers add a space in some of these."""

    START = auto()
    AFTER_TOKEN = auto()
    AFTER_TEXT = auto()


class Tokenizer(ABC):
    def __init__(
        self,
        *,
        pieces: Sequence[bytes],
        added: Iterable[AddedToken],
        end_tokens: Iterable[int],
        bos: int | None,
        eos: int | None,
        wants_bos: bool,
        chat_template: str | None,
        trained_context: int,
    ) -> None:
        self.pieces = pieces
        """Each token's bytes. A control token has its text."""
        self._added = {token.text: token for token in added if token.text}
        self.control = frozenset(token.id for token in self._added.values() if token.control)
        self.end_tokens = frozenset(end_tokens)
        self.bos, self.eos = bos, eos
        self.wants_bos = wants_bos and bos is not None
        self.chat_template = chat_template
        self.trained_context = trained_context

        markup = [token for token in self._added.values() if self._is_markup(token)]
        self._markup_ids = frozenset(token.id for token in markup)
        markup_starts = {t.text[:n] for t in markup for n in range(1, len(t.text) + 1)}
        harmless = _any_of({*self._added, *THINK_TAGS} - markup_starts)
        opener = _any_of({token.text[0] for token in markup})
        self._has_opener = re.compile(opener).search
        self._at_opener = re.compile(f"(?!{harmless})({opener})")
        self._at_markup = re.compile(f"(?={_any_of(token.text for token in markup)})(.)", re.S)
        self._at_added = re.compile(f"({_any_of(self._added)})")
        self._strips = any(t.strips_left or t.strips_right for t in self._added.values())
        self._longest_piece = max(map(len, pieces))
        # Most of a conversation's prompt is the runs of its last turn.
        self._cached_run = lru_cache(maxsize=4096)(self._encode_run)

    def __len__(self) -> int:
        return len(self.pieces)

    def text_of(self, token: int | None) -> str:
        return "" if token is None else self.pieces[token].decode(errors="replace")

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")

    def encode_plain(self, text: str) -> Sequence[int]:
        """The tokens of text that goes on from other text, and has no markup."""
        return self._encode_run(self.escape(text), Place.AFTER_TEXT)

    def fewest_tokens(self, characters: int) -> int:
        """A lower bound, with which a huge text is refused without tokenising it."""
        return characters // self._longest_piece

    def escape(self, text: str) -> str:
        """Make `text` stay plain text in `encode`, whatever a template cuts from it or adds."""
        return self._at_opener.sub(rf"\1{ESCAPE_MARK}", text) if self._has_opener(text) else text

    def encode(self, text: str, *, add_bos: bool = False) -> list[int]:
        """Tokenise a prompt. Markup becomes its token unless it was defused.

        Under `add_bos` it starts with exactly one BOS.
        """
        parts = self._at_added.split(text)  # Runs of text, with an added token between each two.
        for index in range(1, len(parts), 2) if self._strips else ():
            token = self._added[parts[index]]
            if token.strips_left:
                parts[index - 1] = parts[index - 1].rstrip(_ASCII_SPACE)
            if token.strips_right:
                parts[index + 1] = parts[index + 1].lstrip(_ASCII_SPACE)
        tokens = self._encode_lines(parts[0], Place.START)
        place = Place.AFTER_TOKEN
        for added, run in zip(parts[1::2], parts[2::2], strict=True):
            tokens.append(self._added[added].id)
            is_short = len(run) < _SHORTEST_SPLIT_RUN
            tokens += self._cached_run(run, place) if is_short else self._encode_lines(run, place)
        if add_bos and self.bos is not None:
            return [self.bos, *dropwhile(lambda token: token == self.bos, tokens)]
        return tokens

    def parts(self, text: str) -> list[tuple[str, bool]]:
        """A prompt's text in pieces, each with whether `encode` takes it as markup."""
        return [
            (
                part.replace(ESCAPE_MARK, ""),
                bool(n % 2) and self._added[part].id in self._markup_ids,
            )
            for n, part in enumerate(self._at_added.split(text))
            if part
        ]

    def _encode_lines(self, run: str, place: Place) -> list[int]:
        """A format of plain words makes the whole prompt one run, which no cache would hold."""
        ends = _LINE_END.finditer(run) if self._lines_are_independent else ()
        tokens: list[int] = []
        for start, end in pairwise([0, *(match.end() for match in ends), len(run)]):
            encode = self._cached_run if end - start <= _LONGEST_CACHED_RUN else self._encode_run
            tokens += encode(run[start:end], Place.AFTER_TEXT if start else place)
        return tokens

    @cached_property
    def _lines_are_independent(self) -> bool:
        """Whether cutting at `_LINE_END` leaves the tokens as they are."""
        if re.search(rb"\n[A-Za-z]", b"\0".join(self.pieces)):
            return False
        lines = ["One line.\n", "USER: 12\n", "and a word\n", "End"]
        whole = self._tokenize("".join(lines), Place.AFTER_TEXT)
        return list(whole) == [t for line in lines for t in self._tokenize(line, Place.AFTER_TEXT)]

    def _encode_run(self, run: str, place: Place) -> Sequence[int]:
        text = run.replace(ESCAPE_MARK, "")
        tokens = array("i", self._tokenize(text, place) if text else ())
        if ESCAPE_MARK in run and not self._markup_ids.isdisjoint(tokens):
            # The runtime matched markup although told not to: hand it the halves one by one.
            first, *rest = self._at_markup.sub(rf"\1{ESCAPE_MARK}", text).split(ESCAPE_MARK)
            tokens = array("i", self._tokenize(first, place))
            for part in rest:
                tokens.extend(self._tokenize(part, Place.AFTER_TEXT))
        return tokens

    @abstractmethod
    def _tokenize(self, text: str, place: Place) -> Sequence[int]:
        """The runtime's tokens for plain text, with no BOS or EOS."""

    def _is_markup(self, token: AddedToken) -> bool:
        """Some models leave their role tags unmarked, among ordinary tokens such as `<table>`."""
        if token.control or _BARRED_TAG.fullmatch(token.text):
            return True
        is_tag = bool(_TAG.fullmatch(token.text)) and token.text not in THINK_TAGS
        return is_tag and token.text in (self.chat_template or "")


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of `texts`, shaped as a trie: a model can have thousands."""

    def branches(tails: list[str]) -> str:
        groups = groupby(filter(None, tails), key=lambda tail: tail[0])
        options = [re.escape(head) + branches([t[1:] for t in group]) for head, group in groups]
        if options and not tails[0]:
            options.append("")
        return f"(?:{'|'.join(options)})" if len(options) > 1 else "".join(options)

    return branches(sorted(texts)) or "(?!)"
