// Keep each element that has a `data-source` current, and send the buttons that have a `data-post`.
import { ask, request, say } from "./page.js";

const filter = document.getElementById("filter");
const loads = new WeakMap(); // For each element: when it is due again, and what cancels its request.

async function load(element) {
  loads.get(element)?.abort.abort();
  const state = { due: Infinity, abort: new AbortController() };
  loads.set(element, state);
  const query = element.id === "scans" ? new FormData(filter) : JSON.parse(element.dataset.query ?? "{}");
  const fresh = document.createElement("template");
  try {
    const seconds = Math.max(15, element.dataset.seconds);
    fresh.innerHTML = await (await request(element.dataset.source, { query, signal: state.abort.signal, seconds })).text();
  } catch (error) {
    if (state.abort.signal.aborted) return;
    // What is no longer known must not look current.
    fresh.content.append(Object.assign(document.createElement("p"), { className: "note fault", textContent: error.message }));
  }
  const focused = document.activeElement;
  update(element, fresh.content);
  if (!focused.isConnected) (document.getElementById(focused.id) ?? element.closest("section")).focus({ preventScroll: true });
  state.due = performance.now() + 1000 * element.dataset.seconds;
}

/** Change only what differs, so that the focus, a selection and open details stay. Nodes are matched by their ids. */
function update(parent, fresh) {
  const ids = new Set([...fresh.children].map((node) => node.id));
  const drop = (node) => [node.nextSibling, node.remove()][0];
  let old = parent.firstChild;
  for (const node of [...fresh.childNodes]) {
    while (old?.id && !ids.has(old.id)) old = drop(old);
    if (node.id && isAhead(node.id, old)) while (old.id !== node.id) old = drop(old);
    if (old?.nodeName !== node.nodeName || old.id !== node.id) {
      parent.insertBefore(node, old);
      continue;
    }
    if (node.nodeType === Node.ELEMENT_NODE) {
      for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
        if (name === "open" || old.getAttribute(name) === node.getAttribute(name)) continue;
        if (node.hasAttribute(name)) old.setAttribute(name, node.getAttribute(name));
        else old.removeAttribute(name);
      }
      if (!node.dataset.source) update(old, node);
    } else if (old.data !== node.data) old.data = node.data;
    old = old.nextSibling;
  }
  while (old) old = drop(old);
}

function isAhead(id, node) {
  while (node && node.id !== id) node = node.nextSibling;
  return Boolean(node);
}

function loadAll(isDue = (element) => !(loads.get(element)?.due > performance.now())) {
  if (document.hidden) return;
  for (const element of document.querySelectorAll("[data-source]:not(details:not([open]) *)")) if (isDue(element)) load(element);
}

const pressed = new WeakSet();
document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button");
  if (button?.dataset.page) {
    filter.elements.page.value = button.dataset.page;
    load(document.getElementById("scans"));
  }
  if (!button?.dataset.post || pressed.has(button)) return;
  const { post, query, question } = button.dataset;
  pressed.add(button);
  try {
    if (question && !(await ask(question, button.textContent))) return;
    say(await (await request(post, { method: "POST", query: JSON.parse(query) })).json(), "good");
  } catch (error) {
    say(error.message);
  } finally {
    pressed.delete(button);
  }
  loadAll((element) => element.id !== "computer");
});

filter.addEventListener("submit", (event) => event.preventDefault());
filter.addEventListener("input", () => {
  filter.elements.page.value = 1;
  load(document.getElementById("scans"));
});
loadAll();
setInterval(loadAll, 250);
