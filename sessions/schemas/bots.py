"""Validation of a bot's name, time zone and documents, for requests and import files."""

import unicodedata
from functools import cache
from typing import Annotated
from zoneinfo import available_timezones

from pydantic import AfterValidator

_MAX_DOCUMENT_CHARACTERS = 2_000_000


@cache
def _timezones() -> dict[str, str]:
    return {name.casefold(): name for name in available_timezones() - {"localtime", "Factory"}}


def _check_timezone(text: str) -> str:
    wanted = text.strip().replace(" ", "_").casefold()
    if wanted and wanted not in _timezones():
        raise ValueError("should be the name of a time zone, such as Europe/Oslo or UTC")
    return _timezones().get(wanted, "")


def _label(longest: int) -> AfterValidator:
    def check(text: str) -> str:
        text = unicodedata.normalize("NFC", text.strip())
        has_controls = any(
            unicodedata.category(each) in ("Cc", "Zl", "Zp") for each in text[:longest]
        )
        if has_controls or not 0 < len(text) <= longest:
            raise ValueError(f"should be one line of 1 to {longest} characters")
        return text

    return AfterValidator(check)


def _check_document(text: str) -> str:
    if len(text) > _MAX_DOCUMENT_CHARACTERS:
        limit = f"{_MAX_DOCUMENT_CHARACTERS:,}"
        raise ValueError(f"has {len(text):,} characters, and the limit is {limit}. Split it up")
    if "\0" in text:
        raise ValueError("should be plain text or Markdown, but looks like a binary or UTF-16 file")
    if not any(map(str.isalnum, text)):
        raise ValueError("should have some words")
    return text


Timezone = Annotated[str, AfterValidator(_check_timezone)]
BotName = Annotated[str, _label(64)]
Title = Annotated[str, _label(200)]
DocumentText = Annotated[str, AfterValidator(_check_document)]
