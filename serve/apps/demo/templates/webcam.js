// The webcam is on only while the server reports that a run needs it. The limits are those of webcam.py.
const WEBCAM_SIDE = 1280, WEBCAM_FRAME_MS = 1000 / 15;
let activeCapture = null;

function setWebcamRun(runId) {
  if (runId === (activeCapture?.runId ?? null)) return;
  const capture = runId && { runId };
  activeCapture = capture;
  if (!capture) return;
  sendFrames(() => activeCapture === capture).catch((error) => {
    const advice = isSecureContext
      ? `${error.message}. Allow this page to use it, and close other programs that do.`
      : "browsers allow it only on localhost or over HTTPS.";
    callApi("stop", runId, `The webcam did not open: ${advice}`).catch(showDisconnected);
  });
}

async function sendFrames(isActive) {
  const stream = await navigator.mediaDevices.getUserMedia({ video: { width: { ideal: 960 } } });
  try {
    const video = Object.assign(document.createElement("video"), { srcObject: stream, muted: true, playsInline: true });
    const canvas = document.createElement("canvas");
    await video.play();
    while (isActive() && stream.active) {
      const scale = Math.min(1, WEBCAM_SIDE / Math.max(video.videoWidth, video.videoHeight));
      canvas.width = Math.round(scale * video.videoWidth);
      canvas.height = Math.round(scale * video.videoHeight);
      canvas.getContext("2d").drawImage(video, 0, 0, canvas.width, canvas.height);
      // One frame is in flight at a time, so a slow network drops frames instead of adding latency.
      const request = callApi("webcam", canvas.toDataURL("image/jpeg", 0.85).split(",")[1]).catch(() => {});
      await Promise.all([request, sleep(WEBCAM_FRAME_MS)]);
    }
    if (isActive()) activeCapture = null; // The webcam was unplugged. The next reply reopens it.
  } finally {
    for (const track of stream.getTracks()) track.stop();
  }
}
