// Showing a conversation's messages, with their buttons.

import { TEXTS, pathTo, versionsOf } from "./chat.js";
import { button, byId, copyButton, make } from "./dom.js";
import { showMarkdown } from "./markdown.js";

const CUTS = { length: "Cut at the token limit.", stopped: "Stopped.", interrupted: "Cut off." };

export function showSources(view, reply, key) {
  let end = 0;
  view.replaceChildren();
  for (const [length, source] of reply.runs[key]) {
    view.append(make("span", { className: source }, reply[key].slice(end, (end += length))));
  }
}

function showReply(article, reply) {
  const isColoured = byId("colour").checked;
  const [reasoning, answer] = article.children;
  answer.classList.toggle("raw", isColoured);
  if (isColoured) return TEXTS.forEach((key, index) => showSources(article.children[index], reply, key));
  reasoning.textContent = reply.reasoning_content;
  showMarkdown(answer, reply.content);
}

function switcher(chat, index, actions) {
  const versions = versionsOf(chat, index);
  const place = versions.indexOf(index);
  const step = (label, ariaLabel, to) =>
    button(label, () => actions.switchTo(to), { ariaLabel, className: "repeats", disabled: to === undefined });
  const both = [step("‹", "Earlier version", versions[place - 1]), step("›", "Later version", versions[place + 1])];
  return versions.length > 1 ? [both[0], `${place + 1}/${versions.length}`, both[1]] : [];
}

function startEditing(article, message, send) {
  const [shown, field] = [[...article.children], make("textarea", { value: message.content, rows: 3, ariaLabel: "Edited message" })];
  const cancel = button("Cancel", () => article.replaceChildren(...shown));
  const again = button("Send again", () => send(field.value));
  article.replaceChildren(field, make("div", { className: "row" }, cancel, again));
  field.focus();
}

function articleOf(chat, index, actions) {
  const [message, article] = [chat.messages[index], make("article")];
  const tools = make("div", { className: "tools" }, copyButton(message.content));
  if (message.role === "user") {
    const images = (message.images ?? []).map((src) => make("div", {}, make("img", { src, alt: "An attached image" })));
    article.append(make("div", { className: "user" }, ...images, message.content));
    tools.append(button("Edit", () => startEditing(article, message, (text) => actions.edit(index, text))));
  } else {
    article.append(make("div", { className: "reasoning" }), make("div", { className: "assistant" }));
    showReply(article, message);
    tools.append(button("Retry", () => actions.retry(index)));
  }
  tools.append(...switcher(chat, index, actions));
  if (message.cut) tools.append(make("span", { className: "cut" }, CUTS[message.cut]));
  if (message.cut && index === chat.leaf) tools.append(button("Continue", actions.resume, { className: "continue" }));
  article.append(tools);
  return article;
}

function keepingTheEnd(change) {
  const log = byId("log");
  const [isAtEnd, top] = [log.scrollHeight - log.scrollTop - log.clientHeight < 40, log.scrollTop];
  change(log);
  log.scrollTop = isAtEnd ? log.scrollHeight : top;
}

// While a reply is written, no message has its buttons.
export function showChat(chat, actions, isWriting) {
  keepingTheEnd((log) => {
    log.replaceChildren(...pathTo(chat, chat.leaf).map((index) => articleOf(chat, index, actions)));
    log.querySelectorAll(".tools").forEach((tools) => (tools.style.visibility = isWriting ? "hidden" : ""));
  });
}

export function showGrowth(reply) {
  keepingTheEnd((log) => showReply(log.lastChild, reply));
}

// With no progress, it is only known that the server has the prompt.
export function showReading(isReading, progress) {
  const [bar, label] = byId("reading").children;
  byId("reading").hidden = !isReading;
  if (progress) Object.assign(bar, { max: progress.total, value: progress.read });
  else bar.removeAttribute("value");
  label.textContent = `Reading the prompt${progress ? `: ${progress.read} of ${progress.total} tokens` : "…"}`;
}
