// The conversations that the browser keeps. A small entry for each lists it without reading its images.

import { VERSION, newId } from "./chat.js";

const STORES = ["chats", "entries"];
let opened;

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error ?? new Error("the browser refused"));
  });

function open() {
  const request = indexedDB.open("blockdraft");
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name, { keyPath: "id" }));
  return settled(request);
}

// Transactions run in the order in which they are asked for.
async function transact(mode, work) {
  const transaction = (await (opened ??= open())).transaction(STORES, mode);
  const [result] = await Promise.all([work(...STORES.map((name) => transaction.objectStore(name))), settled(transaction)]);
  return result;
}

export async function list() {
  const entries = await transact("readonly", (_, entries) => settled(entries.getAll()));
  return entries.sort((one, other) => other.saved - one.saved);
}

export async function load(id) {
  const chat = await transact("readonly", (chats) => settled(chats.get(id)));
  if (chat && chat.version !== VERSION) throw new Error("That chat was saved by a newer blockdraft, and is left as it is.");
  return chat;
}

// If another tab has saved this chat meanwhile, ours gets a new id, so that both are kept.
export const save = (chat) =>
  transact("readwrite", async (chats, entries) => {
    const stored = await settled(entries.get(chat.id));
    if (stored && stored.revision !== chat.revision) chat.id = newId();
    if (chat.messages.length === 0) return [chats, entries].forEach((store) => store.delete(chat.id));
    const { id, revision } = Object.assign(chat, { revision: newId() });
    const title = chat.messages[0].content.trim().slice(0, 80) || "An image";
    chats.put(chat);
    entries.put({ version: VERSION, id, revision, title, saved: Date.now() });
  });

export const remove = (id) => transact("readwrite", (...stores) => stores.forEach((store) => store.delete(id)));
