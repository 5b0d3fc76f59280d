"""The tokenizer interface, which is all that the layers above a back end know of a model.

It keeps user text from injecting special tokens such as `<|im_end|>`. `escape` inserts ESCAPE_MARK
after each character that could start a special token. `encode` splits a prompt at the special
tokens that are still intact, removes the marks, and tokenises the runs of plain text between them.
All methods are thread-safe.
"""

import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property, lru_cache
from itertools import dropwhile, groupby, pairwise

ESCAPE_MARK = "\ud800"
"""A lone surrogate, which cannot occur in valid text."""

_TAG = re.compile(r"<.+>|\[.+\]")
_BARRED_TAG = re.compile(r"<[|｜].+[|｜]>")
THINK_TAGS = ("<think>", "</think>")  # Not escaped: templates look for them in earlier replies.
_ASCII_SPACE = " \t\n\r\v\f"
_LONGEST_CACHED_RUN = 4096
_SHORTEST_SPLIT_RUN = 512
# A single newline between a non-space and a letter. Pre-tokenizers regroup longer white space, so
# splitting inside that would change the tokens.
_LINE_END = re.compile(r"\n(?<=\S\n)(?=[A-Za-z])")


@dataclass(frozen=True, slots=True)
class AddedToken:
    """A token that is matched as a whole before the surrounding text is tokenised."""

    id: int
    text: str
    control: bool
    strips_left: bool = False
    strips_right: bool = False


class Place(IntEnum):
    """What precedes a run of text, which decides whether SentencePiece adds a leading space."""

    START = auto()
    AFTER_TOKEN = auto()
    AFTER_TEXT = auto()


class Tokenizer(ABC):
    """A model's vocabulary, templates and advice on sampling. Subclasses supply `_tokenize`."""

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
        tool_template: str | None = None,
        recommended: Mapping[str, float] | None = None,
        suppressed: Iterable[int] = (),
    ) -> None:
        self.pieces = pieces
        """The bytes of each token, by id. For a control token, its text."""
        self._added = {token.text: token for token in added if token.text}
        self.control = frozenset(token.id for token in self._added.values() if token.control)
        self.end_tokens = frozenset(end_tokens)
        self.bos = bos
        self.eos = eos
        self.wants_bos = wants_bos and bos is not None
        self.chat_template = chat_template
        self.tool_template = tool_template
        """The chat template for prompts with tools, if the model has a separate one."""
        self.trained_context = trained_context
        self.recommended = dict(recommended or {})
        """The sampling parameters that the model's files recommend. They are not validated."""
        self.suppressed = frozenset(token for token in suppressed if 0 <= token < len(pieces))
        """The tokens that must never be sampled."""

        special = [token for token in self._added.values() if self._is_special(token)]
        special_texts = [token.text for token in special]
        self._special_ids = frozenset(token.id for token in special)
        special_prefixes = {text[:n] for text in special_texts for n in range(1, len(text) + 1)}
        # Added tokens that cannot grow into a special token need no escaping.
        harmless = {*self._added, *THINK_TAGS} - special_prefixes
        self._openers = {text[0] for text in special_texts}
        self._has_opener = re.compile(_any_of(self._openers)).search
        self._needless_mark = _first_mark_of(map(self._mark_openers, harmless))
        self._at_special = re.compile(f"(?={_any_of(special_texts)})(.)", re.S)
        self._at_added = re.compile(f"({_any_of(self._added)})")
        self._any_token_strips = any(t.strips_left or t.strips_right for t in self._added.values())
        self._longest_piece = max(map(len, pieces))
        # A conversation's prompt mostly repeats the runs of its previous turn.
        self._cached_run = lru_cache(maxsize=4096)(self._encode_run)

    def __len__(self) -> int:
        return len(self.pieces)

    def text_of(self, token: int | None) -> str:
        return "" if token is None else self.pieces[token].decode(errors="replace")

    def is_added(self, text: str) -> bool:
        """Whether `text` is an added token, such as `<think>` in Qwen3's vocabulary."""
        return text in self._added

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")

    def encode_plain(self, text: str) -> Sequence[int]:
        """Tokenise text that continues other text, without matching special tokens."""
        return self._encode_run(self.escape(text), Place.AFTER_TEXT)

    def fewest_tokens(self, characters: int) -> int:
        """A lower bound on the token count, to refuse a huge text without tokenising it."""
        return characters // self._longest_piece

    def most_characters(self, tokens: int) -> int:
        """An upper bound on the length of a text that has this many tokens."""
        return tokens * self._longest_piece

    def escape(self, text: str) -> str:
        """Keep `encode` from finding special tokens in `text`, even after a template edits it."""
        if not self._has_opener(text):
            return text
        # Mark all, then unmark a few: one regex would build a new string for every match.
        return self._needless_mark.sub("", self._mark_openers(text))

    def encode(self, text: str, *, add_bos: bool = False) -> list[int]:
        """Tokenise a prompt, matching the special tokens that are not escaped.

        With `add_bos`, the result starts with exactly one BOS.
        """
        parts = self._at_added.split(text)  # Runs of text alternate with added tokens.
        if self._any_token_strips:
            self._strip_around_added_tokens(parts)
        tokens = self._encode_lines(parts[0], Place.START)
        for added, run in zip(parts[1::2], parts[2::2], strict=True):
            tokens.append(self._added[added].id)
            if len(run) < _SHORTEST_SPLIT_RUN:
                tokens += self._cached_run(run, Place.AFTER_TOKEN)
            else:
                tokens += self._encode_lines(run, Place.AFTER_TOKEN)
        if add_bos and self.bos is not None:
            return [self.bos, *dropwhile(lambda token: token == self.bos, tokens)]
        return tokens

    def parts(self, text: str) -> list[tuple[str, bool]]:
        """Split a prompt into (text, is_special_token) pairs, as `encode` would."""
        parts = []
        for index, part in enumerate(self._at_added.split(text)):
            if part:
                is_special = index % 2 == 1 and self._added[part].id in self._special_ids
                parts.append((part.replace(ESCAPE_MARK, ""), is_special))
        return parts

    def _mark_openers(self, text: str) -> str:
        for opener in self._openers:
            text = text.replace(opener, opener + ESCAPE_MARK)
        return text

    def _strip_around_added_tokens(self, parts: list[str]) -> None:
        for index in range(1, len(parts), 2):
            token = self._added[parts[index]]
            if token.strips_left:
                parts[index - 1] = parts[index - 1].rstrip(_ASCII_SPACE)
            if token.strips_right:
                parts[index + 1] = parts[index + 1].lstrip(_ASCII_SPACE)

    def _encode_lines(self, run: str, place: Place) -> list[int]:
        """Tokenise a long run line by line, so that unchanged lines come from the cache.

        With a template that has no special tokens, the whole prompt is one run and changes every
        turn.
        """
        ends = _LINE_END.finditer(run) if self._lines_are_independent else ()
        tokens: list[int] = []
        for start, end in pairwise([0, *(match.end() for match in ends), len(run)]):
            encode = self._cached_run if end - start <= _LONGEST_CACHED_RUN else self._encode_run
            tokens += encode(run[start:end], Place.AFTER_TEXT if start else place)
        return tokens

    @cached_property
    def _lines_are_independent(self) -> bool:
        """Whether splitting text at `_LINE_END` leaves its tokens unchanged."""
        if re.search(rb"\n[A-Za-z]", b"\0".join(self.pieces)):
            return False
        lines = ["One line.\n", "USER: 12\n", "and a word\n", "End"]
        whole = self._tokenize("".join(lines), Place.AFTER_TEXT)
        return list(whole) == [t for line in lines for t in self._tokenize(line, Place.AFTER_TEXT)]

    def _encode_run(self, run: str, place: Place) -> Sequence[int]:
        text = run.replace(ESCAPE_MARK, "")
        tokens = array("i", self._tokenize(text, place) if text else ())
        if ESCAPE_MARK in run and not self._special_ids.isdisjoint(tokens):
            # The runtime matched an escaped special token anyway. Split the text inside each one.
            first, *rest = self._at_special.sub(rf"\1{ESCAPE_MARK}", text).split(ESCAPE_MARK)
            tokens = array("i", self._tokenize(first, place))
            for part in rest:
                tokens.extend(self._tokenize(part, Place.AFTER_TEXT))
        return tokens

    @abstractmethod
    def _tokenize(self, text: str, place: Place) -> Sequence[int]:
        """Tokenise plain text with the runtime, adding no BOS or EOS."""

    def _is_special(self, token: AddedToken) -> bool:
        """Whether a token structures the prompt, so that user text must not produce it.

        Some models do not flag their role tags as control tokens, and list them among ordinary
        added tokens such as `<table>`.
        """
        if token.control or _BARRED_TAG.fullmatch(token.text):
            return True
        is_tag = bool(_TAG.fullmatch(token.text)) and token.text not in THINK_TAGS
        return is_tag and token.text in f"{self.chat_template}{self.tool_template}"


def _first_mark_of(marked_texts: Iterable[str]) -> re.Pattern[str]:
    """A regex for the mark that follows the first character of any of these texts."""
    texts = [text for text in marked_texts if text[1:2] == ESCAPE_MARK]
    return re.compile(f"{ESCAPE_MARK}(?<=(?={_any_of(texts)})..)", re.S)


def _any_of(texts: Iterable[str]) -> str:
    """A regex for the longest match among `texts`, built as a trie since there can be thousands."""

    def branches(tails: list[str]) -> str:
        groups = groupby(filter(None, tails), key=lambda tail: tail[0])
        options = [re.escape(head) + branches([t[1:] for t in group]) for head, group in groups]
        if options and not tails[0]:
            options.append("")
        return f"(?:{'|'.join(options)})" if len(options) > 1 else "".join(options)

    return branches(sorted(texts)) or "(?!)"
