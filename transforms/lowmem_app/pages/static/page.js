// What all pages share: requests with a login, questions and messages.

const TOKEN = "monailabel-token";
const GOOD_NEWS_MS = 10000;
let loggingIn = null;
let closing = null;

/** Fetch a path from the server's root. An Error has the server's reason, and the reply's `status` if there was one. */
export async function request(path, { method = "GET", query = {}, signal, seconds } = {}) {
  const url = new URL(path, document.baseURI);
  url.search = new URLSearchParams(query);
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const limits = [signal, seconds && AbortSignal.timeout(1000 * seconds)].filter(Boolean);
    const reply = await fetch(url, { method, headers, signal: AbortSignal.any(limits) }).catch((error) => {
      throw signal?.aborted ? error : new Error("The server does not answer.");
    });
    if (reply.ok) return reply;
    if (reply.status !== 401) throw Object.assign(new Error(await reasonOf(reply)), { status: reply.status });
    await (loggingIn ??= logIn().finally(() => (loggingIn = null)));
  }
}

/** Ask before something is replaced or stopped. `action` is the text of the button that agrees. */
export async function ask(question, action) {
  const dialog = document.getElementById("question");
  dialog.querySelector("p").textContent = question;
  dialog.querySelector(".primary").textContent = action;
  return (await answerOf(dialog)) === "yes";
}

/** Show a message. `tone` is good, warning or fault, and only a good one closes by itself. An empty text closes it. */
export function say(text, tone = "fault") {
  const message = document.getElementById("message");
  message.className = tone;
  message.hidden = !text;
  message.querySelector("span").textContent = text;
  clearTimeout(closing);
  if (tone === "good") closing = setTimeout(() => say(""), GOOD_NEWS_MS);
}

async function reasonOf(reply) {
  const { detail } = await reply.json().catch(() => ({}));
  return typeof detail === "string" ? detail : `The server has answered with status ${reply.status}. Its log says why.`;
}

function answerOf(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

async function logIn() {
  const dialog = document.getElementById("login");
  const form = dialog.querySelector("form");
  for (;;) {
    await answerOf(dialog);
    const body = new URLSearchParams(new FormData(form));
    form.reset();
    const reply = await fetch(new URL("auth/token", document.baseURI), { method: "POST", body });
    if (reply.ok) return sessionStorage.setItem(TOKEN, (await reply.json()).access_token);
    form.querySelector("output").textContent = "That login was refused.";
  }
}

document.querySelector("#message button").addEventListener("click", () => say(""));
