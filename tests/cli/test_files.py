import numpy as np
import pytest
from PIL import Image

from spcore import SpcoreError
from spcore.cli.check.files import read_image, read_text


@pytest.mark.parametrize("data", ["café\nau lait".encode(), "café\r\nau lait".encode("utf-8-sig")])
def test_text_as_editors_save_it(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert read_text(tmp_path / "text") == "café\nau lait"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("café".encode("cp1252"), "saved as UTF-8"),
        ("plain".encode("utf-16"), "saved as UTF-8"),
        ("plain".encode("utf-16-le"), "binary or UTF-16"),
        (b" \n", "holds no text"),
    ],
)
def test_text_that_would_be_misread_is_refused(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(SpcoreError, match=message):
        read_text(tmp_path / "text")


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "colour"),
    [
        ("1", 1, "bmp", (255, 255, 255)),
        ("L", 100, "png", (100, 100, 100)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "png", (255, 127, 127)),
        ("CMYK", (255, 0, 0, 0), "jpg", (0, 255, 255)),
        ("P", (10, 20, 30), "gif", (10, 20, 30)),
        ("I;16", 128 * 257, "png", (128, 128, 128)),
        ("F", 0.25, "tiff", (255, 255, 255)),
    ],
)
def test_pictures_of_every_mode_keep_their_colour(tmp_path, mode, value, suffix, colour):
    Image.new(mode, (5, 4), value).save(tmp_path / f"picture.{suffix}")
    picture = read_image(tmp_path / f"picture.{suffix}")
    assert (picture.mode, picture.size) == ("RGB", (5, 4))
    assert np.abs(np.asarray(picture).astype(int) - colour).max() <= 1


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation tag: a quarter turn
    Image.new("RGB", (8, 4)).save(tmp_path / "photo.jpg", exif=exif)
    assert read_image(tmp_path / "photo.jpg").size == (4, 8)


@pytest.mark.parametrize("name", ["missing.png", "words.png", "empty.png", "cut.png", "."])
def test_anything_else_is_refused(refusal, tmp_path, name):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:500])
    (tmp_path / "words.png").write_text("not a picture")
    (tmp_path / "empty.png").touch()
    assert f"Cannot read the image in {tmp_path / name}" in refusal(f"check vit --image {tmp_path / name}")
