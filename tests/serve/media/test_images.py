import importlib
import struct
import subprocess

import av
import numpy as np
import pytest
from media import create_image, write_heic
from PIL import ExifTags, Image, ImageOps

from serve.base.environment import configure_ultralytics_environment
from serve.media import images
from serve.media.images import UnreadableImageError, read_image, read_size_and_orientation


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P"])
def test_every_mode_reads_as_the_same_rgb(tmp_path, mode):
    Image.fromarray(create_image()).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png"), create_image())


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_and_known_from_the_header(tmp_path, suffix, orientation):
    image = Image.fromarray(create_image())
    image.getexif()[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / f"a.{suffix}", exif=image.getexif())
    expected = ImageOps.exif_transpose(image)
    assert read_size_and_orientation(tmp_path / f"a.{suffix}")[0] == expected.size
    assert np.abs(read_image(tmp_path / f"a.{suffix}").astype(int) - np.asarray(expected)).mean() < 2


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_thermal_frame_keeps_its_levels(tmp_path, suffix):
    levels = np.tile(np.arange(7800, 8200, dtype=np.uint16), (100, 1))
    levels[0, 0] = 65535  # A hot pixel.
    Image.fromarray(levels).save(tmp_path / f"a.{suffix}")
    row = read_image(tmp_path / f"a.{suffix}")[50, :, 0]
    assert (row[0], row[200], row[-1], len(set(row))) == (0, 128, 255, 256)


def test_sixteen_bit_colour_keeps_its_low_byte(tmp_path):
    levels = np.tile(np.arange(7800, 8200, dtype=np.uint16)[:, None], (20, 1, 3))
    encoder = av.CodecContext.create("png", "w")
    encoder.width = 400
    encoder.height = 20
    encoder.pix_fmt = "rgb48be"
    (tmp_path / "a.png").write_bytes(bytes(encoder.encode(av.VideoFrame.from_ndarray(levels, format="rgb48be"))[0]))
    assert len(np.unique(read_image(tmp_path / "a.png"))) == 256


def test_eight_bits_saved_as_sixteen_are_not_stretched(tmp_path):
    Image.fromarray(create_image()[..., 0].astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png"), create_image())


@pytest.mark.parametrize("kept_bytes", [0, 10, 900])
def test_truncated_image_error_names_the_file(tmp_path, kept_bytes):
    path = tmp_path / "cut.jpg"
    Image.fromarray(create_image()).save(path)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(UnreadableImageError, match=r"cut\.jpg"):
        read_image(path)


@pytest.mark.filterwarnings("ignore:Image size")
def test_oversized_image_is_rejected_from_its_header(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 12000 11000 255\n")
    with pytest.raises(UnreadableImageError, match=f"{images.MAX_PIXELS // 10**6} megapixels"):
        read_image(tmp_path / "a.pgm")


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_tiled_heic_is_read_complete_and_upright(tmp_path, name, orientation):
    rgb = create_image((1100, 600), box=(900, 400, 1050, 580))
    write_heic(tmp_path / name, rgb, orientation)
    assert b"grid" in (tmp_path / name).read_bytes()[:2000]
    expected = np.rot90(rgb, -1) if orientation == 6 else rgb
    assert read_size_and_orientation(tmp_path / name)[0] == expected.shape[1::-1]
    assert np.abs(read_image(tmp_path / name, min_side=320).astype(int) - expected).mean() < 2


def test_truncated_heic_error_names_the_file(tmp_path):
    path = write_heic(tmp_path / "cut.heic", create_image())
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(UnreadableImageError, match=r"cut\.heic"):
        read_image(path)


def test_multipage_tiff_logs_a_warning(tmp_path, info_log):
    Image.fromarray(create_image()).save(
        tmp_path / "a.tif", save_all=True, append_images=[Image.fromarray(create_image())]
    )
    read_image(tmp_path / "a.tif")
    assert "a.tif contains several images" in info_log.text


def test_damaged_image_starts_no_installer_after_ultralytics_patches_pillow(tmp_path, monkeypatch):
    configure_ultralytics_environment()
    patches = importlib.import_module("ultralytics.utils.patches")
    monkeypatch.setattr(patches, "_pil_plugins_registered", False)
    monkeypatch.setattr("ultralytics.utils.checks.AUTOINSTALL", True)
    monkeypatch.setattr(subprocess, "Popen", lambda command, **_: pytest.fail(f"Started {command}"))
    (tmp_path / "a.jpg").write_text("not an image")
    with pytest.raises(UnreadableImageError, match="not an image"):
        read_image(tmp_path / "a.jpg")
    assert patches._pil_plugins_registered  # The patched `Image.open` did reach its requirements check.


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"keep_rgb": True}])
@pytest.mark.parametrize(("min_side", "size_wh"), [(None, (333, 201)), (160, (167, 101)), (40, (42, 26))])
def test_jpeg_decoding_matches_pillow(tmp_path, options, min_side, size_wh):
    noise = np.random.default_rng(0).integers(0, 256, (201, 333, 3), np.uint8)
    path = tmp_path / "a.jpg"
    Image.fromarray(noise).save(path, **options)
    with Image.open(path) as expected:
        expected.draft("RGB", min_side and (min_side, min_side // 2))
        assert expected.size == size_wh and np.array_equal(read_image(path, min_side), expected)


def test_jpeg_with_stray_bytes_between_its_segments_is_read(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(create_image()).save(path)
    clean = read_image(path)
    path.write_bytes(path.read_bytes().replace(b"\xff\xc0", b"\0\0\0\xff\xc0", 1))
    assert np.array_equal(read_image(path), clean)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_jpeg_may_lack_its_end_marker_but_no_image_data(tmp_path, options, mode, orientation):
    path = tmp_path / "a.jpg"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save(path, exif=exif, **options)
    content = path.read_bytes()
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image).convert("RGB")
    for missing_bytes in (0, 1, 2):
        path.write_bytes(content[: len(content) - missing_bytes])
        assert np.array_equal(read_image(path), expected)
    for missing_bytes in (8, 100, len(content) // 2):
        path.write_bytes(content[:-missing_bytes])
        with pytest.raises(UnreadableImageError, match="truncated"):
            read_image(path)


def test_jpeg_truncated_before_its_end_marker_gives_a_warning(tmp_path, info_log):
    path = tmp_path / "a.jpg"
    Image.fromarray(create_image()).save(path)
    read_image(path)
    assert not info_log.text
    path.write_bytes(path.read_bytes()[:-200] + images.JPEG_END_MARKER)
    read_image(path)
    assert "a.jpg is truncated" in info_log.text


def test_jpeg_with_a_depth_map_gives_its_first_image_without_a_warning(tmp_path, info_log):
    path = tmp_path / "a.jpg"
    Image.fromarray(create_image()).save(path, "MPO", save_all=True, append_images=[Image.new("RGB", (32, 18))])
    assert np.abs(read_image(path).astype(int) - create_image()).mean() < 2
    assert not info_log.text


def pack_exif(*entries):
    """Pack (tag, type, count, value) entries into a little-endian EXIF block."""
    packed_entries = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + packed_entries + bytes(4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("exif", "is_rotated"),
    [
        (pack_exif((274, 3, 1, 6), (282, 2, 3, 0x3237)), True),  # XResolution as the string "72".
        (pack_exif((271, 11, 1, 0x3F800000), (274, 3, 1, 6)), True),  # Make as a float.
        (pack_exif((274, 4, 1, 6), (0x8769, 4, 1, 10**6)), True),  # A directory beyond the end.
        (pack_exif((274, 3, 1, 6), (282, 5, 0, 0)), True),  # XResolution with no value.
        (pack_exif((274, 3, 1, 0)), False),
        (pack_exif((274, 3, 0, 6)), False),
        (b"Exif\0\0not a TIFF header", False),
        (b"Exif\0\0II*\0\x08", False),
    ],
)
def test_malformed_exif_does_not_stop_reading(tmp_path, suffix, exif, is_rotated):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(create_image()).save(path, exif=exif)
    expected = np.rot90(create_image(), -1) if is_rotated else create_image()
    assert read_size_and_orientation(path) == (expected.shape[1::-1], 6 if is_rotated else 1)
    assert np.abs(read_image(path).astype(int) - expected).mean() < 2
