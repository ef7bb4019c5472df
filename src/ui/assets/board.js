// Keeps the page current, and adds keyboard shortcuts. The server renders all of the markup.

// The server answers within 10 s even if nothing changes.
const DEADLINE_MILLISECONDS = 20000;
const PAUSE_MILLISECONDS = 250;
const RETRY_MILLISECONDS = 1000;
// A browser has few connections to each host, so a tab that nobody sees does not hold one.
const HIDDEN_MILLISECONDS = 10000;
const ZONE_COOKIE = "yardmaster-zone";

let interruption = new AbortController();

/**
 * Updates `old` in place to match `fresh`, so that focus, selection and scroll positions are kept.
 * @param {Node} old
 * @param {Node} fresh
 * @returns {void}
 */
function patchNode(old, fresh) {
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const unused = [...old.childNodes];
  const wanted = [...fresh.childNodes].map((child) => {
    const index = unused.findIndex((other) => nodeKey(other) === nodeKey(child));
    const [match] = index < 0 ? [] : unused.splice(index, 1);
    if (match) patchNode(match, child);
    return match ?? child;
  });
  for (const child of unused) child.remove();
  for (const [index, child] of wanted.entries()) {
    if (old.childNodes[index] !== child) old.insertBefore(child, old.childNodes[index] ?? null);
  }
}

/**
 * A link that has the focus must never turn into one that leads elsewhere.
 * @param {Node} node
 * @returns {string}
 */
function nodeKey(node) {
  return node instanceof Element ? `${node.nodeName}#${node.id || node.getAttribute("href")}` : node.nodeName;
}

/**
 * @param {Document} page
 * @returns {void}
 */
function showNewer(page) {
  const focused = document.activeElement;
  for (const old of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(old.id);
    if (fresh) patchNode(old, fresh);
    if (old.id === "content") document.title = page.title;
  }
  // A row that has moved loses its focus.
  if (focused && focused !== document.activeElement) {
    const links = [...document.querySelectorAll("a")];
    (links.find((link) => link === focused) ?? links.find((link) => nodeKey(link) === nodeKey(focused)))?.focus({
      preventScroll: true,
    });
  }
  markStaleDialog();
}

/** @returns {void} */
function markStaleDialog() {
  const shown = document.querySelector("#dialog [name=shown]");
  if (!(shown instanceof HTMLInputElement)) return;
  const isStale = shown.value !== document.getElementById("banners")?.dataset.state;
  document.getElementById("stale")?.toggleAttribute("hidden", !isStale);
  document.getElementById("submit")?.toggleAttribute("disabled", isStale);
}

/**
 * Asks for the page again. The server answers once it differs from the version that is `shown`.
 * @param {string} shown
 * @param {AbortSignal} interrupted
 * @returns {Promise<boolean>} Whether there is a page left to keep current.
 */
async function refresh(shown, interrupted) {
  const signal = AbortSignal.any([interrupted, AbortSignal.timeout(DEADLINE_MILLISECONDS)]);
  const reply = await fetch(location.href, { headers: { "yardmaster-shown": shown }, signal });
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (page.getElementById("banners")) {
    showNewer(page);
    return true;
  }
  if (reply.status >= 500 || !page.getElementById("problem")) throw new Error(reply.statusText);
  // The person may no longer see this. If only their session has ended, the provider may renew it without a word.
  const canReload = reply.status === 401 && document.querySelector("#content[data-live]");
  document.body.replaceWith(page.body);
  document.title = page.title;
  if (canReload) location.reload();
  return false;
}

/**
 * @param {number} milliseconds
 * @param {AbortSignal} interrupted
 * @returns {Promise<void>}
 */
function pause(milliseconds, interrupted) {
  const end = AbortSignal.any([interrupted, AbortSignal.timeout(milliseconds)]);
  return new Promise((resolve) => (end.aborted ? resolve() : end.addEventListener("abort", () => resolve())));
}

/** @returns {Promise<void>} */
async function keepCurrent() {
  let isOffline = false;
  for (;;) {
    const mustNotWait = interruption.signal.aborted || isOffline || document.hidden;
    interruption = new AbortController();
    const { signal } = interruption;
    try {
      if (!(await refresh(mustNotWait ? "none" : shownVersion() || "none", signal))) return;
      isOffline = false;
    } catch {
      if (!signal.aborted) isOffline = true;
    }
    document.getElementById("offline")?.toggleAttribute("hidden", !isOffline);
    const isWaiting = isOffline || !shownVersion();
    await pause(document.hidden ? HIDDEN_MILLISECONDS : isWaiting ? RETRY_MILLISECONDS : PAUSE_MILLISECONDS, signal);
  }
}

/** @returns {string} Empty for a page that waits for something whose change the server cannot see. */
function shownVersion() {
  return document.getElementById("banners")?.dataset.version ?? "";
}

/**
 * @param {number} step
 * @returns {void}
 */
function focusNextRow(step) {
  const links = [...document.querySelectorAll(".row-link")].filter((link) => link instanceof HTMLElement);
  const focused = document.activeElement;
  const index = focused instanceof HTMLElement ? links.indexOf(focused) : -1;
  links[Math.max(index + step, 0)]?.focus();
}

/**
 * The browser's history restores an address and a field's text separately. The address decides.
 * @returns {void}
 */
function followAddress() {
  const search = document.getElementById("search");
  if (search instanceof HTMLInputElement) search.value = new URL(location.href).searchParams.get("q") ?? "";
  document.getElementById("dialog")?.removeAttribute("aria-busy");
  interruption.abort();
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || !(event.target instanceof Element)) return;
  if (event.target.matches("input, textarea, select")) {
    if (event.key === "ArrowDown" && event.target.id === "search") focusNextRow(1);
  } else if (event.key === "j" || event.key === "k") {
    focusNextRow(event.key === "j" ? 1 : -1);
  } else if (event.key === "/") {
    event.preventDefault();
    document.getElementById("search")?.focus();
  }
});

document.addEventListener("input", (event) => {
  if (!(event.target instanceof HTMLInputElement) || event.target.id !== "search") return;
  const address = new URL(location.href);
  address.searchParams.set("q", event.target.value);
  address.searchParams.delete("page");
  history.replaceState(null, "", address);
  interruption.abort();
});

document.addEventListener("submit", (event) => {
  if (!(event.target instanceof HTMLFormElement)) return;
  // The list follows the filter as it is typed, and a second tap must not take an action twice.
  if (event.target.matches("[role=search], [aria-busy]")) event.preventDefault();
  else if (event.target.id === "dialog") event.target.setAttribute("aria-busy", "true");
});

document.addEventListener("visibilitychange", () => interruption.abort());
window.addEventListener("pageshow", (event) => event.persisted && followAddress());
window.addEventListener("popstate", followAddress);

/** @returns {boolean} Whether the server has just been told of another zone than it knew. */
function announceZone() {
  const cookie = `${ZONE_COOKIE}=${Intl.DateTimeFormat().resolvedOptions().timeZone}`;
  const isStored = () => document.cookie.split("; ").includes(cookie);
  const wasStored = isStored();
  // biome-ignore lint/suspicious/noDocumentCookie: Safari has the Cookie Store API only in its latest versions.
  document.cookie = `${cookie}; path=/; max-age=31536000; samesite=lax`;
  return !wasStored && isStored();
}

if (document.getElementById("banners")) {
  // After this, reloading the answer to a form does not send the form again.
  history.replaceState(null, "", location.href);
  // A refresh puts the new zone into all of a page but a dialog.
  if (announceZone() && document.getElementById("dialog")) location.reload();
  followAddress();
  keepCurrent();
}
