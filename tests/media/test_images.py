import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile, TiffImagePlugin

from pipeline.config.media import MediaConfig
from pipeline.errors import ConfigError, RowError
from pipeline.io.keys import hash_bytes
from pipeline.media import decode, identify
from pipeline.media.image import jpeg
from tests.sources.helpers import encode, pixels, png, seeded

pillow_heif.register_heif_opener()

DEFAULTS = MediaConfig()
LOSSLESS = {"PNG": {}, "BMP": {}, "TIFF": {"compression": "tiff_lzw"}, "WEBP": {"lossless": True, "method": 0}}
# How a picture is stored under each orientation tag.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.transpose(1, 0, 2),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).transpose(1, 0, 2),
    8: lambda a: np.rot90(a, -1),
}


def see(data, config=DEFAULTS):
    return decode(data, "image", config)


def quadrants():
    colours = np.array([[[220, 30, 30], [30, 200, 30]], [[30, 30, 220], [230, 230, 230]]], np.uint8)
    return colours.repeat(16, 0).repeat(32, 1)


def distance(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b).mean()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def chunk(name, body, crc=None):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", crc or zlib.crc32(name + body))


def raw_png(width, depth, colour_type, row, *chunks, height=1):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"\0" + row))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + body + chunk(b"IEND", b"")


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_pictures_are_upright_and_headers_give_the_same_size(kind, orientation):
    data = encode(np.ascontiguousarray(STORED[orientation](quadrants())), kind, exif=exif(orientation), quality=95)
    assert distance(see(data), quadrants()) < 6
    assert {(info.width, info.height) for info in (identify(data, DEFAULTS, by) for by in ("pixels", "bytes"))} == {
        (64, 32)
    }


def test_an_orientation_after_the_pixels_counts():
    data = encode(np.ascontiguousarray(np.rot90(quadrants())))
    data = data[:-12] + chunk(b"eXIf", exif(6)[6:]) + data[-12:]
    assert np.array_equal(see(data), quadrants())
    assert identify(data, DEFAULTS, "bytes").width == 64


def transparent_logos():
    """A black pixel beside a transparent one."""
    rgba = Image.frombytes("RGBA", (2, 1), bytes([0, 0, 0, 255, 0, 0, 0, 0]))
    palette = Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette.putpalette([0] * 6)
    return {
        "rgba": encode(rgba),
        "webp": encode(rgba, "WEBP", lossless=True),
        "tiff": encode(rgba, "TIFF"),
        "avif": encode(rgba, "AVIF", quality=100),
        "heif": encode(rgba, "HEIF", quality=-1),
        "grey and alpha": encode(rgba.convert("LA")),
        "palette": encode(palette, transparency=1),
        "palette alphas": encode(palette, transparency=b"\xff\0"),
        "gif": encode(palette, "GIF", transparency=1, optimize=False),
        "rgb key": raw_png(2, 8, 2, bytes([0, 0, 0, 1, 2, 3]), chunk(b"tRNS", bytes([0, 1, 0, 2, 0, 3]))),
        "deep rgb key": raw_png(2, 16, 2, bytes(6) + b"\1\1\2\2\3\3", chunk(b"tRNS", b"\1\1\2\2\3\3")),
        "grey key": raw_png(2, 8, 0, b"\0\1", chunk(b"tRNS", b"\0\1")),
        "deep grey key": raw_png(2, 16, 0, b"\0\0\0\1", chunk(b"tRNS", b"\0\1")),
        "1-bit key": raw_png(2, 1, 0, b"\x40", chunk(b"tRNS", b"\0\1")),
        "2-bit key": raw_png(2, 2, 0, b"\x10", chunk(b"tRNS", b"\0\1")),
        "4-bit key": raw_png(2, 4, 0, b"\x01", chunk(b"tRNS", b"\0\1")),
        "deep grey and alpha": raw_png(2, 16, 4, b"\0\0\xff\xff\0\0\0\0"),
    }


@pytest.mark.parametrize(("form", "data"), transparent_logos().items(), ids=lambda value: str(value)[:20])
def test_every_form_of_transparency_is_flattened(form, data):
    assert distance(see(data), np.array([[[0, 0, 0], [255, 255, 255]]])) < 2
    assert distance(see(data, MediaConfig(background="#ff0080")), np.array([[[0, 0, 0], [255, 0, 128]]])) < 2


@pytest.mark.parametrize("by", ["pixels", "bytes"])
def test_the_background_is_in_the_key(by):
    data = transparent_logos()["rgba"]
    keys = [identify(data, MediaConfig(background=colour), by).key for colour in ("white", "#fff", "black")]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("kind", "dtype", "top"),
    [("PNG", "<u2", 65535), ("TIFF", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "i4", 65535), ("TIFF", "f4", 1)],
)
def test_deep_grey_spans_the_full_range(kind, dtype, top):
    ramp = np.arange(256)[None]
    assert np.array_equal(see(encode((ramp * top / 255).astype(dtype), kind))[..., 0], ramp)


def test_a_dark_deep_picture_stays_dark():
    assert see(encode(np.full((2, 2), 200, np.uint16))).max() <= 1


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "TIFF"), ("LAB", "TIFF")])
def test_other_colour_spaces_are_converted(mode, kind):
    assert distance(see(encode(Image.fromarray(quadrants()).convert(mode), kind)), quadrants()) < 6


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_colour_profile_is_honoured(kind):
    swapped = srgb_profile().replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    assert distance(see(encode(quadrants(), kind, icc_profile=swapped, quality=95)), quadrants()[..., ::-1]) < 6


def test_an_animation_gives_its_first_frame():
    frames = [Image.new("RGB", (4, 4), colour) for colour in ("red", "blue")]
    for kind in ("GIF", "PNG"):
        assert see(encode(frames[0], kind, save_all=True, append_images=frames[1:]))[0, 0].tolist() == [255, 0, 0]


def tiff_of(*parts, **options):
    """Each part is an image and its tags."""
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for image, tags in parts:
            image.save(writer, "TIFF", tiffinfo=tags, **options)
            writer.newFrame()
    return file.getvalue()


@pytest.mark.parametrize("by", ["pixels", "bytes"])
@pytest.mark.parametrize("options", [{}, {"big_tiff": True}], ids=["TIFF", "BigTIFF"])
def test_a_tiff_of_several_pages_is_an_error_that_counts_them(by, options):
    page = Image.fromarray(quadrants())
    data = tiff_of((page, {254: 2}), (page.reduce(4), {254: 3}), (page, {}), (page.reduce(2), {}), **options)
    with pytest.raises(RowError, match="TIFF of 3 pages"):
        identify(data, DEFAULTS, by)


@pytest.mark.parametrize("tags", [{254: 1}, {254: 4}, {255: 2}], ids=["reduced", "mask", "reduced, the old way"])
def test_a_thumbnail_or_mask_is_no_page(tags):
    page = Image.fromarray(quadrants())
    parts = [(page, {}), (page.reduce(4), tags)]
    for data in (tiff_of(*parts), tiff_of(*reversed(parts))):
        assert np.array_equal(see(data), quadrants())


@pytest.mark.parametrize("link", [8, 9, 2**32 - 1], ids=["a loop", "nonsense", "past the end"])
def test_a_broken_link_after_a_tiffs_only_page_is_ignored(link):
    data = encode(quadrants(), "TIFF")
    end = 10 + 12 * int.from_bytes(data[8:10], "little")
    assert np.array_equal(see(data[:end] + struct.pack("<I", link) + data[end + 4 :]), quadrants())


@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"iCCP", b"x\0\0" + zlib.compress(srgb_profile())),
        chunk(b"iCCP", b"x\0\0" + zlib.compress(b"not a profile")),
        chunk(b"iCCP", b"x\0\7junk"),
        chunk(b"eXIf", b"junk"),
        chunk(b"tEXt", b"a\0b", crc=1),
        chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(3 << 20))),
        chunk(b"pHYs", b"\0"),
        chunk(b"gAMA", struct.pack(">I", 100_000)),
    ],
    ids=lambda extra: extra[4:8].decode(),
)
def test_png_metadata_never_spoils_good_pixels(extra):
    assert identify(png(1)[:33] + extra + png(1)[33:], DEFAULTS).key == identify(png(1), DEFAULTS).key


@pytest.mark.parametrize(
    ("marker", "body"),
    [(0xE1, b"Exif\0\0junk"), (0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7f"), (0xE0, b"JFIF"), (0xE2, b"ICC_PROFILE\0")],
)
def test_jpeg_metadata_never_spoils_good_pixels(marker, body):
    clean = encode(quadrants(), "JPEG")
    segment = bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body
    assert np.array_equal(see(clean[:2] + segment + clean[2:]), see(clean))


def test_a_repair_keeps_the_orientation():
    data = encode(np.ascontiguousarray(np.rot90(quadrants())), exif=exif(6))
    assert np.array_equal(see(data[:33] + chunk(b"tEXt", b"a\0b", crc=1) + data[33:]), quadrants())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_half_a_picture_is_an_error_even_if_another_library_allows_it(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encode(pixels(0, 96, 96), kind)
    with pytest.raises(RowError) as caught:
        see(data[: len(data) // 2])
    assert caught.value.code == "undecodable"


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_cut_jpeg_that_was_padded_or_closed_is_an_error(mode, options):
    picture = pixels(0, 96, 96)
    picture[48:] = 128
    whole = encode(Image.fromarray(picture).convert(mode), "JPEG", **options)
    assert see(whole)[-1, -1].tolist() == [128] * 3
    assert np.array_equal(see(whole + bytes(99)), see(whole))
    for ending in (b"\xff\xd9", bytes(len(whole))):
        with pytest.raises(RowError, match="truncated"):
            see(whole[: len(whole) // 2] + ending)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (b"%PDF-1.7\n%\xe2\xe3", "a PDF"),
        (b"\0\0\0\x20ftypisom\0\0\2\0", "a video"),
        (b"\0\0\0\x14ftypqt  ", "a video"),
        (b"\x1a\x45\xdf\xa3\x9f\x42\x86", "a video"),
        (b"RIFF\x10\0\0\0AVI LIST", "a video"),
        (b"\0\0\0\x1cftypM4A ", "MP4 audio"),
        (b"\0\0\0\x1cftypheic", "header is damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "text"),
    ],
)
def test_other_files_are_named_for_what_they_are(data, cause):
    with pytest.raises(RowError, match=cause):
        identify(data, DEFAULTS)


@pytest.mark.parametrize("by", ["pixels", "bytes"])
def test_limits_are_checked_before_decoding(by):
    for side in (15_000, 100_000):
        with pytest.raises(RowError, match=r"media\.max_pixels"):
            identify(raw_png(side, 8, 2, b"", height=side), DEFAULTS, by)
    with pytest.raises(RowError, match=r"media\.max_bytes"):
        identify(png(0), MediaConfig(max_bytes=50), by)
    assert identify(png(0), MediaConfig(max_pixels=48, max_bytes=len(png(0))), by).width == 8


def test_a_key_is_the_hash_of_size_and_pixels():
    assert identify(png(0), DEFAULTS).key == hash_bytes(b"P6\n8 6\n255\n", pixels(0).tobytes())


def test_an_unknown_background_is_refused():
    with pytest.raises(ConfigError, match=r"media\.background"):
        MediaConfig(background="blurple")


def test_the_same_bytes_in_another_shape_and_other_solid_colours_differ():
    images = [Image.new("RGB", size, colour) for size in ((2, 6), (6, 2), (1, 12)) for colour in ("blue", "white")]
    assert len({identify(encode(image), DEFAULTS).key for image in images}) == len(images)


sizes = st.integers(1, 12)
kinds = st.sampled_from(sorted(LOSSLESS))


@seeded(80)
@given(st.integers(0, 2**32), sizes, sizes, kinds, st.sampled_from(sorted(STORED)), st.booleans())
def test_equal_pictures_give_equal_keys(seed, width, height, kind, orientation, with_alpha):
    picture = pixels(seed, width, height)
    orientation = 1 if kind == "BMP" else orientation
    stored = Image.fromarray(np.ascontiguousarray(STORED[orientation](picture))).convert(
        "RGBA" if with_alpha else "RGB"
    )
    data = encode(stored, kind, exif=exif(orientation), **LOSSLESS[kind])
    assert np.array_equal(see(data), picture)
    assert identify(data, DEFAULTS).key == identify(encode(picture), DEFAULTS).key


JPEG_OPTIONS = [{"subsampling": number} for number in range(3)]
JPEG_OPTIONS += [
    {"progressive": True},
    {"keep_rgb": True},
    {"restart_marker_blocks": 1},
    {"icc_profile": srgb_profile()},
]


@seeded(200)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from(["RGB", "L"]), st.sampled_from(JPEG_OPTIONS))
def test_the_quick_jpeg_decoder_gives_pillows_pixels_and_key(width, height, mode, options):
    data = encode(Image.fromarray(pixels(width, width, height)).convert(mode), "JPEG", **options)
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    assert np.array_equal(jpeg.decode_plain(Image.open(io.BytesIO(data)), data), expected)
    ours, lossless = (identify(file, DEFAULTS, perceptual=True) for file in (data, encode(expected)))
    assert (ours.key, ours.width, ours.height, ours.look) == (lossless.key, width, height, lossless.look)


def test_a_jpeg_with_stray_bytes_between_its_segments_is_whole():
    clean = encode(quadrants(), "JPEG")
    assert np.array_equal(see(clean.replace(b"\xff\xda", b"stray\xff\xda")), see(clean))


@seeded(80)
@given(st.integers(0, 2**32), sizes, sizes, st.integers(0, 10**6), st.integers(0, 7))
def test_one_changed_bit_gives_another_key(seed, width, height, at, bit):
    picture = pixels(seed, width, height)
    other = picture.copy()
    other.flat[at % other.size] ^= 1 << bit
    assert identify(encode(picture), DEFAULTS).key != identify(encode(other), DEFAULTS).key


@seeded(300)
@given(st.sampled_from(["PNG", "JPEG", "GIF", "TIFF", "BMP", "WEBP"]), st.integers(0, 400), st.binary(max_size=6))
def test_a_mangled_picture_decodes_to_its_stated_size_or_is_a_row_error(kind, at, junk):
    file = io.BytesIO(encode(pixels(0), kind, exif=exif(6), icc_profile=srgb_profile()[:140]))
    file.seek(at)
    file.write(junk)
    config = MediaConfig(max_pixels=10_000)
    try:
        picture = see(file.getvalue(), config)
    except RowError as error:
        assert error.code in ("undecodable", "too_large")
    else:
        info = identify(file.getvalue(), config, "bytes")
        assert picture.shape == (info.height, info.width, 3)
