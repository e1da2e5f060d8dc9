// What the page's controls do.

import { describeModel, settings, stream } from "./api.js";
import { add, extend, history, newChat, newReply, newestBelow } from "./chat.js";
import { button, byId, ignoreSecondClicks, make, showError, throttled } from "./dom.js";
import { showChat, showGrowth, showReading } from "./log.js";
import { openRace } from "./race.js";
import * as store from "./store.js";

// A growing reply is saved this often, in milliseconds.
const SAVING_TIME = 1000;
// A tab keeps these fields through a reload, under a name that has the version of their form.
const KEPT = { input: "value", system: "value", temperature: "value", limit: "value", colour: "checked", key: "value" };
const KEPT_NAME = "blockdraft-fields-1";

let chat = newChat("");
// The images for the next message, as data addresses.
let attached = [];
// While a reply is written: what stops it, and the promise of its end.
let writing = null;

const report = (what) => (error) => showError(`${what}: ${error.message}`);

function show() {
  byId("send").hidden = byId("open-race").disabled = Boolean(writing);
  byId("stop").hidden = !writing;
  byId("legend").hidden = !byId("colour").checked;
  showChat(chat, actions, Boolean(writing));
}

function showAttached(images) {
  attached = images;
  const removal = (index) => () => showAttached(attached.toSpliced(index, 1));
  const each = (src, index) => button(make("img", { src, alt: "Remove this image" }), removal(index), { title: "Remove" });
  byId("attached").replaceChildren(...images.map(each));
}

async function showList() {
  const item = ({ id, title }) => {
    const open = button(title, () => reopen(id), { className: "open", title, ariaCurrent: id === chat.id ? "true" : null });
    return make("li", {}, open, button("×", () => remove(id, title), { ariaLabel: "Delete this chat" }));
  };
  byId("chats").replaceChildren(...(await store.list()).map(item));
}

function showAddress() {
  window.history.replaceState(null, "", chat.messages.length ? `#${chat.id}` : location.pathname);
}

const save = () => store.save(chat).then(showAddress).then(showList).catch(report("This chat could not be saved"));

function keepFields() {
  const fields = Object.entries(KEPT).map(([id, property]) => [id, byId(id)[property]]);
  sessionStorage.setItem(KEPT_NAME, JSON.stringify(Object.fromEntries(fields)));
}

async function receive(reply, request, signal) {
  const draw = throttled(() => writing?.signal === signal && showGrowth(reply));
  let saved = performance.now();
  for await (const { choices: [choice], progress, speculation, timings } of stream(request, chat.id, signal)) {
    extend(reply, choice);
    if (choice?.prompt_progress) showReading(true, choice.prompt_progress);
    if (choice?.source) showReading(false);
    if (choice?.finish_reason) reply.cut = choice.finish_reason === "length" ? "length" : null;
    if (progress || speculation) {
      byId("rate").textContent = (progress?.tokens_per_second ?? timings.predicted_per_second).toFixed(0);
      byId("tau").textContent = (progress ?? speculation).tau.toFixed(2);
    }
    if (timings) reply.tokens = timings.predicted_n;
    draw();
    if (performance.now() - saved < SAVING_TIME) continue;
    saved = performance.now();
    save();
  }
}

// Has the server write the last message. If it fails or is stopped before any text, `undo` runs.
function write(request, undo) {
  const [controller, reply] = [new AbortController(), chat.messages[chat.leaf]];
  const length = () => reply.content.length + reply.reasoning_content.length;
  const [{ signal }, before] = [controller, length()];
  const fail = (error) => {
    if (signal.aborted) reply.cut = "stopped";
    else showError(error.message);
    if (length() === before) undo();
  };
  const end = async () => {
    writing = null;
    showReading(false);
    show();
    keepFields();
    await save();
  };
  reply.cut = "interrupted";
  writing = { controller, signal, ended: receive(reply, { ...settings(), ...request }, signal).catch(fail).then(end) };
  showError("");
  showReading(true);
  show();
  byId("log").scrollTop = byId("log").scrollHeight;
  keepFields();
  save();
}

// Asks for a new reply below `parent`, after a new `question` if there is one.
function ask(parent, question) {
  const [count, leaf] = [chat.messages.length, chat.leaf];
  if (question) add(chat, parent, { role: "user", ...question });
  const asked = question ? chat.leaf : parent;
  add(chat, asked, newReply());
  write({ messages: history(chat, asked) }, () => {
    Object.assign(chat, { messages: chat.messages.slice(0, count), leaf });
    if (!question) return;
    byId("input").value = [question.content, byId("input").value].filter(Boolean).join("\n\n");
    showAttached([...question.images, ...attached]);
  });
}

const actions = {
  retry: (index) => writing || ask(chat.messages[index].parent),
  edit(index, content) {
    const { parent, images } = chat.messages[index];
    if (!writing && (content.trim() || images.length)) ask(parent, { content, images });
  },
  switchTo(index) {
    chat.leaf = newestBelow(chat, index);
    show();
    save();
  },
  resume() {
    const reply = chat.messages[chat.leaf];
    const before = structuredClone(reply);
    const undo = () => Object.assign(reply, before);
    if (reply.content) return write({ messages: history(chat, chat.leaf), continue_final_message: true }, undo);
    // Reasoning cannot be continued, so it starts again, with more room.
    const room = reply.cut === "length" ? { max_tokens: 4 * reply.tokens } : {};
    Object.assign(reply, newReply());
    write({ messages: history(chat, reply.parent), ...room }, undo);
  },
};

function send(event) {
  event.preventDefault();
  const question = { content: byId("input").value, images: attached };
  if (writing || !(question.content.trim() || attached.length)) return;
  byId("input").value = "";
  showAttached([]);
  ask(chat.leaf, question);
}

// A reply that is being written stops, and stays in its chat.
async function changeTo(next) {
  writing?.controller.abort();
  await writing?.ended;
  chat = (await next()) ?? newChat(byId("system").value);
  byId("system").value = chat.system;
  byId("menu").ariaExpanded = "false";
  showAddress();
  show();
  byId("log").scrollTop = byId("log").scrollHeight;
  keepFields();
  await showList();
}

const reopen = (id) => changeTo(() => (id ? store.load(id) : null)).catch(report("The chats cannot be opened"));

async function remove(id, title) {
  if (!confirm(`Delete “${title}”? This cannot be undone.`)) return;
  if (id === chat.id) await reopen("");
  await store.remove(id).then(showList).catch(report("That chat could not be deleted"));
}

function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => showAttached([...attached, reader.result]);
    reader.onerror = () => showError(`${file.name} cannot be read.`);
    if (byId("files").accept.split(", ").includes(file.type)) reader.readAsDataURL(file);
    else showError(`${file.name} is not a PNG, JPEG or WebP image.`);
  }
}

async function showModel() {
  const model = await describeModel();
  byId("model").textContent = byId("model").title = `${model.id} · drafters: ${model.drafters.join(", ") || "none"}`;
  byId("attach").hidden = !model.takes_images;
  byId("open-race").hidden = model.drafters.length === 0;
}

const connect = () => showModel().catch((error) => showError(error.message));

ignoreSecondClicks();
byId("form").onsubmit = send;
byId("input").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
};
byId("input").onpaste = (event) => {
  if (!byId("attach").hidden) attach(event.clipboardData.files);
};
byId("stop").onclick = () => writing?.controller.abort();
byId("clear").onclick = () => {
  showError("");
  byId("input").focus();
  reopen("");
};
byId("menu").onclick = () => (byId("menu").ariaExpanded = String(byId("menu").ariaExpanded !== "true"));
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = () => {
  attach([...byId("files").files]);
  byId("files").value = "";
};
byId("open-race").onclick = () => openRace(byId("input").value.trim());
byId("colour").onchange = show;
byId("system").oninput = () => {
  chat.system = byId("system").value;
  save();
};
byId("key").onchange = () => {
  showError("");
  connect();
};
document.addEventListener("input", keepFields);
document.onvisibilitychange = () => writing && save();
window.onfocus = () => showList().catch(report("The chats cannot be listed"));

for (const [id, value] of Object.entries(JSON.parse(sessionStorage.getItem(KEPT_NAME)) ?? {})) byId(id)[KEPT[id]] = value;
byId("key-label").hidden = !byId("key").value;
connect();
reopen(location.hash.slice(1)).then(showList);
