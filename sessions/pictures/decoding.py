"""Reading picture files with Pillow. Each function raises ValueError for a bad file."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from io import BytesIO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from sessions.pictures.picture import Picture

MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations.
_TOO_LARGE = f"has over {MAX_PIXELS:,} pixels. Scale it down"

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit is lower.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL")  # Such as of broken EXIF.


def described(data: bytes) -> Picture:
    """This decodes no pixels."""
    with _opened(data) as image:
        (width, height), kind = image.size, str(image.format)
        if width * height <= MAX_PIXELS and _orientation(image) in _SIDEWAYS:
            width, height = height, width
    if width * height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    kind = "jpeg" if kind == "MPO" else kind.lower()  # A phone's JPEG may hold further pictures.
    return Picture(sha256(data).hexdigest(), f"image/{kind}", width, height, data)


def check_whole(data: bytes) -> None:
    with _opened(data) as image:
        image.draft(None, (1, 1))
        image.load()


def pixels(data: bytes, size: tuple[int, int]) -> bytes:
    """The first frame in RGB: upright, on white, and at this size."""
    with _opened(data) as file:
        orientation = _orientation(file)
        file.draft(None, size[::-1] if orientation in _SIDEWAYS else size)
        image = ImageOps.exif_transpose(file) if orientation else file
        if image.mode.startswith("I"):  # Grey in 16 bits, which `convert` would clip.
            image = image.convert("I").point(lambda value: value / 256).convert("L")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB").resize(size, Image.Resampling.BICUBIC).tobytes()


def _orientation(image: Image.Image) -> int:
    """A PNG's own `getexif` decodes all pixels, to look for EXIF data behind them."""
    return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 0))


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise ValueError("is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ValueError(f"is a damaged file ({error})") from None
