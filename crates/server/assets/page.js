// Whatever a model or the server says reaches the page through textContent, so it is never markup.

const byId = (id) => document.getElementById(id);
// A balancer can keep a conversation on one replica by this.
const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
let conversation = { id: newId(), messages: [] };
let running = null;

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function showError(message) {
  Object.assign(byId("error"), { textContent: message, hidden: !message });
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function call(route, options = {}) {
  const headers = { "content-type": "application/json", "x-conversation-id": conversation.id };
  if (byId("key").value) headers.authorization = `Bearer ${byId("key").value}`;
  const response = await fetch(route, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("key-label").hidden = false;
    throw new Error("Enter this server's API key.");
  }
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `The server answered ${response.status}.`);
}

// Yields the chunks that have arrived together.
async function* batches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    const data = events.map((event) => event.slice("data: ".length));
    yield data.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
    if (data.includes("[DONE]")) return;
  }
}

function showFigures(rate, tau) {
  byId("rate").textContent = rate.toFixed(0);
  byId("tau").textContent = tau.toFixed(2);
}

async function receive(response, reply, views) {
  const log = byId("log");
  let run = 1;
  const show = ({ error, choices, progress, speculation, timings }) => {
    if (error) throw new Error(error.message);
    if (progress) {
      run = progress.run;
      showFigures(progress.tokens_per_second, progress.tau);
    }
    if (speculation) showFigures(timings.predicted_per_second, speculation.tau);
    for (const [key, view] of Object.entries(views)) {
      const text = choices[0]?.delta[key];
      if (!text) continue;
      reply[key] += text;
      const shade = Math.min(5, 1 + Math.ceil(Math.log2(run)));
      add(view, "span", `run${shade}`, text).title = `${run} in one pass`;
    }
  };
  for await (const batch of batches(response)) {
    // Measuring lays the page out, which is too slow to do for each token.
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    batch.forEach(show);
    if (isAtEnd) log.scrollTop = log.scrollHeight;
    // A fast stream would otherwise starve clicks.
    await new Promise((resume) => setTimeout(resume, 16));
  }
}

async function send(event) {
  event.preventDefault();
  const [content, log, { messages }] = [byId("input").value, byId("log"), conversation];
  if (running || !content.trim()) return;
  setRunning(new AbortController());
  showError("");
  byId("input").value = "";
  const asked = add(log, "div", "user", content);
  const views = { reasoning_content: add(log, "div", "reasoning"), content: add(log, "div", "assistant") };
  log.scrollTop = log.scrollHeight;
  const reply = { role: "assistant", reasoning_content: "", content: "" };
  const body = {
    messages: [...messages, { role: "user", content }],
    stream: true,
    stream_options: { include_progress: true },
  };
  if (byId("temperature").value) body.temperature = byId("temperature").valueAsNumber;
  let isKept = true;
  try {
    const options = { method: "POST", body: JSON.stringify(body), signal: running.signal };
    await receive(await call("v1/chat/completions", options), reply, views);
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
    isKept = Boolean(reply.content || reply.reasoning_content);
  }
  if (isKept) {
    messages.push({ role: "user", content }, reply);
  } else {
    for (const view of [asked, ...Object.values(views)]) view.remove();
    byId("input").value ||= content;
  }
  setRunning(null);
}

async function showModel() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    byId("model").textContent = `${model.id} · drafters: ${model.drafters.join(", ") || "none"}`;
    showError("");
  } catch (error) {
    showError(error.message);
  }
}

byId("form").addEventListener("submit", send);
byId("input").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  conversation = { id: newId(), messages: [] };
  byId("log").replaceChildren();
  showError("");
});
byId("key").addEventListener("change", showModel);
showModel();
