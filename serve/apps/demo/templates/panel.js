// Displays the session's run. The server owns its state, which this script polls. Gradio provides `element`.
const POLL_MS = 300, IDLE_POLL_MS = 500, TIMEOUT_MS = 8000;
const getElement = (id) => element.querySelector(`#${id}`);

const getSessionId = () => sessionStorage.getItem("lowsight-session");
function generateId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
const createSession = () => sessionStorage.setItem("lowsight-session", generateId());
if (!getSessionId()) createSession();

// A duplicated tab inherits the session id. The original answers its claim, and the duplicate creates a new session.
const tabs = new BroadcastChannel("lowsight-tabs");
tabs.onmessage = ({ data }) => {
  if (data.claimed === getSessionId()) tabs.postMessage({ taken: data.claimed });
  if (data.taken === getSessionId()) createSession();
};
tabs.postMessage({ claimed: getSessionId() });

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Calls the endpoint `name`, which page.py maps to its handler.
async function callApi(name, ...values) {
  const response = await fetch(`gradio_api/run/${name}`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ data: [getSessionId(), ...values] }),
    signal: AbortSignal.timeout(TIMEOUT_MS),
    keepalive: name === "close",
  });
  if (!response.ok) throw new Error(response.statusText, { cause: response.status });
  return (await response.json()).data[0];
}

{% include "players.js" %}

{% include "captions.js" %}

{% include "webcam.js" %}

const currentHtml = {};
let lastReply = { runId: null, version: "" };

function setHtml(id, html) {
  if (currentHtml[id] === html) return;
  getElement(id).innerHTML = currentHtml[id] = html;
  if (id === "players") {
    synchronizePlayers();
    getPlayers().forEach(attachVideoCaptions);
  }
  if (id === "preview") getElement("preview").querySelectorAll("img").forEach(attachImageCaptions);
}

// On a narrow screen, the panel is below the controls.
function scrollToPanel() {
  const top = getElement("panel").getBoundingClientRect().top;
  if (top < 0 || top > innerHeight / 4) getElement("panel").scrollIntoView();
}

function showReply(reply) {
  const isNewRun = reply.runId && reply.runId !== lastReply.runId;
  const isNewNotice = reply.notice && reply.notice !== lastReply.notice;
  const isFirstFrame = reply.hasFrame && !lastReply.hasFrame;
  for (const [id, html] of Object.entries(reply.fragments)) setHtml(id, html);
  getElement("panel").dataset.state = reply.state;
  getElement("stop").hidden = !["waiting", "starting", "running", "lost"].includes(reply.state);
  getElement("stop").textContent = reply.state === "waiting" ? "Cancel" : "Stop";
  if (isNewRun || isNewNotice || isFirstFrame) scrollToPanel();
  setWebcamRun(reply.needsWebcam ? reply.runId : null);
  lastReply = reply;
}

// Hides the previous run until the server has answered `window.lowsightRequest`.
function showPending(templateId) {
  setHtml("status", getElement(templateId).innerHTML);
  getElement("panel").dataset.state = "pending";
  getElement("stop").hidden = false;
  getElement("stop").textContent = "Cancel";
  for (const player of getPlayers()) player.pause();
  setWebcamRun(null);
}

function showDisconnected(error) {
  const isLoggedOut = error.cause === 401;
  if (window.lowsightRequest && !isLoggedOut) return showPending("connection-pending");
  setHtml("status", getElement(isLoggedOut ? "logged-out" : "unreachable").innerHTML);
  getElement("panel").dataset.state = "disconnected";
  getElement("stop").hidden = true;
  setWebcamRun(null); // The Stop button is hidden. The webcam restarts on reconnection if the run is still active.
}

// The buttons in page.py set `window.lowsightRequest`. It and `runToStop` stay set until the server has answered, so
// that a click during a network outage is sent afterwards.
let runToStop = null;
let resumePolling = () => {};

async function synchronizeWithServer() {
  if (runToStop) {
    await callApi("stop", runToStop, null);
    runToStop = null;
  }
  const request = window.lowsightRequest;
  const upload = request?.kind === "upload" ? window.lowsightUpload : null;
  let reply;
  if (request && !upload?.isInProgress) {
    request.id ??= generateId();
    reply = await callApi("start", { ...request, upload: upload?.reference }, lastReply.version);
    if (window.lowsightRequest === request) window.lowsightRequest = null;
  } else {
    reply = await callApi("state", lastReply.version);
  }
  if (!window.lowsightRequest) showReply(reply);
  else showPending(upload?.isInProgress ? "upload-pending" : "request-pending");
}

async function pollServer() {
  for (let failures = 0; ; ) {
    const userAction = new Promise((resolve) => (resumePolling = resolve));
    try {
      await synchronizeWithServer();
      failures = 0;
    } catch (error) {
      if (++failures > 1) showDisconnected(error);
    }
    await Promise.race([userAction, sleep(getElement("stop").hidden ? IDLE_POLL_MS : POLL_MS)]);
  }
}

addEventListener("lowsight-request", () => {
  showPending("request-pending");
  scrollToPanel();
  resumePolling();
});
getElement("stop").addEventListener("click", () => {
  if (window.lowsightRequest) window.lowsightRequest = null;
  else runToStop = lastReply.runId;
  resumePolling();
});
// On blur, Gradio silently clamps a slider's number, and turns an empty one into 0. The server validates it instead.
document.addEventListener("blur", (event) => event.target.type === "number" && event.stopPropagation(), true);
addEventListener("pagehide", () => callApi("close").catch(() => {}));
pollServer();
