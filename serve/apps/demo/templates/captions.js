// Captions drawn into a frame shrink with it. Below MIN_FONT_PX, they are covered with HTML captions of that size.
// captions.py defines the format of `frame`.
const MIN_FONT_PX = 12, CAPTION_HEIGHT_PX = 16;

function renderCaptions(media, frame) {
  const layer = media.parentElement.querySelector(".captions");
  layer.replaceChildren();
  if (!frame) return;
  const [width, height] = frame.size_wh;
  const scale = Math.min(media.clientWidth / width, media.clientHeight / height); // object-fit: contain
  if (frame.font_size * scale >= MIN_FONT_PX) return;
  const marginX = (media.clientWidth - scale * width) / 2;
  const marginY = (media.clientHeight - scale * height) / 2;
  for (const [left, top, text, colour] of frame.captions) {
    const caption = Object.assign(document.createElement("span"), { textContent: text });
    Object.assign(caption.style, {
      left: `${marginX + scale * left}px`,
      top: `${marginY + Math.max(0, scale * top - CAPTION_HEIGHT_PX)}px`,
      translate: `min(0px, ${scale * (width - left)}px - 100%)`, // Keeps the caption inside the right edge.
      fontSize: `${MIN_FONT_PX}px`,
      background: colour,
    });
    layer.prepend(caption); // The highest score comes first, and is painted last.
  }
}

function observeSize(media, callback) {
  const observer = new ResizeObserver(() => (media.isConnected ? callback() : observer.disconnect()));
  observer.observe(media);
}

function attachImageCaptions(image) {
  observeSize(image, () => renderCaptions(image, JSON.parse(image.dataset.captions)));
}

function attachVideoCaptions(player) {
  let chunks = new Map();
  let mediaTime = 0;

  async function fetchChunk(url) {
    try {
      const response = await fetch(url);
      return response.ok ? (await response.text()).trim().split("\n").map((line) => JSON.parse(line)) : [];
    } catch {
      chunks.delete(url); // A network error: the next frame retries.
      return [];
    }
  }

  async function updateCaptions() {
    const time = mediaTime;
    const directory = player.dataset.captionDirectories.split(" ")[getPartUrls(player).indexOf(player.getAttribute("src"))];
    const paddedTime = time + 0.001; // The browser rounds timestamps.
    const index = Math.floor(paddedTime / player.dataset.chunkSeconds);
    // Only the current chunk and the next stay in memory.
    const urls = [index, index + 1].map((chunkIndex) => `${directory}/${chunkIndex}.jsonl`);
    chunks = new Map(urls.map((url) => [url, chunks.get(url) ?? fetchChunk(url)]));
    const frames = await chunks.get(urls[0]);
    if (time === mediaTime) renderCaptions(player, frames.findLast((frame) => frame.time <= paddedTime));
  }

  player.requestVideoFrameCallback(function handleFrame(_, metadata) {
    mediaTime = metadata.mediaTime;
    updateCaptions();
    player.requestVideoFrameCallback(handleFrame);
  });
  observeSize(player, updateCaptions);
}
