// Keeps the part of a page that is marked #live up to date. It changes only the nodes that differ,
// so scrolling, focus and selection stay as they are.

const PAUSE = 3000;
const PATIENCE = 6000;
const live = document.getElementById("live");
const stale = document.getElementById("stale");
let pressedAt = 0;

function mergeAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
}

// A form is known by its action, so that a button under the pointer never becomes another.
const identity = (node) => `${node.nodeName} ${node.id ?? ""} ${node.getAttribute?.("action") ?? ""}`;

function merge(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    const isSelected = !getSelection().isCollapsed && getSelection().containsNode(old, true);
    if (old.data !== fresh.data && !isSelected) old.data = fresh.data;
    return;
  }
  mergeAttributes(old, fresh);
  const spare = [...old.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const place = spare.findIndex((node) => identity(node) === identity(child));
    if (place < 0) return child;
    const [kept] = spare.splice(place, 1);
    merge(kept, child);
    return kept;
  });
  for (const node of spare) node.remove();
  const focused = document.activeElement;
  children.forEach((child, place) => {
    if (old.childNodes[place] !== child) old.insertBefore(child, old.childNodes[place] ?? null);
  });
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

async function fetchLive() {
  let response, page;
  try {
    response = await fetch(live.dataset.address || location.href, { signal: AbortSignal.timeout(PATIENCE) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    throw new Error("The server is not answering.");
  }
  if (response.status === 401) throw new Error("Your session has ended; reload to go on.");
  const fresh = page.getElementById("live");
  if (!fresh) throw new Error(page.getElementById("reason")?.textContent ?? `The server answered ${response.status}.`);
  return fresh;
}

async function refresh() {
  try {
    if (document.hidden) return;
    const fresh = await fetchLive();
    // A form that has just been sent keeps its `once`, so that a second click is known as a repeat.
    if (Date.now() - pressedAt > PAUSE) merge(live, fresh);
    stale.hidden = true;
  } catch (error) {
    stale.textContent = `This page is not being updated, and shows how things stood at ${live.dataset.madeAt}. ${error.message}`;
    stale.hidden = false;
  } finally {
    live.classList.toggle("stale", !stale.hidden);
    setTimeout(refresh, PAUSE);
  }
}

document.addEventListener("submit", () => (pressedAt = Date.now() + PATIENCE));
if (live) setTimeout(refresh, PAUSE);
