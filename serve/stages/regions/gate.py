"""The stage behind `--tile` and `--skip-still`, which runs the model only on the regions that have changed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from serve.detections import Detections, compute_same_class_iou
from serve.media.resize import get_image_size
from serve.media.video.frame import Frame
from serve.stages.base import FramePart, FrameResults, Stage, StageContext
from serve.stages.regions.box_cache import HELD_SCORE_RATIO, BoxCache, find_boxes_in_focus
from serve.stages.regions.motion import InferenceRun, MotionPlanner
from serve.stages.regions.views import Region, View, convert_for_cropping, get_views

# Scores are lower and noisier in a window, so a box just under the threshold is checked on the whole view. For an
# object that was reported within this time, that applies down to this fraction of the threshold.
RECENT_SECONDS = 1.0
MIN_SCORE_RATIO = 0.2
MIN_RECENT_IOU = 0.1


@dataclass
class _Plan:
    """One frame's planned runs and, once they are done, their results."""

    views: Sequence[View]
    runs: list[InferenceRun]
    thresholds: np.ndarray
    recent_detections: Sequence[Detections]
    """The detections reported in recent frames."""
    time: float
    results: list[tuple[InferenceRun, Detections]] = field(default_factory=list)
    objects: Detections = field(default_factory=Detections.empty)
    """The detections reported for this frame."""

    def needs_whole_view(self, run: InferenceRun, detections: Detections) -> bool:
        """Return whether the window of `run` truncates an object, or scores one just under its threshold."""
        if not run.window:
            return False
        is_in_focus, is_truncated = find_boxes_in_focus(self.views[run.view_id], run.window, detections)
        score_ratios = detections.scores / np.maximum(self.thresholds[detections.class_ids], 1e-9)
        if (is_truncated & (score_ratios >= 1)).any():
            return True
        is_low_score = is_in_focus & (score_ratios >= MIN_SCORE_RATIO) & (score_ratios < 1)
        is_low_score &= ~_find_overlapping(detections, detections[score_ratios >= 1])
        if (is_low_score & (score_ratios >= HELD_SCORE_RATIO)).any():
            return True
        return bool(
            self.recent_detections
            and _find_overlapping(detections[is_low_score], Detections.concatenate(self.recent_detections)).any()
        )


def _find_overlapping(detections: Detections, others: Detections) -> np.ndarray:
    """Return a mask of the `detections` that overlap one of `others` of the same class."""
    return np.asarray((compute_same_class_iou(detections, others) > MIN_RECENT_IOU).any(axis=1))


@dataclass(frozen=True, kw_only=True)
class _PlannedFrame(Frame):
    plan: _Plan


class RegionGate(Stage):
    """Runs the model on the views of a frame that have changed, and keeps the boxes of the others.

    Args:
        tile: the views are the whole frame and its tiles.
        skip_still: within a view, run only on windows around motion, and lower the threshold of reused boxes.
    """

    def __init__(self, tile: bool, skip_still: bool) -> None:
        super().__init__()
        self.tile = tile
        self.skip_still = skip_still
        self.threshold_ratio = MIN_SCORE_RATIO if skip_still else 1.0

    def before(self, frames: Iterable[Frame], context: StageContext) -> Iterator[Frame]:
        # A graph of one fixed size would take as long for a window as for the whole view.
        use_windows = self.skip_still and isinstance(context.input_size, int)
        planner = None
        plans = deque[_Plan](maxlen=context.in_flight)
        reported: list[tuple[float, Detections]] = []
        for frame in frames:
            views = get_views(get_image_size(frame.picture), context.input_size, self.tile)
            if not planner or planner.views != views:
                planner = MotionPlanner(views, use_windows)
                plans.clear()
                reported.clear()
            # Later frames may be finished too, but to use those would make results depend on the threads' timing.
            if len(plans) == context.in_flight:
                reported = [entry for entry in reported if 0 < plans[0].time - entry[0] < RECENT_SECONDS]
                reported.append((plans[0].time, plans[0].objects))
            time = float(frame.time)
            recent_detections = [objects for _, objects in reported]
            runs = planner(frame.picture, time, recent_detections[-1].xyxy if recent_detections else np.zeros((0, 4)))
            plans.append(_Plan(views, runs, context.reported_thresholds, recent_detections, time))
            yield _PlannedFrame(**vars(replace(frame, skipped=not runs)), plan=plans[-1])

    def detect(self, model: Callable[[Frame], Detections], frame: Frame) -> Detections:
        assert isinstance(frame, _PlannedFrame)
        plan = frame.plan
        image = convert_for_cropping(frame.picture) if any(run.view_id for run in plan.runs) else frame.picture

        def run_model(run: InferenceRun) -> Detections:
            region = Region(plan.views[run.view_id], run.window.xyxy if run.window else None)
            return model(FramePart(frame.index, frame.time, image if run.view_id else frame.picture, region=region))

        finished_view_ids = set()
        for run in plan.runs:
            if run.view_id in finished_view_ids:
                continue
            result = run, run_model(run)
            if plan.needs_whole_view(*result):
                finished_view_ids.add(run.view_id)
                result = InferenceRun(run.view_id), run_model(InferenceRun(run.view_id))
            plan.results.append(result)
        return replace(Detections.empty(), truncated=any(detections.truncated for _, detections in plan.results))

    def after(self, results: FrameResults, context: StageContext) -> FrameResults:
        cache = None
        for frame, _ in results:
            fields = dict(vars(frame))
            plan: _Plan = fields.pop("plan")
            if not cache or cache.views != plan.views:
                cache = BoxCache(plan.views, context.reported_thresholds, self.skip_still)
            detections = cache.update(plan.results)
            plan.objects = detections[detections.meets_thresholds(context.reported_thresholds)]
            yield Frame(**fields), detections[detections.meets_thresholds(context.thresholds)]


class Tile(RegionGate):
    """Detects small objects in tiles, and skips static tiles."""

    def __init__(self, setting: bool = True) -> None:
        super().__init__(tile=True, skip_still=False)


class SkipStill(RegionGate):
    """Runs the model only around what moved, and keeps the last boxes elsewhere."""

    def __init__(self, setting: bool = True) -> None:
        super().__init__(tile=False, skip_still=True)


def merge_gates(stages: Sequence[Stage]) -> list[Stage]:
    """Return `stages` with their gates merged into one, at the position of the first."""
    gates = [stage for stage in stages if isinstance(stage, RegionGate)]
    if len(gates) < 2:
        return list(stages)
    merged = RegionGate(any(gate.tile for gate in gates), any(gate.skip_still for gate in gates))
    return [merged if stage is gates[0] else stage for stage in stages if stage not in gates[1:]]
