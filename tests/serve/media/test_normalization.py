import struct
import zlib

import av
import numpy as np
import pillow_heif
import pytest
from media import create_scene
from PIL import Image

from serve.media.images import UnreadableImageError, read_image, to_rgb8
from serve.media.inputs import load_rgb
from serve.media.video.display import normalize_frame
from serve.media.video.reader import VideoReader

# 100 levels, within the range of every type under test.
LEVELS = np.asarray(create_scene(0, (200, 160), level=65, spread=45).convert("L")).clip(10, 110).astype(np.int64)
EXPECTED = np.interp(LEVELS, np.percentile(LEVELS, [0.01, 99.99], method="nearest"), [0, 255])[..., None]
TOP = np.s_[:100]


def assert_scene_is_stretched(rgb, region=np.s_[:], tolerance=4):
    assert rgb.dtype == np.uint8 and rgb.shape == (*LEVELS.shape, 3)
    assert np.abs(rgb - EXPECTED)[region].max() <= tolerance


def write_tiff(path, samples, is_compressed=False):
    """Write one strip in the type and byte order of `samples`, which Pillow cannot do for most types."""
    order = ">" if samples.dtype.byteorder == ">" else "<"
    height, width, channel_count = np.atleast_3d(samples).shape
    strip = zlib.compress(samples.tobytes()) if is_compressed else samples.tobytes()
    strip += bytes(len(strip) % 2)
    tags = {
        256: width,
        257: height,
        258: 8 * samples.itemsize,
        259: 8 if is_compressed else 1,
        262: 1 if channel_count == 1 else 2,
        273: 8,
        277: channel_count,
        278: height,
        279: len(strip),
        339: "uif".index(samples.dtype.kind) + 1,
    }
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    entries = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(header + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))
    return path


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(
    ("sample_type", "offset"),
    [("i1", -60), ("u2", 28000), ("i2", -60), ("i4", -(10**9)), ("u4", 2**31 - 60), ("f4", -60), ("f8", 273.15)],
)
def test_every_tiff_sample_type_and_its_array_give_the_same_image(
    tmp_path, sample_type, offset, byte_order, is_compressed
):
    samples = (LEVELS + offset).astype(byte_order + sample_type)
    assert_scene_is_stretched(read_image(write_tiff(tmp_path / "a.tif", samples, is_compressed)), tolerance=1)
    assert_scene_is_stretched(load_rgb(samples), tolerance=1)


def test_unsupported_tiff_sample_type_is_named(tmp_path):
    with pytest.raises(UnreadableImageError, match="3-channel 32-bit float"):
        read_image(write_tiff(tmp_path / "a.tif", np.zeros((4, 4, 3), np.float32)))


@pytest.mark.parametrize(("magic", "channel_count"), [("P5", 1), ("P6", 3)])
@pytest.mark.parametrize("max_value", [4095, 65535])
def test_netpbm_keeps_its_low_bits(tmp_path, magic, channel_count, max_value):
    samples = (LEVELS + 2000).astype(">u2").repeat(channel_count)
    (tmp_path / "a.ppm").write_bytes(f"{magic} 200 160 {max_value}\n".encode() + samples.tobytes())
    assert_scene_is_stretched(read_image(tmp_path / "a.ppm"))


@pytest.mark.parametrize("pixel_format", ["gray10le", "gray12le", "gray14le", "gray16le", "gbrp16le"])
def test_video_gives_the_same_image_at_every_depth(tmp_path, pixel_format):
    samples = (LEVELS + 500).astype(np.uint16)
    frame = av.VideoFrame.from_ndarray(np.dstack([samples] * 3) if "gbr" in pixel_format else samples, pixel_format)
    assert_scene_is_stretched(load_rgb(frame), tolerance=1)
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=200, height=160, pix_fmt=pixel_format)
        for frame.pts in range(2):
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    with VideoReader(tmp_path / "a.mkv") as reader:
        frames = list(reader)
    assert [float(frame.time) for frame in frames] == [0, 0.04]
    assert_scene_is_stretched(frames[1].picture.to_ndarray(format="rgb24"), tolerance=1)


def make_planar_frame(levels, pixel_format, chroma_offset=0):
    frame = av.VideoFrame(200, 160, pixel_format)
    chroma = 2 ** (frame.format.components[0].bits - 1) + chroma_offset
    for index, plane in enumerate(frame.planes):
        samples = np.frombuffer(plane, "<u2").reshape(plane.height, -1)
        samples[:, : plane.width] = levels if index == 0 or frame.format.is_rgb else chroma
    return frame


def encode_frame(path, codec, frame, options):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, width=200, height=160, pix_fmt=frame.format.name, options=options)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize("pixel_format", ["yuv420p10le", "yuv422p12le", "yuv444p16le", "gbrp12le"])
def test_thermal_video_in_a_color_format_is_stretched(tmp_path, pixel_format):
    frame = make_planar_frame(LEVELS + 2 ** (int(pixel_format[-4:-2]) - 1), pixel_format)
    with VideoReader(encode_frame(tmp_path / "a.mkv", "ffv1", frame, {})) as reader:
        (decoded,) = reader
    assert_scene_is_stretched(decoded.picture.to_ndarray(format="rgb24"), tolerance=1)


@pytest.mark.parametrize(
    ("levels", "chroma_offset", "transfer"),
    [
        (LEVELS + 64, 0, 1),
        (np.where(np.arange(200) < 4, 800, LEVELS + 150), 0, 1),
        (LEVELS * 3 + 400, 0, 1),
        (LEVELS + 500, 12, 1),
        (LEVELS + 500, 0, 16),
        (LEVELS // 4 * 4 + 500, 0, 1),
    ],
    ids=["night", "night-with-lit-object", "grey-fog", "color", "hdr", "upscaled-8-bit"],
)
def test_ordinary_10_bit_video_is_unchanged(levels, chroma_offset, transfer):
    frame = make_planar_frame(levels, "yuv420p10le", chroma_offset)
    frame.color_trc = transfer
    assert normalize_frame(frame) is frame


def write_10_bit_image(path, levels):
    if path.suffix == ".avif":
        return encode_frame(path, "libsvtav1", make_planar_frame(levels, "yuv420p10le"), {"crf": "1"})
    samples = np.dstack([levels << 6] * 3).astype("<u2")
    pillow_heif.from_bytes("RGB;16", (200, 160), samples.tobytes()).save(path, quality=-1, chroma=444)
    return path


@pytest.mark.parametrize("name", ["a.avif", "a.heic"])
def test_10_bit_avif_and_heic_are_stretched_only_if_thermal(tmp_path, name):
    rgb = read_image(write_10_bit_image(tmp_path / name, LEVELS + 500))
    assert np.abs(rgb - EXPECTED).mean() < 6  # AVIF is lossy.
    assert read_image(write_10_bit_image(tmp_path / name, LEVELS + 40)).max() < 45


@pytest.mark.parametrize("bit_depth", [10, 12, 16])
def test_upscaled_8_bit_samples_keep_their_levels(bit_depth):
    samples = (LEVELS * 257 >> (16 - bit_depth)).astype(np.uint16)
    assert np.array_equal(to_rgb8(samples, bit_depth=bit_depth)[..., 0], LEVELS)


@pytest.mark.parametrize(
    ("dtype", "fill_values"),
    [
        (np.uint16, [0]),
        (np.uint16, [65535]),
        (np.uint16, [0, 16383]),
        (np.int16, [-32768]),
        (np.float32, [-9999]),
        (np.float32, [np.finfo(np.float32).min]),
        (np.float32, [np.nan, np.inf, -np.inf]),
        (np.float64, [np.finfo(np.float64).min, np.finfo(np.float64).max]),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_undeclared_nodata_does_not_change_the_scene(dtype, fill_values):
    samples = (LEVELS + 8000).astype(dtype)
    samples[100:] = np.resize(fill_values, 6).repeat(10)[:, None]
    expected = to_rgb8(samples[TOP])
    assert np.abs(to_rgb8(samples)[TOP].astype(int) - expected).max() <= 3
    assert np.ptp(expected) == 255


@pytest.mark.parametrize(
    ("name", "options"), [("a.tif", {"tiffinfo": {42113: "7950"}}), ("a.png", {"transparency": 7950})]
)
def test_declared_nodata_is_ignored_even_near_the_scene(tmp_path, name, options):
    samples = (LEVELS + 8000).astype(np.uint16)
    samples[100:] = 7950
    Image.fromarray(samples).save(tmp_path / name, **options)
    rgb = read_image(tmp_path / name)
    assert np.abs(rgb[TOP].astype(int) - to_rgb8(samples[TOP])).max() <= 3
    assert np.array_equal(load_rgb(np.ma.masked_equal(samples, 7950)), rgb)
    with Image.open(tmp_path / name) as image:
        assert np.array_equal(load_rgb(image), rgb)


def test_defective_pixels_and_columns_do_not_change_the_scene():
    generator = np.random.default_rng(0)
    is_defective = generator.random(LEVELS.shape) < 0.003
    is_defective[:, 50] = True
    samples = np.where(is_defective, generator.integers(0, 65536, LEVELS.shape), LEVELS + 8000).astype(np.uint16)
    assert_scene_is_stretched(to_rgb8(samples), ~is_defective)


def test_fire_saturates_and_leaves_the_scene_visible():
    samples = (LEVELS + 8000).astype(np.uint16)
    samples[-20:, :20] = np.linspace(30000, 60000, 20)
    rgb = to_rgb8(samples)
    assert np.ptp(rgb[TOP]) > 80 and rgb[-20:, :20].min() == 255


@pytest.mark.parametrize("area_ratio", [0.06, 0.15, 0.4])
@pytest.mark.parametrize(("mean", "spread"), [(30000, 3000), (2000, 100)], ids=["fire", "sky"])
def test_large_extreme_area_leaves_the_scene_visible(area_ratio, mean, spread):
    samples = LEVELS + 8000
    row_count = round(area_ratio * len(samples))
    samples[:row_count] = np.random.default_rng(0).normal(mean, spread, (row_count, 200))
    levels = to_rgb8(samples.astype(np.uint16))[..., 0]
    assert np.ptp(levels[row_count:]) > 80
    assert np.corrcoef(levels[row_count:].ravel(), LEVELS[row_count:].ravel())[0, 1] > 0.999
    assert np.ptp(levels[:row_count]) > 30  # The extreme area keeps its texture.
    assert (np.diff(levels.ravel()[samples.argsort(None)].astype(int)) >= 0).all()


def render_outdoor_scene(sky_ratio, sky_level=7400):
    samples = np.tile(np.linspace(7960, 8040, 320), (256, 1))
    row_count = round(256 * sky_ratio)
    samples[:row_count] = sky_level + np.linspace(-10, 10, row_count)[:, None]
    samples[10:15, 50:60] = sky_level + 200  # An airborne object.
    samples[225:245, 150:160] = 8200  # A person.
    return (samples + np.random.default_rng(0).normal(0, 3, samples.shape)).astype(np.uint16)


@pytest.mark.parametrize("sky_ratio", [0.3, 0.49, 0.51, 0.7])
def test_ordinary_sky_and_ground_are_stretched_linearly(sky_ratio):
    samples = render_outdoor_scene(sky_ratio)
    expected = np.interp(samples, np.percentile(samples, [0.01, 99.99]), [0, 255])
    assert np.abs(to_rgb8(samples)[..., 0] - expected).max() <= 1


def test_curve_changes_gradually_with_the_gap_and_the_sky_area():
    sky_levels = np.linspace(7400, 1000, 65)
    frames = [render_outdoor_scene(ratio, level) for level in sky_levels for ratio in (0.49, 0.51)]
    ground_levels = np.array([np.ptp(to_rgb8(frame)[-5:]) for frame in frames], int)
    assert np.abs(np.diff(ground_levels)).max() <= 8
    assert ground_levels[-1] > 3 * 255 * 100 / 7200  # The linear window maps 7200 counts.


def test_object_inside_a_compressed_gap_keeps_contrast():
    samples = (LEVELS + 8000).astype(np.uint16)
    samples[:40] = np.random.default_rng(0).normal(2000, 100, (40, 200))
    samples[10:13, 10:13] = 4000
    samples[10:13, 20:23] = 6000
    levels = to_rgb8(samples)[..., 0].astype(int)
    assert levels[11, 21] - levels[11, 11] > 15


@pytest.mark.parametrize("shape", [(120, 160), (512, 640), (1024, 1280)])
@pytest.mark.parametrize(("dtype", "mean", "noise"), [(np.uint16, 7400, 3), (np.float32, 293.15, 0.05)])
def test_closed_shutter_stays_uniform(shape, dtype, mean, noise):
    samples = np.random.default_rng(0).normal(mean, noise, shape).astype(dtype)
    samples[7, 9] *= 2  # A defective pixel.
    assert np.percentile(to_rgb8(samples), [1, 99]) == pytest.approx([128, 128], abs=3)


@pytest.mark.parametrize("shape", [(256, 320), (1024, 1280)])
@pytest.mark.parametrize(("side", "contrast"), [(2, 60), (2, 30), (3, 12), (4, 9), (4, 30), (24, 6)])
def test_small_or_faint_target_on_uniform_background_is_stretched(shape, side, contrast):
    samples = np.random.default_rng(0).normal(7400, 3, shape)
    target = np.s_[51 : 51 + side, 51 : 51 + side]
    samples[target] += contrast
    rgb = to_rgb8(samples.astype(np.uint16))
    assert rgb[target].mean() - rgb.mean() > 40


@pytest.mark.parametrize("value", [np.nan, 21.5])
@pytest.mark.parametrize("shape", [(1, 1), (8, 8)])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_constant_image_is_black(value, shape):
    assert not to_rgb8(np.full(shape, value)).any()
