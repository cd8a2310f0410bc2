"""Images of more than 8 bits, and colour spaces."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, PngImagePlugin

import anyconv as ac
from anyconv.data import images
from anyconv.data.folder import ImageFiles

LEVELS = np.random.default_rng(0).permutation(4096)[: 20 * 24 * 4].reshape(20, 24, 4).astype(np.uint16)  # of 12 bits
RGB = LEVELS[..., :3]


def write_png(path, values, **chunks):
    def chunk(name, contents):
        return struct.pack(">I", len(contents)) + name + contents + struct.pack(">I", zlib.crc32(name + contents))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = np.diff(values.astype(">u2").view(np.uint8).reshape(height, -1), axis=0, prepend=np.uint8(0))
    body = zlib.compress(b"".join(b"\2" + row.tobytes() for row in rows))  # each as its difference from the one above
    parts = {"IHDR": header, **chunks, "IDAT": body, "IEND": b""}
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(name.encode(), part) for name, part in parts.items()))


def levels(path, colours="rgb"):
    return images.read(path, colours).astype(float) * 257


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_16_bit_png_keeps_every_level(tmp_path, channels):
    write_png(tmp_path / "a.png", values := LEVELS[..., :channels])
    alpha = values[..., -1:] / 65535 if channels in (2, 4) else 1
    expected = values[..., : 1 if channels < 3 else 3] * alpha + 65535 * (1 - alpha)
    np.testing.assert_allclose(levels(tmp_path / "a.png"), np.broadcast_to(expected, RGB.shape), atol=0.02)


def test_a_16_bit_png_is_turned_and_its_transparent_colour_is_white(tmp_path):
    exif = b"II*\0\x08\0\0\0\x01\0" + struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + bytes(4)
    write_png(tmp_path / "a.png", np.rot90(RGB).copy(), eXIf=exif, tRNS=RGB[0, 0].astype(">u2").tobytes())
    expected = RGB.copy()
    expected[0, 0] = 65535
    np.testing.assert_allclose(levels(tmp_path / "a.png"), expected, atol=0.02)


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(
    "layout", [{"rowsperstrip": 7}, {"compression": "zlib", "predictor": True}, {"tile": (16, 16)}]
)
@pytest.mark.parametrize("values", [RGB, RGB[..., 0]], ids=["colour", "grey"])
def test_a_16_bit_tiff_keeps_every_level(tmp_path, values, layout, byteorder):
    tifffile.imwrite(tmp_path / "a.tif", values, byteorder=byteorder, **layout)
    np.testing.assert_allclose(levels(tmp_path / "a.tif"), np.broadcast_to(np.atleast_3d(values), RGB.shape), atol=0.02)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (RGB.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
        (RGB[..., 0], {"photometric": "miniswhite"}, 65535 - RGB[..., [0, 0, 0]]),
        (np.dstack([RGB, 0 * RGB[..., 0] + 40000]), {"photometric": "rgb", "extrasamples": [1]}, RGB + 25535),
        (LEVELS, {"photometric": "rgb", "extrasamples": [0]}, RGB),
        (LEVELS, {"photometric": "separated"}, (65535 - RGB) * (1 - LEVELS[..., 3:] / 65535)),
        (RGB[..., 0] / np.float32(65535), {}, RGB[..., [0, 0, 0]]),
    ],
    ids=["planes", "white is zero", "premultiplied", "extra channel", "cmyk", "floats"],
)
def test_a_rarer_kind_of_tiff_keeps_every_level(tmp_path, values, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    np.testing.assert_allclose(levels(tmp_path / "a.tif"), expected, atol=0.02)


def test_compressed_planes_of_16_bits_are_refused_and_not_cut_to_8(tmp_path):
    options = {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", RGB.transpose(2, 0, 1), **options)
    with pytest.raises(ac.ModelError, match="Save it interleaved"):
        images.read(tmp_path / "a.tif")


@pytest.mark.parametrize(("magic", "values"), [(b"P6", RGB), (b"P5", RGB[..., :1])], ids=["colour", "grey"])
def test_a_pnm_is_scaled_by_the_white_that_it_declares(tmp_path, magic, values):
    (tmp_path / "a.pnm").write_bytes(magic + b"\n24 20\n4095\n" + values.astype(">u2").tobytes())
    expected = np.broadcast_to(values, RGB.shape)
    np.testing.assert_allclose(images.read(tmp_path / "a.pnm") / 255 * 4095, expected, atol=0.05)


def test_levels_survive_resizing_cropping_the_cache_and_a_batch_with_8_bit_images(tmp_path):
    write_png(tmp_path / "deep.png", RGB)
    Image.new("RGB", (24, 20), (51, 51, 51)).save(tmp_path / "plain.png")
    paths = [tmp_path / "deep.png", tmp_path / "plain.png"]
    dataset = ImageFiles(paths, np.arange(2), {"resize": 10, "pad": 1, "crop": 8})
    dataset._keep(1 << 20)
    tensor = torch.tensor(RGB / 65535).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(tensor, (10, 12), mode="bilinear", antialias=True)[0, :, 1:9, 2:10]
    for _ in range(2):
        np.testing.assert_allclose(dataset._batch([0, 1])[0], [expected, np.full((3, 8, 8), 0.2)], 1e-5)


def fixed(*values):
    return np.round(np.array(values) * 65536).astype(">i4").tobytes()


def profile(space, connection=b"XYZ ", **tags):
    tags["wtpt"], start, table = b"XYZ \0\0\0\0" + fixed(0.9642, 1, 0.8249), 132 + 12 * (len(tags) + 1), b""
    body = b""
    for name, tag in tags.items():
        table += struct.pack(">4sII", name.encode(), start + len(body), len(tag))
        body += tag + bytes(-len(tag) % 4)
    kind = b"prtr" if space == b"CMYK" else b"mntr"
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(body), 0x02400000, kind, space, connection, b"acsp")
    return (header + fixed(0.9642, 1, 0.8249)).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def display_p3(curve):
    primaries = {"r": (0.51512, 0.2412, -0.00105), "g": (0.29198, 0.69225, 0.04189), "b": (0.1571, 0.06657, 0.78407)}
    tags = {f"{name}XYZ": b"XYZ \0\0\0\0" + fixed(*xyz) for name, xyz in primaries.items()}
    return profile(b"RGB ", **tags, **{f"{name}TRC": curve for name in "rgb"})


def printer():
    """A table in which the inks lower the lightness, and cyan and yellow tint."""
    cyan, magenta, yellow, black = np.indices((2,) * 4).reshape(4, -1)
    lab = np.stack([(255 - 50 * (cyan + magenta)) * (1 - 0.8 * black), 128 - 15 * cyan, 128 + 20 * yellow], -1)
    head = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + fixed(*np.eye(3).flat)
    return profile(
        b"CMYK", b"Lab ", A2B0=head + bytes(range(256)) * 4 + lab.astype("u1").tobytes() + bytes(range(256)) * 3
    )


P3 = display_p3(b"para\0\0\0\0\0\3\0\0" + fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045))
LINEAR_GREY = profile(b"GRAY", kTRC=b"curv" + bytes(8))
PROFILES = {
    "parametric": ("RGB", P3),
    "power": ("RGB", display_p3(b"para" + bytes(8) + fixed(1.8))),
    "gamma": ("RGB", display_p3(b"curv" + struct.pack(">4xIH", 1, 563))),
    "table": ("RGB", display_p3(b"curv" + struct.pack(">4xI4H", 4, 0, 9000, 30000, 65535))),
    "grey": ("L", LINEAR_GREY),
    "cmyk": ("CMYK", printer()),
}


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("PNG", "RGB"),
        ("PNG", "RGBA"),
        ("PNG", "P"),
        ("TIFF", "RGB"),
        *((k, "RGB") for k in ("JPEG", "WEBP", "AVIF", "HEIF")),
    ],
)
def test_display_p3_becomes_srgb(tmp_path, kind, mode):
    pytest.importorskip("pillow_heif").register_heif_opener()
    Image.new(mode, (16, 16), (180, 90, 60)).save(tmp_path / "a", kind, icc_profile=P3, quality=100)
    is_lossy = kind not in ("PNG", "TIFF")
    np.testing.assert_allclose(images.read(tmp_path / "a")[0, 0], (193, 83, 51), atol=2 * is_lossy)


@pytest.mark.parametrize("name", PROFILES)
def test_8_and_16_bits_get_little_cms_colours_and_16_keep_their_levels(tmp_path, name):
    mode, contents = PROFILES[name]
    values = (LEVELS[..., : len(mode)] % 100 + 80).astype(np.uint8)
    image = Image.frombytes(mode, (24, 20), values.tobytes())
    expected = ImageCms.profileToProfile(image, io.BytesIO(contents), ImageCms.createProfile("sRGB"), outputMode="RGB")
    assert np.abs(np.asarray(expected, int) - np.asarray(image.convert("RGB"))).max() > 10

    def read(array):
        photometric = {"L": "minisblack", "RGB": "rgb", "CMYK": "separated"}[mode]
        tifffile.imwrite(tmp_path / "a.tif", array.squeeze(), photometric=photometric, iccprofile=contents)
        return images.read(tmp_path / "a.tif")

    np.testing.assert_array_equal(read(values), expected)
    np.testing.assert_allclose(read(values * np.uint16(257)), expected, atol=1.5)
    ramp = np.broadcast_to(np.arange(20000, 20480, dtype=np.uint16).reshape(20, 24, 1), values.shape)
    assert len(np.unique(read(ramp)[..., 1])) == 480


@pytest.mark.parametrize(
    "contents",
    [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), P3[:150], LINEAR_GREY],
    ids=["srgb", "damaged", "of another colour space"],
)
def test_a_profile_that_says_nothing_new_changes_nothing(tmp_path, contents):
    write_png(tmp_path / "a.png", RGB, iCCP=b"name\0\0" + zlib.compress(contents))
    np.testing.assert_allclose(levels(tmp_path / "a.png"), RGB, atol=0.02)


def write_with_code_points(path, kind, primaries, transfer, colour=(180, 90, 60)):
    image = Image.new("RGB", (16, 16), colour)
    if kind == "deep PNG":
        write_png(path, np.asarray(image) * np.uint16(257), cICP=bytes([primaries, transfer, 0, 1]))
    elif kind == "PNG":
        (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([primaries, transfer, 0, 1]))
        image.save(path, kind, pnginfo=chunks)
    elif kind == "AVIF":
        image.save(path, kind, quality=100)
        path.write_bytes(
            path.read_bytes().replace(b"nclx\0\1\0\x0d", b"nclx" + struct.pack(">HH", primaries, transfer))
        )
    else:
        points = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 6}
        pytest.importorskip("pillow_heif").from_pillow(image).save(path, quality=-1, chroma=444, **points)
    return path


@pytest.mark.parametrize(("kind", "error"), [("PNG", 0), ("deep PNG", 0.5), ("HEIF", 2), ("AVIF", 2)])
def test_a_colour_space_stated_by_code_points_becomes_srgb_and_hdr_is_an_error(tmp_path, kind, error):
    def read(*points):
        return images.read(write_with_code_points(tmp_path / "a", kind, *points))[0, 0]

    np.testing.assert_allclose(read(12, 13), (193, 83, 51), atol=error)
    np.testing.assert_allclose(read(1, 13), (180, 90, 60), atol=error)
    np.testing.assert_allclose(read(1, 8, (128, 128, 128)), 188, atol=error)  # linear light
    with pytest.raises(ac.ModelError, match="HDR"):
        read(9, 16)


@pytest.mark.parametrize("mode", ["I;16", "RGB;16", "RGBA;16"])
def test_a_10_bit_heic_keeps_every_level(tmp_path, mode):
    ramp = np.arange(1024, dtype=np.uint16).reshape(32, 32, 1)
    values = np.dstack([ramp] * 3 + [0 * ramp + 1023])[..., : mode.index(";")] << 6
    image = pytest.importorskip("pillow_heif").from_bytes(mode, (32, 32), values.tobytes())
    image.save(tmp_path / "a.heic", quality=-1, chroma=444)
    np.testing.assert_allclose(images.read(tmp_path / "a.heic") / 255 * 1023, ramp.repeat(3, 2), atol=0.01)


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_float_tiff_is_read_in_either_byte_order(tmp_path, compression, byteorder):
    tifffile.imwrite(tmp_path / "a.tif", RGB[..., 0] / np.float32(65535), byteorder=byteorder, compression=compression)
    np.testing.assert_allclose(levels(tmp_path / "a.tif", "grey"), RGB[..., :1], atol=0.02)


BANDS = np.stack([RGB[..., 0]] * 5)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (BANDS, {"photometric": "minisblack", "planarconfig": "separate"}, "5 bands of 16 bits"),
        (BANDS, {"photometric": "minisblack", "planarconfig": "separate", "compression": "zlib"}, "5 bands"),
        (BANDS, {"photometric": "rgb", "planarconfig": "separate", "extrasamples": [2, 0]}, "5 bands"),
        (RGB / np.float32(4096), {"photometric": "rgb"}, "3 bands of 32 bits"),
        (BANDS, {"imagej": True, "truncate": True}, "stack of several frames"),
        (BANDS, {"photometric": "minisblack", "truncate": True}, "stack of several frames"),
        (np.float32([[0, np.nan]]), {}, "are NaN"),
    ],
)
def test_a_tiff_that_is_not_one_image_is_an_error_that_says_why(tmp_path, values, options, message):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    with pytest.raises(ac.ModelError, match=message):
        images.read(tmp_path / "a.tif")


@pytest.mark.parametrize("options", [{"imagej": True}, {"description": "ImageJ=1.53\nimages=5\n", "bigtiff": True}])
def test_one_frame_from_imagej_is_read(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", BANDS[0], **options)
    np.testing.assert_allclose(levels(tmp_path / "a.tif", "grey"), RGB[..., :1], atol=0.02)
