from itertools import pairwise

import av
import numpy as np
import pytest
from commands import read_jsonl, run_lowsight
from hypothesis import given
from hypothesis import strategies as st
from media import create_image, write_video
from patch_model import assert_boxes, create_patch_detector, draw_patches, generate_frames
from PIL import Image

from serve import Detections, Detector
from serve.stages.regions.merging import merge_views
from serve.stages.regions.views import Region, get_views

SIZE = (1280, 720)


@given(st.integers(1, 5000), st.integers(1, 3000), st.sampled_from([128, 320, 640, (384, 640)]))
def test_tiles_fit_the_model_and_cover_the_image_with_overlap(width, height, size):
    _, *tiles = get_views((width, height), size, True)
    limit_wh = (size, size) if isinstance(size, int) else size[::-1]
    for axis, length in enumerate((width, height) if tiles else ()):
        spans = sorted({tile.xyxy[axis::2] for tile in tiles})
        assert (spans[0][0], spans[-1][1]) == (0, length)
        assert all(a[1] - b[0] >= 0.13 * limit_wh[axis] for a, b in pairwise(spans))
        assert tiles[0].letterbox.scaled_wh[axis] <= tiles[0].letterbox.input_wh[axis] <= limit_wh[axis]
    assert isinstance(size, int) or {tile.letterbox.input_wh for tile in tiles} <= {limit_wh}


@given(st.integers(0, 1270), st.integers(0, 700), st.integers(8, 900), st.integers(20, 600))
def test_an_object_of_any_size_is_found_once_wherever_the_seams_fall(blob_model, left, top, width, height):
    box = (left, top, min(left + width, SIZE[0]), min(top + height, SIZE[1]))
    assert_boxes(create_patch_detector(blob_model, tile=True)(draw_patches(SIZE, [box])), [box], pixels=6)


@pytest.mark.parametrize("size", [320, (192, 320)])
def test_a_crowd_of_over_300_keeps_everyone_apart(blob_model, size):
    crowd = [(x, y, x + 21, y + 40) for x in range(3, 1250, 23) for y in range(5, 680, 83)]
    rgb = draw_patches(SIZE, crowd)
    assert len(crowd) > 300 and not len(create_patch_detector(blob_model, size)(rgb))
    assert_boxes(create_patch_detector(blob_model, size, tile=True)(rgb), crowd)


def test_a_long_thin_object_is_put_together_from_its_fragments(blob_model):
    box = (100, 300, 1100, 316)
    assert_boxes(create_patch_detector(blob_model, tile=True)(draw_patches(SIZE, [box])), [box])


def test_people_who_overlap_on_a_seam_stay_two_and_one_with_two_names_is_one():
    _, left, right = views = get_views((560, 300), 320, True)
    assert (left.xyxy[2], right.xyxy[0]) == (320, 240)

    def create_detections(*rows):
        rows = np.array(rows, np.float32)
        return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), [str(row[5]) for row in rows])

    front = (255, 50, 285, 120)
    behind = (263, 48, 295, 118)
    van = (250, 200, 300, 240)
    results = [
        create_detections((255, 48, 295, 120, 0.3, 0)),
        create_detections((*front, 0.9, 0), (*behind, 0.5, 0), (*van, 0.6, 1)),
        create_detections((*behind, 0.6, 0), (*front, 0.8, 0), (*van, 0.5, 2)),
    ]
    assert_boxes(merge_views(views, results), [front, behind, van])


@pytest.mark.parametrize(
    ("format", "size_wh"), [("yuv420p", SIZE), ("yuvj420p", SIZE), ("yuv420p", (1001, 563)), ("yuv420p10le", SIZE)]
)
def test_a_tile_of_a_video_frame_has_the_frames_own_colours(format, size_wh):
    rgb = np.asarray(
        Image.fromarray(np.uint8([[[200, 30, 60], [5, 8, 6]], [[20, 180, 90], [40, 60, 220]]])).resize(size_wh)
    )
    frame = av.VideoFrame.from_ndarray(rgb, format="rgb24").reformat(format=format, dst_colorspace="ITU709")
    for view in get_views(size_wh, 320, True)[1:]:
        from_frame, expected = (Region(view).crop_input(item) for item in (frame, frame.to_ndarray(format="rgb24")))
        assert np.abs(from_frame.astype(int) - expected).max() <= 3


def test_a_frame_that_ffmpeg_flipped_is_tiled_the_right_way_up(blob_model):
    frame = av.VideoFrame.from_ndarray(draw_patches(SIZE, [(900, 100, 916, 130)]), format="rgb24")
    frame = frame.reformat(format="yuv420p")
    graph = av.filter.Graph()
    source = graph.add("buffer", video_size="1280x720", pix_fmt="yuv420p", time_base="1/25")
    graph.link_nodes(source, graph.add("vflip"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    flipped = graph.vpull()
    assert flipped.planes[0].line_size < 0
    assert_boxes(create_patch_detector(blob_model, tile=True)(flipped), [(900, 590, 916, 620)])


def test_still_tiles_are_skipped_and_keep_their_objects(blob_model):
    detector = create_patch_detector(blob_model, tile=True)
    standing = (1000, 600, 1010, 630)
    boxes = [[standing, (20 + 3 * i, 40, 30 + 3 * i, 70)][: 2 if i < 8 else 1] for i in range(12)]
    results = list(detector.frames(generate_frames(draw_patches(SIZE, item) for item in boxes)))
    for (_, detections), expected in zip(results, boxes, strict=True):
        assert_boxes(detections, expected)
    assert len(detector.runtime.inputs) == 2 * len(get_views(SIZE, 320, True)) + 2 * 7
    assert [frame.index for frame, _ in results if frame.skipped] == [9, 10, 11]


def test_every_tile_is_refreshed_but_not_all_at_once(blob_model):
    detector = create_patch_detector(blob_model, tile=True)
    views = len(get_views(SIZE, 320, True))
    results = list(detector.frames(generate_frames([draw_patches(SIZE, [])] * 11, rate=5)))
    assert len(detector.runtime.inputs) == 3 * views
    assert [frame.index for frame, _ in results if not frame.skipped] == [0, 1, 6, 7, 8, 9]


@pytest.mark.parametrize("skip_still", [False, True])
def test_a_far_object_keeps_one_id_across_a_seam(blob_model, skip_still):
    boxes = [(230 + 5 * i, 40, 244 + 5 * i, 70) for i in range(24)]
    frames = generate_frames(draw_patches(SIZE, [box]) for box in boxes)
    results = create_patch_detector(blob_model).frames(frames, track=True, tile=True, skip_still=skip_still)
    for (_, detections), box in zip(results, boxes, strict=True):
        assert_boxes(detections, [box])
        assert detections.track_ids.tolist() == [1]


def test_an_object_in_a_tile_from_the_start_has_its_id_at_once(blob_model):
    frames = generate_frames([draw_patches(SIZE, [(1000, 600, 1014, 630)])] * 5)
    results = create_patch_detector(blob_model, tile=True).frames(frames, track=True)
    assert [detections.track_ids.tolist() for _, detections in results] == [[1]] * 5


def test_the_command_tiles_images_and_videos(blob_model, tmp_path):
    box = (900, 500, 902, 502)  # Scaled down four times, it is too faint.
    Image.fromarray(rgb := create_image(SIZE, box)).save(tmp_path / "a.jpg", quality=100)
    clip = write_video(tmp_path / "b.mp4", size_wh=SIZE, count=3, get_frame=lambda _: rgb, options={"crf": "0"})
    assert not len(Detector(blob_model)(rgb))
    run_lowsight("detect", blob_model, tmp_path / "a.jpg", clip, "--tile", "--out", tmp_path / "out")
    lines = read_jsonl(tmp_path / "out/detections.jsonl")
    assert [[detections["xyxy"] for detections in line["detections"]] for line in lines] == [[list(box)]] * 4


@pytest.mark.parametrize(
    ("size_wh", "options", "count"),
    [((1920, 1080), {}, 1), ((960, 540), {}, 0), ((1920, 1080), {"tile": True}, 0)],
)
def test_tiles_are_suggested_once_for_a_image_far_larger_than_the_input(blob_model, info_log, size_wh, options, count):
    detector = create_patch_detector(blob_model, **options)
    list(detector.frames(generate_frames([create_image(size_wh)] * 2), skip_still=True))
    assert info_log.text.count("--tile") == count
    detector(create_image(size_wh))
    assert info_log.text.count("--tile") == count
