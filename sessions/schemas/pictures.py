"""Validation of pictures, for requests and import files."""

import binascii
from base64 import urlsafe_b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from sessions.errors import InvalidRequest, TooLarge
from sessions.params.validation import as_list, fold_case
from sessions.pictures.picture import Picture

_MAX_PICTURES = 100
_MAX_PIXELS = 1_000_000_000
_PART_TYPES = ("image_url", "input_image", "image")
_SEND_DATA = "should be base64 or a data URL"

_in_request: ContextVar[list[Picture]] = ContextVar("pictures")


@contextmanager
def within_request_limits() -> Iterator[None]:
    """The pictures that the block validates are counted together, and decoded only after it."""
    found: list[Picture] = []
    reset = _in_request.set(found)
    try:
        yield
    finally:
        _in_request.reset(reset)
    if sum(picture.width * picture.height for picture in found) > _MAX_PIXELS:
        raise TooLarge(f"The pictures have over {_MAX_PIXELS:,} pixels. Send fewer at once.")
    for number, picture in enumerate(found, 1):
        try:
            _check_whole(picture)
        except ValueError as error:
            raise InvalidRequest(f"Picture {number} of this request {error}.") from None


def with_pictures_apart(body: Any, field: str) -> Any:
    """Move the pictures among the content parts in `field` to `images`."""
    keys = {key.lower(): key for key in body} if isinstance(body, dict) else {}
    parts = body[keys[field]] if field in keys else None
    if not (isinstance(parts, list) and any(map(_is_picture, parts))):
        return body
    others = {key: value for key, value in body.items() if key.lower() != "images"}
    images = [*as_list(body.get(keys.get("images")) or []), *filter(_is_picture, parts)]
    return others | {keys[field]: [p for p in parts if not _is_picture(p)], "images": images}


def _is_picture(part: object) -> bool:
    return isinstance(part, dict) and fold_case(part.get("type")) in _PART_TYPES


def _source(value: object) -> object:
    """Each API wraps a picture in its own way."""
    while isinstance(value, dict):
        names = ("image_url", "image", "source", "url", "data")
        value = next(filter(None, map(value.get, names)), None)
    return value


def _parse(value: object) -> Picture:
    from sessions.pictures.decoding import described  # Pillow is slow to import.

    if not isinstance(text := _source(value), str):
        raise ValueError(_SEND_DATA)
    if text.lstrip()[:5].lower() == "data:":
        text = text.partition(",")[2]
    elif "://" in text[:16]:
        raise ValueError(f"{_SEND_DATA}, as the service never fetches a URL")
    found = _in_request.get(None)
    if found and len(found) == _MAX_PICTURES:
        raise TooLarge(f"The request has over {_MAX_PICTURES} pictures. Send fewer at once.")
    try:
        picture = described(urlsafe_b64decode(f"{text}==".encode()))
    except binascii.Error:
        raise ValueError(_SEND_DATA) from None
    if found is None:
        _check_whole(picture)
    else:
        found.append(picture)
    return picture


def _parse_or_refer(value: object) -> Picture:
    """A picture without a type is only the id of a stored one."""
    if isinstance(value, dict) and isinstance(id := value.get("file_id"), str):
        return Picture(id, "", 0, 0)
    return _parse(value)


def _check_whole(picture: Picture) -> None:
    from sessions.pictures.decoding import check_whole

    check_whole(picture.data or b"")


_LIST = Field(fail_fast=True, description="PNG, JPEG, WebP or GIF, as base64 or data URLs.")
_Picture = Annotated[Picture, PlainValidator(_parse, json_schema_input_type=str)]
_PictureOrId = Annotated[Picture, PlainValidator(_parse_or_refer, json_schema_input_type=str)]
Pictures = Annotated[list[_Picture], _LIST, BeforeValidator(as_list)]
PicturesOrIds = Annotated[list[_PictureOrId], _LIST, BeforeValidator(as_list)]
