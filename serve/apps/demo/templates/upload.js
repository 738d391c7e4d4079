// The upload box. Gradio's File component ignores a second dropped file and is emptied by a reload.
// `window.lowsightUpload` is the selected file, which panel.js reads. Gradio provides `element`.
const MAX_BYTES = {{ max_bytes }}, RETRY_MS = 1000, STORAGE_KEY = "lowsight-upload";
const [input, link, message, clearButton] = element.querySelector("#upload").children;
let transfer = null;

// `upload` is null, or has `name` and one of `isInProgress`, `reference` (see request.py) and `error`.
function setUpload(upload) {
  window.lowsightUpload = upload;
  const stored = upload?.isInProgress ? { name: upload.name, error: "the page was reloaded. Upload it again." } : upload;
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(stored));
  clearButton.hidden = !upload;
  link.hidden = !upload?.reference;
  message.className = upload?.error ? "bad" : "";
  if (!upload) {
    message.textContent = "Drop a video or an image here, or click to choose one.";
  } else if (upload.reference) {
    Object.assign(link, { textContent: upload.name, download: upload.name, href: upload.url });
    message.textContent = "Drop or choose another file to replace it.";
  } else {
    message.textContent = upload.error ? `Cannot upload ${upload.name}: ${upload.error}` : `Uploading ${upload.name}`;
  }
}

// Resolves with the finished request, whose status is 0 after a network error. `fetch` reports no upload progress.
function postFile(file, signal) {
  const request = new XMLHttpRequest();
  const form = new FormData();
  form.append("files", file);
  signal.onabort = () => request.abort();
  request.upload.onprogress = ({ loaded, total }) => {
    message.textContent = `Uploading ${file.name}: ${Math.floor((100 * loaded) / total)}%`;
  };
  request.open("POST", "gradio_api/upload");
  request.send(form);
  return new Promise((resolve) => (request.onloadend = () => resolve(request)));
}

async function uploadFile(file, signal) {
  if (file.size > MAX_BYTES) throw new Error(`it is over the limit of ${MAX_BYTES / 2 ** 30} GB. Use lowsight detect.`);
  for (;;) {
    // The request would report an unreadable file as a network error.
    await file.slice(0, 1).arrayBuffer().catch(() => {
      throw new Error("it is a directory, or it is not readable. Choose one video or image.");
    });
    signal.throwIfAborted();
    const { status, responseText } = await postFile(file, signal);
    signal.throwIfAborted();
    if (status === 200) return JSON.parse(responseText)[0];
    if (status === 401) throw new Error("you are logged out. Reload the page to log in again.");
    if (status) throw new Error(`the server answered with HTTP status ${status}. Upload it again.`);
    message.textContent = `Uploading ${file.name}: waiting for the connection`;
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

// Always discards the previous file first, so that Run never uses it after a failed upload.
async function selectFiles(files) {
  transfer?.abort();
  if (!files.length) return setUpload(null);
  if (files.length > 1) return setUpload({ name: `${files.length} files`, error: "choose one file at a time." });
  const { signal } = (transfer = new AbortController());
  const name = files[0].name;
  setUpload({ name, isInProgress: true });
  try {
    const path = await uploadFile(files[0], signal);
    const [digest, filename] = path.split(/[\\/]/).slice(-2);
    setUpload({ name, reference: { digest, filename }, url: `gradio_api/file=${encodeURIComponent(path)}` });
  } catch (error) {
    if (!signal.aborted) setUpload({ name, error: error.message });
  }
}

input.addEventListener("change", () => {
  if (input.files.length) selectFiles([...input.files]);
  input.value = ""; // Choosing the same file again must fire another event.
});
clearButton.addEventListener("click", () => selectFiles([]));
// The whole page is the drop target: by default, a drop beside the box would navigate to the file.
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  selectFiles([...event.dataTransfer.files]);
});
setUpload(JSON.parse(sessionStorage.getItem(STORAGE_KEY)));
