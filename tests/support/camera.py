"""A real RTSP or RTMP camera on loopback."""

import subprocess
from contextlib import ExitStack
from urllib.parse import quote

import av
from commands import find_free_port, wait_until
from media import write_video
from media_server import run_media_server

PASSWORD = "s3cr3t-pw"


class Camera:
    """A mediamtx server, to which ffmpeg publishes a looping clip."""

    def __init__(self, directory, program, protocol="rtsp", password=PASSWORD, transport="tcp"):
        self.transport = transport
        program("mediamtx")
        self.directory = directory
        self.ffmpeg = program("ffmpeg")
        self.protocol = protocol
        self.password = password
        self.port = find_free_port()
        self.exit_stack = ExitStack()
        self.url = self.get_url("gate")

    def get_url(self, path):
        if self.protocol == "rtmp":
            return f"rtmp://127.0.0.1:{self.port}/live/{path}?user=admin&pass={self.password}"
        return f"rtsp://admin:{quote(self.password, safe='')}@127.0.0.1:{self.port}/{path}"

    def start(self, size_wh=(320, 180), paths=("gate",), **settings):
        options = {"preset": "ultrafast", "g": "10"}
        clip = write_video(self.directory / f"{size_wh[0]}.mp4", size_wh=size_wh, count=50, options=options)
        self.exit_stack.enter_context(run_media_server(self.protocol, self.port, self.password, **settings))
        for path in paths:
            self.publish(path, f"-stream_loop -1 -i {clip.name} -c copy")

    def publish(self, path, input_arguments):
        output = "-f flv" if self.protocol == "rtmp" else f"-f rtsp -rtsp_transport {self.transport}"
        arguments = f"-v quiet -nostdin {input_arguments.replace('-i ', '-re -i ')} {output}".split()
        process = self.exit_stack.enter_context(
            subprocess.Popen([self.ffmpeg, *arguments, self.get_url(path)], cwd=self.directory)
        )
        self.exit_stack.callback(process.kill)
        wait_until(lambda: self.is_published(path))

    def is_published(self, path):
        options = {"rtsp_transport": self.transport, "analyzeduration": "1"}
        try:
            av.open(self.get_url(path), options=options, timeout=5).close()
        except av.FFmpegError:
            return False
        return True

    def close(self):
        self.exit_stack.close()
