// The token. It is shared by the open tabs of this console, and forgotten when the last one closes.

/** A proxy may serve several nodes under one origin. */
const NAME = `hourglass-token ${location.pathname}`;
const tabs = new BroadcastChannel(NAME);
/** @type {() => void} */
let beforeChange = () => {};

export function token() {
  return sessionStorage.getItem(NAME);
}

/** @param {string | null} next */
function use(next) {
  if (next === token()) return;
  beforeChange();
  if (next === null) sessionStorage.removeItem(NAME);
  else sessionStorage.setItem(NAME, next);
}

/**
 * Signs every tab in, or with null out.
 * @param {string | null} next
 */
export function setToken(next) {
  use(next);
  tabs.postMessage({ token: next });
}

/**
 * Asks the other tabs for their token, and answers them from now on.
 * @param {() => void} onChange Called while the old token can still be used to clean up.
 */
export function shareToken(onChange) {
  beforeChange = onChange;
  tabs.addEventListener("message", ({ data }) => {
    if (!data.isAsking) use(data.token);
    else if (token() !== null) tabs.postMessage({ token: token() });
  });
  if (token() === null) tabs.postMessage({ isAsking: true });
}
