// The viewer: open a scan, run a model, choose a mask, accept it, and move on.

import { ask, request, say } from "./page.js";
import { largestFirst } from "./review_slices.js";
import { Viewer, element, figure } from "./review_viewer.js";

const POLL_MILLISECONDS = 500;
const byId = (id) => document.getElementById(id);
const address = new URLSearchParams(location.search);
const post = async (path, query, signal) => (await request(`review/${path}`, { method: "POST", query, signal })).json();
const get = async (path, query) => (await request(`review/${path}`, { query })).json();

let scan, viewer;
let masks = []; // Each has a `title`, and a `tag` in the studies or else the key of a Run's `view`.
let chosen = null; // the one that is shown
let job = null;
let isAccepting = false;

/** Make a long request, with its progress and a button to cancel it. Return null if it was cancelled. */
async function withProgress(text, path, query) {
  const name = Math.random().toString(36).slice(2);
  const own = (job = Object.assign(new AbortController(), { isRun: path === "run" }));
  const [bar, left] = [byId("job").querySelector("progress"), byId("job-left")];
  const showProgress = ({ has_started, progress }) => {
    const { what, share, seconds_left } = outermost(progress);
    byId("job-text").textContent = has_started ? (what ?? text) : "Waiting for its turn";
    left.textContent = seconds_left == null ? "" : `${clock(seconds_left)} left`;
    if (Number.isFinite(share)) bar.value = share;
    else bar.removeAttribute("value");
  };
  const poll = async () => {
    const state = await get("progress", { job: name }).catch(() => null); // The request itself reports a fault.
    if (job !== own) return;
    if (state) showProgress(state);
    timer = setTimeout(poll, POLL_MILLISECONDS);
  };
  let timer = setTimeout(poll, POLL_MILLISECONDS);
  showProgress({ has_started: true });
  updateButtons();
  try {
    return await post(path, { ...query, job: name }, own.signal);
  } catch (error) {
    if (own.signal.aborted) return null;
    throw error;
  } finally {
    clearTimeout(timer);
    job = null;
    updateButtons();
  }
}

/** Return the outermost loop, which knows the whole job's time left, with the share done of it and of those within. */
function outermost(loop, innerShare = 0) {
  if (!loop) return {};
  const share = (loop.done + innerShare) / loop.total;
  return loop.outer ? outermost(loop.outer, Number.isFinite(share) ? share : 0) : { ...loop, share };
}

function clock(seconds) {
  return `${Math.floor(Math.round(seconds) / 60)}:${String(Math.round(seconds) % 60).padStart(2, "0")}`;
}

function updateButtons() {
  const isBusy = Boolean(job) || isAccepting;
  byId("job").hidden = !job;
  // A disabled control would lose the focus.
  for (const id of ["run", "accept", "mask"]) byId(id).ariaDisabled = isBusy;
  byId("run").classList.toggle("primary", !viewer?.view.has_mask);
  byId("accept").hidden = !viewer?.view.may_accept;
}

/** Show a fault, and the warnings of the scan and of the mask. They stay above the pictures. */
function warn(fault = "") {
  const warnings = new Set([...(viewer?.view.warnings ?? []), ...(scan?.notes ?? [])]);
  const note = (tone, word, text) => element("p", `note ${tone}`, element("strong", "", word), " ", text);
  const notes = [...warnings].map((text) => note("warning", "Warning.", text.split(scan.path).join(scan.short_path)));
  byId("warnings").replaceChildren(...(fault ? [note("fault", "Error.", fault)] : []), ...notes);
  byId("warnings").hidden = !byId("warnings").children.length;
  if (fault) byId("warnings").scrollIntoView({ block: "nearest" });
}

function listMasks() {
  byId("mask").replaceChildren(new Option("None"), ...masks.map(({ title }) => new Option(title)));
  byId("mask").selectedIndex = masks.indexOf(chosen) + 1;
  const isLabelled = masks.some(({ tag }) => tag === "final");
  Object.assign(byId("state"), { hidden: false, textContent: isLabelled ? "labelled" : "unlabelled" });
  byId("state").classList.toggle("good", isLabelled);
}

function show(mask, view) {
  const hadMask = viewer.view.has_mask;
  chosen = mask;
  if (mask) mask.title = view.title;
  viewer.show(view);
  const [largest] = largestFirst(view);
  if (largest && !hadMask) viewer.goTo(largest); // Two masks are compared at one place.
  const hint = scan.models.length
    ? "Run a model to see its mask."
    : "The server has no model that works without clicks.";
  byId("hint").textContent = view.has_mask ? (largest ? "" : "The mask is empty.") : hint;
  listMasks();
  updateButtons();
  warn();
}

async function choose(mask) {
  if (!mask) return show(null, scan.bare);
  if (mask.view) return show(mask, (mask.description ??= await get("kept", { view: mask.view })));
  const query = { view: scan.bare.view, tag: mask.tag, model: byId("model").value };
  const view = await withProgress("Reading the mask", "label", query);
  if (view) show(mask, view);
}

async function run() {
  const model = byId("model").value;
  const view = await withProgress(`Running ${model}`, "run", { view: scan.bare.view, model });
  if (!view) return;
  masks.push({ view: view.view, description: view });
  show(masks.at(-1), view);
}

async function accept() {
  const { view } = viewer.view;
  let reply = await post("accept", { view });
  while (reply.questions) {
    if (!(await ask(reply.questions.join("\n\n"), "Accept the mask"))) return;
    reply = await post("accept", { view, agreed: reply.key });
  }
  masks = [{ tag: "final", title: "Label" }, ...masks.filter(({ tag }) => tag !== "final")];
  say(
    ["The mask is now the label of this scan.", ...reply.warnings].join("\n"),
    reply.warnings.length ? "warning" : "good",
  );
  await choose(masks[0]); // What is shown from here on is what Train will read.
  byId("next").focus();
}

async function next() {
  const reply = await get("next", { after: scan?.id ?? address.get("scan") ?? "" });
  if (reply.scan === null) return say("There is no other scan without a label.", "good");
  const model = byId("model").value || address.get("model");
  location.assign(
    new URL(`review/?${new URLSearchParams({ scan: reply.scan, ...(model && { model }) })}`, document.baseURI),
  );
}

async function open() {
  if (!address.get("scan"))
    return void (byId("facts").textContent = "Choose a scan on the status page, or take the next one.");
  const query = { scan: address.get("scan"), model: address.get("model") ?? "" };
  byId("title").textContent = query.scan;
  scan = await withProgress("Opening the scan", "scan", query);
  if (!scan) return warn("The scan was not opened. Reload the page to open it.");
  document.title = `${(byId("title").textContent = scan.title)} · ${document.title}`;
  const size = `${scan.shape.join(" × ")} voxels of ${scan.spacing_mm.map(figure).join(" × ")} mm`;
  byId("facts").textContent = [scan.modality, size].filter(Boolean).join(" · ");
  byId("model").replaceChildren(...scan.models.map((name) => new Option(name, name, false, name === query.model)));
  byId("running").hidden = !scan.models.length;
  byId("masks").hidden = false;
  if (query.model && !scan.models.includes(query.model))
    say(`The server has no model ${query.model} that works without clicks.`, "warning");
  viewer = new Viewer(scan, (error) => warn(error.message));
  masks = scan.masks;
  show(null, scan.bare);
  if (masks.length) await choose(masks[0].tag === "final" ? masks[0] : masks.at(-1));
}

/** Do one thing at a time, and show its fault. */
async function attempt(action) {
  try {
    if (!job && !isAccepting) await action();
  } catch (error) {
    warn(error.message);
  } finally {
    if (viewer) listMasks();
  }
}

async function acceptOnce() {
  isAccepting = true;
  updateButtons();
  await accept().finally(() => {
    isAccepting = false;
    updateButtons();
  });
}

byId("run").addEventListener("click", () => attempt(run));
byId("accept").addEventListener("click", () => attempt(acceptOnce));
byId("mask").addEventListener("change", ({ target }) => attempt(() => choose(masks[target.selectedIndex - 1])));
byId("model").addEventListener("change", () => viewer.view.follows_model && attempt(() => choose(chosen)));
byId("next").addEventListener("click", () => next().catch((error) => warn(error.message)));
byId("cancel").addEventListener("click", () => job?.abort());
addEventListener("beforeunload", (event) => job?.isRun && event.preventDefault()); // Leaving would cancel the Run.
attempt(open);
