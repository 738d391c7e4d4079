import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from media import BOX, create_image, write_video
from patch_model import assert_boxes, create_patch_detector, draw_patches, generate_frames

from serve import Detector, LowsightError, stages
from serve.inference.stream import Stream
from serve.stages import create_stages
from serve.stages.base import Stage

SIZE = (640, 360)
RED = np.array([1, 0, 0], np.uint8)


def generate_images(top=100, count=30):
    """One patch moves, pauses and is missed once; the other is stationary."""
    for index in range(count):
        left = 20 + 6 * min(index, 20)
        moving_boxes = [] if index == 12 else [(left, top, left + 40, top + 80)]
        yield draw_patches(SIZE, [*moving_boxes, (500, 200, 540, 280, 220)])


def get_stream_threads():
    return {thread for thread in threading.enumerate() if thread.name == "lowsight-stream"}


@pytest.fixture
def detector(blob_model):
    return create_patch_detector(blob_model)


@pytest.fixture(autouse=True)
def assert_no_thread_leaks():
    threads_before = get_stream_threads()
    yield
    gc.collect()
    assert get_stream_threads() <= threads_before


@pytest.mark.parametrize(
    "options", [{}, {"tile": True}, {"skip_still": True}, {"tile": True, "skip_still": True}, {"brighten": True}]
)
def test_results_equal_those_of_a_video_file(detector, tmp_path, options):
    images = list(generate_images())
    path = write_video(tmp_path / "a.mkv", "ffv1", "bgr0", SIZE, count=len(images), get_frame=images.__getitem__)
    with detector.stream(**options) as stream:
        for expected_frame, expected in detector.video(path, **options):
            assert stream(images[expected_frame.index]).to_json() == expected.to_json()
            assert (stream.frame.time, stream.frame.skipped) == (expected_frame.time, expected_frame.skipped)
            actual_image = stream.frame.picture.to_ndarray(format="rgb24").astype(int)
            assert np.abs(actual_image - expected_frame.picture.to_ndarray(format="rgb24")).max() <= 1
        assert stream.frame.index == len(images) - 1


def test_tracks_equal_those_of_a_live_source(detector):
    live_results = detector.create_chain(create_stages(track=True))(
        generate_frames(generate_images()), interrupt=lambda: None
    )
    stream = detector.stream(track=True)
    actual = [stream(image) for image in generate_images()]
    assert [result.to_json() for result in actual] == [result.to_json() for _, result in live_results]
    assert sorted(actual[-1].track_ids) == [1, 2]


def test_detector_threshold_and_tile_setting_apply(blob_model):
    image = draw_patches(SIZE, [(20, 20, 40, 36), (500, 200, 540, 280, 220)])
    assert_boxes(create_patch_detector(blob_model, conf=0.95, tile=True).stream()(image), [(20, 20, 40, 36)])


@pytest.mark.parametrize("color_order", ["rgb", "bgr"])
def test_reused_buffer_is_copied_and_not_modified(detector, color_order):
    buffer = create_image()
    stream = detector.stream(track=True, color_order=color_order)
    stream(buffer)
    assert np.array_equal(buffer, create_image())
    buffer[:] = 0
    assert np.array_equal(stream.frame.picture.to_ndarray(), create_image())


@pytest.mark.parametrize(
    ("color_order", "image"),
    [
        ("rgb", create_image() * RED),
        ("bgr", (create_image() * RED)[..., ::-1]),
        ("bgr", np.dstack([create_image() * RED[::-1], np.zeros((180, 320), np.uint8)])),
        ("bgr", (create_image() * RED[::-1]).astype(np.uint16) * 257),
        ("bgr", np.asfortranarray(create_image())),
        ("bgr", create_image((640, 180))[:, :319]),
        ("bgr", create_image()[..., 0]),
        ("bgr", create_image()[..., :1].astype(np.uint16) + 8000),
        ("rgb", create_image()[..., 0] / 10 - 40),
    ],
)
def test_array_layouts_give_the_same_box(blob_model, color_order, image):
    assert_boxes(Detector(blob_model).stream(color_order=color_order)(image), [BOX])


def test_size_change_gives_boxes_in_the_new_size_and_new_ids(detector):
    stream = detector.stream(track=True, skip_still=True, tile=True)
    first = [stream(create_image()) for _ in range(40)][-1]
    second = [stream(create_image(SIZE, (80, 40, 200, 120))) for _ in range(40)][-1]
    assert_boxes(second, [(80, 40, 200, 120)])
    assert 0 < first.track_ids[0] < second.track_ids[0]


def test_streams_on_several_threads_are_independent(blob_model):
    detector = Detector(blob_model)

    def run_stream(top):
        with detector.stream(track=True) as stream:
            return [stream(create_image(box=(left, top, left + 40, top + 60))).to_json() for left in range(20, 60, 4)]

    tops = [10, 40, 70, 100]
    with ThreadPoolExecutor(len(tops)) as pool:
        assert list(pool.map(run_stream, tops)) == list(map(run_stream, tops))


def test_constant_timestamp_is_refused_but_a_repeated_one_is_not(detector):
    with detector.stream() as stream:
        for timestamp in (0, 0, 1, 1, 1):
            assert len(stream(create_image(), timestamp)) == 1
        with pytest.raises(LowsightError, match="timestamp must advance, got 2"):
            for _ in range(10):
                stream(create_image(), 2)


def test_timestamps_override_fps(detector):
    stream = detector.stream(fps=np.float32(4))
    times = []
    for timestamp in (None, None, 1e9, 1e9 + 2, None, np.float64(1e9 + 3)):
        stream(create_image(), timestamp)
        times.append(stream.frame.time)
    assert times == [0, 0.25, 0.5, 2.5, 2.75, 3.5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None,), "read failed"),
        (((True, create_image()),), "NumPy array, got tuple"),
        ((create_image() / 255,), "got float64"),
        ((create_image()[:0],), r"shaped \(0, 320, 3\)"),
        ((create_image(), float("nan")), "timestamp must be"),
    ],
)
def test_invalid_call_leaves_the_stream_usable(detector, arguments, message):
    stream = detector.stream()
    with pytest.raises(LowsightError, match=message):
        stream(*arguments)
    assert_boxes(stream(create_image()), [BOX])
    assert stream.frame.index == 0


@pytest.mark.parametrize(
    "options", [{"fps": 0}, {"fps": 90000}, {"fps": float("nan")}, {"color_order": "yuv"}, {"trak": True}]
)
def test_invalid_option_is_named(detector, options):
    with pytest.raises(LowsightError, match=next(iter(options))):
        detector.stream(**options)


def test_close_and_garbage_collection_end_the_thread(detector):
    threads_before = get_stream_threads()
    streams = [detector.stream(track=True) for _ in range(2)]
    for index in range(2):
        streams[index](create_image())
    assert len(get_stream_threads() - threads_before) == 2
    del streams[1]
    streams[0].close()
    streams[0].close()
    assert get_stream_threads() == threads_before
    with pytest.raises(LowsightError, match="closed"):
        streams[0](create_image())


def test_user_stage_may_leave_frames_out(detector, add_module, monkeypatch):
    source = """
from serve.stages.base import Stage

class Subsample(Stage):
    def before(self, frames, context):
        return (frame for frame in frames if frame.index % self.setting == 0)
"""
    add_module(stages, "subsample", source)
    monkeypatch.setitem(stages.STAGES, "subsample", "subsample:Subsample")
    stream = detector.stream(subsample=3)
    assert [len(stream(create_image())) for _ in range(5)] == [1, 0, 0, 1, 0]
    assert stream.frame is None


class FailingStage(Stage):
    def detect(self, model, frame):
        return model(frame) if frame.index == 0 else 1 / 0


class EndingStage(Stage):
    def before(self, frames, context):
        for frame in frames:
            if frame.index:
                return
            yield frame


class DelayingStage(Stage):
    def after(self, results, context):
        with closing(results):
            yield from list(islice(results, 2))


@pytest.mark.parametrize(
    ("stage", "error_type", "message"),
    [
        (FailingStage, ZeroDivisionError, "division"),
        (EndingStage, LowsightError, "A stage ended"),
        (DelayingStage, LowsightError, "held frame 0 back"),
    ],
)
def test_stage_failure_reaches_the_caller_and_closes_the_stream(detector, stage, error_type, message):
    stream = Stream(detector.create_chain([stage()]), 25, "rgb")
    stream(create_image())
    with pytest.raises(error_type, match=message):
        stream(create_image())
    with pytest.raises(LowsightError, match="closed"):
        stream(create_image())
