// A worker that answers each message after the delay in it. A hidden tab's own timers may fire only once a minute.

addEventListener("message", (/** @type {MessageEvent<{id: number, milliseconds: number}>} */ { data }) => {
  setTimeout(() => postMessage(data.id), data.milliseconds);
});
