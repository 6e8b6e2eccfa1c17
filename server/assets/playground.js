// Everything that the model or the server says reaches the page as text nodes, never as markup.

const CELLS = 100; // in the picture, each a hundredth of the weights
const POLL_MS = 1000;

const element = (id) => document.getElementById(id);
const show = (id, text) => (element(id).textContent = text);
// The page's own address may hold the key as a password, which fetch would refuse.
const address = (path) => new URL(path, location.origin + location.pathname);

let turns = [];
let running = null; // the AbortController of the reply being written

function inUnits(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(2)} GiB`;
  return bytes >= 2 ** 20 ? `${(bytes / 2 ** 20).toFixed(0)} MiB` : `${(bytes / 2 ** 10).toFixed(0)} KiB`;
}

function addBlock(parent, kind, text = "") {
  return parent.appendChild(Object.assign(document.createElement("div"), { className: kind, textContent: text }));
}

// Keeps the conversation's end in view, unless the reader has scrolled away from it.
function following(change) {
  const view = element("conversation");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

async function checked(response) {
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error?.message ?? error ?? `The server answered ${response.status}`);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended");
}

function requestBody(messages) {
  const stated = [...new FormData(element("sampling"))].filter(([, value]) => value !== "");
  const system = element("system").value.trim();
  return JSON.stringify({
    ...Object.fromEntries(stated.map(([name, value]) => [name, Number(value)])),
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    stream: true,
    logprobs: true, // an entry for each token: a chunk may hold several, or part of a character
  });
}

async function ask(question) {
  const history = turns;
  const asked = { role: "user", content: question };
  const view = element("conversation");
  addBlock(view, "user", question);
  const reply = addBlock(view, "assistant");
  const [reasoning, content, note] = ["reasoning", "content", "note"].map((kind) => addBlock(reply, kind));
  view.scrollTop = view.scrollHeight;
  show("rate", "–");
  show("first-token", "–");

  const sent = performance.now();
  let first = null; // when the first tokens came, and how many
  let tokens = 0;
  let ending = "";
  try {
    const response = await fetch(address("v1/chat/completions"), {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: requestBody([...history, asked]),
      signal: running.signal,
    });
    for await (const { choices: [{ delta, logprobs, finish_reason }] } of chunks(await checked(response))) {
      const now = performance.now();
      tokens += logprobs?.content.length ?? 0;
      if (tokens && !first) {
        first = { now, tokens };
        show("first-token", now - sent < 1e4 ? `${(now - sent).toFixed(0)} ms` : `${((now - sent) / 1e3).toFixed(0)} s`);
      } else if (first && now > first.now) {
        show("rate", ((1000 * (tokens - first.tokens)) / (now - first.now)).toFixed(1));
      }
      following(() => {
        if (delta.reasoning) reasoning.append(delta.reasoning);
        if (delta.content) content.append(delta.content);
      });
      if (finish_reason === "length") ending = ", cut at the limit";
    }
  } catch (error) {
    if (running.signal.aborted) ending = ", stopped";
    else following(() => addBlock(reply, "error", error.message));
  }
  if (tokens || ending) following(() => note.append(`${tokens} token${tokens === 1 ? "" : "s"}${ending}`));
  // Templates want turns to alternate, so a question that got no answer is left out.
  if (content.textContent) history.push(asked, { role: "assistant", content: content.textContent });
}

function setRunning(controller) {
  running = controller;
  element("send").hidden = Boolean(running);
  element("stop").hidden = !running;
}

function drawPlaces(info, before) {
  const { weight_bytes: total, bytes_read: read, bytes_uploaded: uploaded } = info.memory;
  const { gpu, ram } = info.placement;
  for (const [place, size] of Object.entries(info.placement)) show(place, inUnits(size));
  [...element("places").children].forEach((cell, index) => {
    const middle = ((index + 0.5) / CELLS) * total;
    cell.className = middle < gpu ? "gpu" : middle < gpu + ram ? "ram" : "disk";
  });
  const now = performance.now();
  const rate = (moved) => `${inUnits(moved > 0 ? (1000 * moved) / (now - before.now) : 0)}/s`;
  show("reading", rate(read - before?.read));
  show("uploading", uploaded === undefined ? "–" : rate(uploaded - before?.uploaded));
  show("kv", `${inUnits(info.memory.kv_used_bytes)}, ${inUnits(info.memory.kv_cached_bytes)} cached`);
  show("sequences", `${info.running} running, ${info.waiting} waiting`);
  return { now, read, uploaded };
}

async function watch(before) {
  try {
    if (!document.hidden) {
      const info = await (await checked(await fetch(address("info")))).json();
      show("model", info.model_id);
      Object.assign(element("tier"), { textContent: info.tier, title: info.tier_reason, hidden: false });
      show("status", "");
      before = drawPlaces(info, before);
    }
  } catch (error) {
    show("status", error instanceof TypeError ? "The server cannot be reached" : error.message);
  }
  setTimeout(watch, POLL_MS, before);
}

element("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  const question = element("message").value;
  if (running || !question.trim() || !element("sampling").reportValidity()) return;
  element("message").value = "";
  setRunning(new AbortController());
  await ask(question);
  setRunning(null);
});
element("message").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    element("composer").requestSubmit();
  }
});
element("stop").addEventListener("click", () => running?.abort());
element("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  element("conversation").replaceChildren();
});
element("places").append(...Array.from({ length: CELLS }, () => document.createElement("i")));
watch();
