"""Files as cameras and recorders write them, and files that are not videos."""

import re
import struct

import av
import pytest
from media import decode_video, write_video

from serve import Detector, LowsightError
from serve.apps.detect.job import run_detection
from serve.apps.search.recording import read_groups
from serve.media.video.reader import VideoReader

FRAME_COUNT = 40
INDEX_BYTES = 200_000


def pack_chunk(tag, *fields):
    return tag + struct.pack("<III", *fields)


def write_hxvs(path, has_audio=True, has_index=True):
    """Write H.264 at 10 frames a second and A-law audio in the chunks of a HiChip camera."""
    elementary_stream = write_video(path.with_suffix(".h264"), rate=10, count=FRAME_COUNT, options={"bf": "0"})
    data = pack_chunk(b"HXVS", 320, 180, 0)
    with av.open(elementary_stream) as container:
        for index, packet in enumerate(packet for packet in container.demux() if packet.size):
            timestamp = 50_000 + 100 * index
            for unit in filter(None, re.split(b"\0?\0\0\1", bytes(packet))):
                data += pack_chunk(b"HXVF", len(unit) + 4, timestamp, 2 - packet.is_keyframe) + b"\0\0\0\1" + unit
            if has_audio:
                data += pack_chunk(b"HXAF", 804, timestamp, 0) + b"\0\1\x50\0" + b"\xd5" * 800
    if has_index:
        data += pack_chunk(b"HXFI", INDEX_BYTES, 100 * FRAME_COUNT, 0)
        data += struct.pack("<II", 16, 0).ljust(INDEX_BYTES, b"\0")
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("has_audio", [True, False])
@pytest.mark.parametrize("has_index", [True, False])
def test_hxvs_is_read_whole_without_a_warning(tmp_path, blob_model, info_log, has_audio, has_index):
    path = write_hxvs(tmp_path / "camera.264", has_audio, has_index)
    run_detection(Detector(blob_model), [str(path)], tmp_path / "out")
    times = [time for time, _ in decode_video(tmp_path / "out" / "camera.mp4")]
    assert times == pytest.approx([index / 10 for index in range(FRAME_COUNT)])
    with VideoReader(path) as reader:
        assert sum(map(len, read_groups(reader))) == FRAME_COUNT
    assert [record.message for record in info_log.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize("has_index", [True, False])
def test_hxvs_with_a_corrupt_chunk_is_reported(tmp_path, has_index):
    path = write_hxvs(tmp_path / "camera.264", has_index=has_index)
    data = path.read_bytes()
    offset = data.rindex(b"HXVF", 0, 20_000)
    path.write_bytes(data[:offset] + b"????" + data[offset + 4 :])
    with VideoReader(path) as reader:
        assert 0 < len(list(reader)) < FRAME_COUNT
        assert reader.damage


def test_flv_recorded_by_nginx_is_read(tmp_path):
    path = write_video(tmp_path / "a.flv")
    data = path.read_bytes()
    # FFmpeg chooses another demuxer if the metadata tag, which follows the 13-byte header, starts with nginx's name.
    metadata = b"\x02\0\x0aonMetaData\x03\0\x06Server\x02\0\x0aNGINX RTMP\0\0\x09"
    tag = b"\x12" + len(metadata).to_bytes(3, "big") + bytes(7) + metadata + struct.pack(">I", len(metadata) + 11)
    path.write_bytes(data[:13] + tag + data[13:])
    with VideoReader(path) as reader:
        assert reader.stream.container.format.name == "live_flv"
        assert len(list(reader)) == 12


@pytest.mark.parametrize("name", ["notes.txt", "notes.mp4", "notes.264", "notes"])
@pytest.mark.parametrize(("line_count", "expected"), [(0, "is empty"), (1, "not a video"), (2000, "not a video")])
def test_text_file_is_reported_as_not_a_video(tmp_path, name, line_count, expected):
    (tmp_path / name).write_text("a line of text\n" * line_count)
    with pytest.raises(LowsightError, match=f"Cannot read .*{name}: .*{expected}"):
        VideoReader(tmp_path / name)
