// The finished videos: two models' players are synchronised, and clicking an event plays it.
const MAX_DRIFT_SECONDS = 0.15;
const getPlayers = () => [...getElement("players").querySelectorAll("video")];
const getPartUrls = (player) => player.dataset.parts.split(" ");

function playFrom(partIndex, seconds) {
  for (const player of getPlayers()) {
    const source = getPartUrls(player)[partIndex];
    if (player.getAttribute("src") !== source) player.src = source;
    player.currentTime = seconds;
    player.play().catch(() => {}); // The promise rejects if the player is paused before it starts.
  }
}

function synchronizePlayers() {
  const [first, second] = getPlayers();
  first?.addEventListener("ended", () => {
    const next = getPartUrls(first).indexOf(first.getAttribute("src")) + 1;
    if (next < getPartUrls(first).length) playFrom(next, 0);
  });
  if (!second) return;
  const alignPlayers = (leader, other, tolerance) => {
    if (Math.abs(other.currentTime - leader.currentTime) > tolerance) other.currentTime = leader.currentTime;
  };
  let leader = first;
  for (const [player, other] of [[first, second], [second, first]]) {
    // The player that the user interacts with leads. Otherwise each would react to the other's seeks.
    for (const type of ["pointerenter", "pointerdown", "focus"]) player.addEventListener(type, () => (leader = player));
    const addLeaderListener = (type, follow) => player.addEventListener(type, () => leader === player && follow());
    player.addEventListener("play", () => player.paused || other.play().catch(() => {}));
    player.addEventListener("pause", () => player.paused && !player.ended && other.pause());
    player.addEventListener("ratechange", () => (other.playbackRate = player.playbackRate));
    addLeaderListener("seeking", () => alignPlayers(player, other, 0.001));
    addLeaderListener("pause", () => alignPlayers(player, other, 0.001));
    addLeaderListener("timeupdate", () => other.seeking || alignPlayers(player, other, MAX_DRIFT_SECONDS));
  }
}

element.addEventListener("click", (event) => {
  const button = event.target.closest("[data-time]");
  if (!button) return;
  playFrom(Number(button.dataset.part), Number(button.dataset.time));
  getElement("players").scrollIntoView({ block: "nearest", behavior: "smooth" });
});
