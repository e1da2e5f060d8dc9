// Calls to the server, whose failures say what went wrong.

import { byId } from "./dom.js";

async function call(route, options = {}) {
  const key = byId("key").value.trim();
  const wrongKey = new Error(key ? "That API key is wrong: the server refused it." : "Enter this server's API key.");
  // No header can hold other characters, so no key has them.
  if (/[^!-~]/.test(key)) throw wrongKey;
  const headers = { "content-type": "application/json", ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers }).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw new Error(`The server at ${location.host} cannot be reached. Is blockdraft serve still running?`);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("key-label").hidden = false;
    throw wrongKey;
  }
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `The server answered ${response.status}.`);
}

export async function describeModel() {
  return (await (await call("v1/models")).json()).data[0];
}

// Yields the chunks of a reply. A balancer can keep a conversation on one replica by its `id`.
export async function* stream(request, id, signal) {
  const stream_options = { include_progress: true, include_prompt_progress: true, include_sources: true };
  const body = JSON.stringify({ ...request, stream: true, stream_options });
  const response = await call("v1/chat/completions", { method: "POST", body, signal, headers: { "x-conversation-id": id } });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new Error(`The server at ${location.host} stopped, or the connection broke, before the reply ended.`);
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
    // A fast stream would otherwise starve clicks.
    await new Promise((resume) => setTimeout(resume, 16));
  }
}

// Those that the user has set.
export function settings() {
  const fields = Object.entries({ temperature: byId("temperature"), max_tokens: byId("limit") });
  return Object.fromEntries(fields.filter(([, field]) => field.value).map(([name, field]) => [name, field.valueAsNumber]));
}
