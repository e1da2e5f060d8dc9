// A conversation, as it is stored. Its messages form a tree, so an edit or a retry loses nothing.
//
// Each has the index of its `parent`, or -1. Those from the root to the `leaf` are shown and sent. A reply has
// `runs` of [length, source] for each of its texts, and a `cut` that says why it has not ended.

export const VERSION = 1;
export const TEXTS = ["reasoning_content", "content"];

export const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export const newChat = (system) => ({ version: VERSION, id: newId(), revision: 0, system, messages: [], leaf: -1 });

export const newReply = () => ({
  role: "assistant",
  reasoning_content: "",
  content: "",
  runs: { reasoning_content: [], content: [] },
  cut: "interrupted",
});

export function pathTo(chat, index) {
  const path = [];
  for (; index >= 0; index = chat.messages[index].parent) path.push(index);
  return path.reverse();
}

export function add(chat, parent, message) {
  chat.leaf = chat.messages.push({ ...message, parent }) - 1;
  return chat.messages[chat.leaf];
}

export const versionsOf = (chat, index) =>
  [...chat.messages.keys()].filter((other) => chat.messages[other].parent === chat.messages[index].parent);

// The end of the newest branch through a message.
export function newestBelow(chat, index) {
  const child = chat.messages.findLastIndex((message) => message.parent === index);
  return child < 0 ? index : newestBelow(chat, child);
}

// Adds a chunk's text to a reply.
export function extend(reply, { delta = {}, source = "target" } = {}) {
  for (const key of TEXTS.filter((key) => delta[key])) {
    const runs = reply.runs[key];
    if (runs.at(-1)?.[1] !== source) runs.push([0, source]);
    runs.at(-1)[0] += delta[key].length;
    reply[key] += delta[key];
  }
}

// The messages up to one, as the API takes them.
export function history(chat, index) {
  const messages = pathTo(chat, index).map((own) => {
    const { role, content, reasoning_content, images = [] } = chat.messages[own];
    const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
    return { role, reasoning_content, content: images.length ? parts : content };
  });
  return chat.system.trim() ? [{ role: "system", content: chat.system }, ...messages] : messages;
}
