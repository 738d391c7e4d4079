"""The video loop, which passes each frame from a source through the stages to the sinks."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from serve.base.errors import LowsightError
from serve.detections import Detections
from serve.media.sources import Source
from serve.media.video.address import Address
from serve.media.video.frame import Frame
from serve.media.video.live import Reader, open_video
from serve.media.video.reader import VideoReader
from serve.media.video.stream_group import StreamGroup
from serve.sinks.base import OpenVideo, Sink
from serve.stages.chain import StageChain

BranchResults = list[tuple[Frame, Detections]]


@dataclass(frozen=True)
class Branch:
    """A stage chain and its sinks. The demo runs two branches on the same frames."""

    chain: StageChain
    sinks: Sequence[Sink] = ()


class VideoLoop:
    """Runs one video or stream through each branch.

    Args:
        prepare: transforms each frame once, for all branches.
        group: the job's streams, if this source is one of them and its connection is to be retried.
        reader: the source's frames, if the caller has opened it already.
        may_stop_early: a recording at an address may be stopped before its end, without an error.
    """

    def __init__(
        self,
        source: Source,
        branches: Sequence[Branch],
        prepare: Callable[[Frame], Frame] | None = None,
        group: StreamGroup | None = None,
        reader: Reader | None = None,
        may_stop_early: bool = False,
    ) -> None:
        self.source = source
        self._branches = branches
        self._prepare = prepare
        self._group = group
        self.stopped = threading.Event()
        self._may_stop_early = may_stop_early
        self.reader = reader
        """Set once the source is open."""

    def get_partial_read_error(self) -> LowsightError | None:
        """Return an error if the source is a remote file that has not been read to its end."""
        reader = self.reader
        if isinstance(reader, VideoReader) and isinstance(reader.location, Address) and not reader.is_finished:
            return LowsightError(
                f"{self.source.name} was stopped before its end, so its results are partial. "
                "To read all of it, let it run without --duration."
            )
        return None

    def stop(self) -> None:
        """End the loop after the frames already read. Any thread may call it, at any time."""
        self.stopped.set()
        if self.reader and self.reader.interrupt:
            self.reader.interrupt()

    def run(self, on_open: Callable[[Reader], None] | None = None) -> Generator[BranchResults, None, None]:
        """For each frame, yield every branch's result once its sinks have it. Close the generator to abandon it."""
        with self.reader or self._open() as reader, ExitStack() as stack:
            self.reader = reader
            if self.stopped.is_set():
                self._require_complete_read()
                return
            if on_open:
                on_open(reader)
            frames: Iterator[Frame] = takewhile(lambda _: not self.stopped.is_set(), reader)
            copies = _tee_frames(map(self._prepare, frames) if self._prepare else frames, len(self._branches))
            writers = []
            results = []
            for branch, copy in zip(self._branches, copies, strict=True):
                video = OpenVideo(self.source, reader)
                writers.append([stack.enter_context(sink.open_video(video)) for sink in branch.sinks])
                results.append(stack.enter_context(closing(branch.chain(copy, reader.interrupt))))
            for branch_results in zip(*results, strict=True):
                for (frame, detections), branch_writers in zip(branch_results, writers, strict=True):
                    for write in branch_writers:
                        write(frame, detections)
                yield list(branch_results)
            self._require_complete_read()

    def _open(self) -> Reader:
        location = self.source.location
        if self._group and isinstance(location, Address):
            return self._group.open(location, self.stopped)
        return open_video(location)

    def _require_complete_read(self) -> None:
        if not self._may_stop_early and (error := self.get_partial_read_error()):
            raise error  # Inside the sinks' blocks, so that the annotated copy keeps its partial name.


def _tee_frames(frames: Iterator[Frame], count: int) -> list[Iterable[Frame]]:
    """Return `count` thread-safe copies of `frames`. `itertools.tee` is not thread-safe, and buffers dozens."""
    changed = threading.Condition()
    is_reading = False
    queues: list[deque[Frame | Exception | None]] = [deque() for _ in range(count)]

    def read_frame(branch_queue: deque[Frame | Exception | None]) -> Frame | None:
        nonlocal is_reading
        with changed:
            changed.wait_for(lambda: branch_queue or not is_reading)
            must_read = not branch_queue
            is_reading |= must_read
        if must_read:  # Outside the lock: a camera may block this branch while another has a frame queued.
            item: Frame | Exception | None
            try:
                item = next(frames, None)
            except Exception as error:
                item = error
            with changed:
                for queue in queues:
                    queue.append(item)
                is_reading = False
                changed.notify_all()
        if isinstance(frame := branch_queue.popleft(), Exception):
            raise frame
        return frame

    return [iter(partial(read_frame, queue), None) for queue in queues]
