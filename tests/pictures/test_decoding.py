"""Pictures as phones and chat programs save them."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from sessions.pictures.decoding import check_whole, described, pixels
from tests.support.pictures import drawn, file_of

UPRIGHT = drawn("red")
UPRIGHT.paste("blue", (0, 0, 16, 16))


def sideways(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return file_of(UPRIGHT.transpose(Image.Transpose.ROTATE_90), format, exif=exif)


def cut_out(mode):
    """The white background becomes transparent black."""
    values = np.array(UPRIGHT.convert("RGBA"))
    values[(values == 255).all(-1)] = 0
    return Image.fromarray(values).convert(mode)


FILES = {
    "png": [file_of(UPRIGHT), sideways("PNG"), file_of(cut_out("RGBA")), file_of(cut_out("P"))],
    "jpeg": [
        sideways("JPEG"),
        file_of(UPRIGHT.convert("CMYK"), "JPEG"),
        file_of(UPRIGHT, "JPEG", progressive=True),
        file_of(UPRIGHT, "MPO", save_all=True, append_images=[drawn("green")]),
    ],
    "webp": [sideways("WEBP"), file_of(cut_out("RGBA"), "WEBP", lossless=True)],
    "gif": [file_of(cut_out("RGBA"), "GIF", save_all=True, append_images=[drawn("green")])],
}
CASES = [(kind, data) for kind in FILES for data in FILES[kind]]


@pytest.mark.parametrize(("kind", "data"), CASES, ids=[kind for kind, _ in CASES])
def test_the_model_sees_what_a_person_sees(kind, data):
    picture = described(data)
    assert (picture.type, picture.width, picture.height) == (f"image/{kind}", *UPRIGHT.size)
    check_whole(data)
    seen = np.frombuffer(pixels(data, UPRIGHT.size), np.uint8).astype(int)
    assert np.abs(seen - np.array(UPRIGHT).ravel()).mean() < 8


def test_sixteen_bits_of_grey_are_scaled():
    grey = Image.fromarray(np.full((4, 4), 128 * 256, np.uint16))
    assert set(pixels(file_of(grey), (4, 4))) == {128}


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is not a PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "is not a PNG"),
        (file_of(UPRIGHT, "TIFF"), "is not a PNG"),
        (file_of(UPRIGHT)[:-60], "damaged"),
        (file_of(UPRIGHT, "JPEG")[:-200], "damaged"),
        (b"GIF89a\x00\x30\x00\x30" + file_of(UPRIGHT, "GIF")[10:], "pixels"),
        (b"GIF89a\xff\xff\xff\xff" + file_of(UPRIGHT, "GIF")[10:], "pixels"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(data, problem):
    with pytest.raises(ValueError, match=problem):
        check_whole(described(data).data)
