"""Copying or transcoding of a video's audio into its annotated copy."""

from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np
from av.container import OutputContainer

from serve.base.console import log
from serve.media.video.containers import open_audio_container
from serve.media.video.discontinuities import iter_audio_segments
from serve.media.video.reader import VideoReader

AAC_SAMPLE_RATE = 48_000
MIN_MP3_SAMPLE_RATE = 16_000
# Many formats round timestamps, so a smaller drift is not corrected.
MAX_DRIFT_SECONDS = Fraction(1, 10)
# Gaps up to this length are filled with silence, because not every player honours a timestamp gap.
MAX_SILENCE_SECONDS = 60


class AudioTrack:
    """The output's audio track. It opens the source again, so that audio is interleaved with frames without a queue."""

    def __init__(self, reader: VideoReader, output: OutputContainer) -> None:
        self._reader = reader
        self._source = open_audio_container(reader.location)
        self._output = output
        self._packets: Iterator[av.Packet | None] = iter(())
        self._last_written_time = Fraction(-1)
        self._samples_encoded = 0
        self._is_damaged = False
        stream = self._source.streams.best("audio")
        if not (isinstance(stream, av.AudioStream) and stream.codec_context and stream.codec_context.sample_rate):
            if self._source.streams.audio:
                log.warning("The audio of %s cannot be decoded, so its annotated copy has none.", reader.location)
        elif _is_browser_compatible(stream):
            self._packets = self._copy_packets(stream, output.add_stream_from_template(stream))
        else:
            layout = "mono" if stream.codec_context.channels == 1 else "stereo"
            destination = output.add_stream("aac", rate=AAC_SAMPLE_RATE, layout=layout)
            self._packets = self._transcode_packets(stream, destination)

    def write_until(self, time: Fraction | float) -> None:
        """Mux the audio up to `time`, in seconds on the video's timeline."""
        while self._last_written_time < time and (packet := self._read_packet()) is not None:
            assert packet.pts is not None and packet.time_base is not None
            if (packet_time := packet.pts * packet.time_base) > self._last_written_time:
                self._last_written_time = packet_time
                self._output.mux(packet)

    def close(self) -> None:
        self._source.close()

    def _read_packet(self) -> av.Packet | None:
        try:
            return next(self._packets, None)
        except (av.FFmpegError, ValueError):
            time = max(self._last_written_time, 0)
            log.warning("The audio of %s is damaged at %.2f s, and stops there.", self._reader.location, time)
            return None

    def _iter_timed_packets(self, stream: av.AudioStream) -> Iterator[tuple[av.Packet, Fraction | None] | None]:
        """Yield (packet, seconds on the video's timeline or None). Yield None while the video reader must advance."""
        offsets = self._reader.clock.offsets
        for packet, segment_index in iter_audio_segments(self._source, stream):
            if packet.pts is None or not packet.time_base:
                yield packet, None
                continue
            while segment_index >= len(offsets) and not self._reader.is_finished:
                yield None
            time = packet.pts * packet.time_base - offsets[segment_index] if segment_index < len(offsets) else None
            yield packet, time

    def _copy_packets(self, stream: av.AudioStream, destination: av.AudioStream) -> Iterator[av.Packet | None]:
        for timed_packet in self._iter_timed_packets(stream):
            if timed_packet is None:
                yield None
                continue
            packet, time = timed_packet
            if time is not None and time >= 0 and packet.size:
                packet.pts = packet.dts = round(time / packet.time_base)
                packet.stream = destination
                yield packet

    def _transcode_packets(self, stream: av.AudioStream, destination: av.AudioStream) -> Iterator[av.Packet | None]:
        resampler_format = None
        for timed_packet in self._iter_timed_packets(stream):
            if timed_packet is None:
                yield None
                continue
            packet, time = timed_packet
            frames = self._decode_packet(packet)
            if frames and time is not None:
                gap = time - Fraction(self._samples_encoded, AAC_SAMPLE_RATE)
                if time < 0 or gap < -MAX_DRIFT_SECONDS:
                    continue  # It precedes the first frame, or overlaps audio that is already written.
                if gap > MAX_DRIFT_SECONDS or not self._samples_encoded:
                    yield from self._fill_gap(round(gap * AAC_SAMPLE_RATE), destination)
            for frame in frames:
                frame_format = (frame.format.name, frame.layout.name, frame.sample_rate)
                if frame_format != resampler_format:
                    resampler_format = frame_format
                    resampler = av.AudioResampler("fltp", destination.codec_context.layout, AAC_SAMPLE_RATE)
                frame.pts = None
                for resampled in resampler.resample(frame):
                    yield from self._encode_frame(resampled, destination)
        yield from destination.encode(None)

    def _decode_packet(self, packet: av.Packet) -> list[av.AudioFrame]:
        try:
            return [frame for frame in packet.decode() if isinstance(frame, av.AudioFrame)]
        except av.FFmpegError:
            if not self._is_damaged:
                time = max(self._last_written_time, 0)
                log.warning("The audio of %s is damaged near %.2f s.", self._reader.location, time)
            self._is_damaged = True
            return []

    def _fill_gap(self, sample_count: int, destination: av.AudioStream) -> list[av.Packet]:
        """Fill a gap of `sample_count` samples with silence, or only advance the timestamp if the gap is too long."""
        if not 0 < sample_count <= MAX_SILENCE_SECONDS * AAC_SAMPLE_RATE:
            self._samples_encoded += sample_count
            return []
        zeros = np.zeros((destination.codec_context.channels, sample_count), np.float32)
        silence = av.AudioFrame.from_ndarray(zeros, format="fltp", layout=destination.codec_context.layout.name)
        silence.sample_rate = AAC_SAMPLE_RATE
        return self._encode_frame(silence, destination)

    def _encode_frame(self, frame: av.AudioFrame, destination: av.AudioStream) -> list[av.Packet]:
        frame.pts = self._samples_encoded
        frame.time_base = Fraction(1, AAC_SAMPLE_RATE)
        self._samples_encoded += frame.samples
        return destination.encode(frame)


def _is_browser_compatible(stream: av.AudioStream) -> bool:
    """Return True if browsers play this audio from an MP4 without transcoding. They do not play G.711, for example."""
    codec_name = stream.codec_context.codec.canonical_name
    if codec_name == "aac":
        # AAC from a transport stream or a recorder lacks the header that MP4 needs.
        return bool(stream.codec_context.extradata) and stream.container.format.name != "mpegts"
    return codec_name == "mp3" and stream.codec_context.sample_rate >= MIN_MP3_SAMPLE_RATE
