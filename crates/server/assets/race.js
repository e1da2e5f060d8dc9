// One prompt with and without speculation. They take turns, since together they would share their passes.

import { settings, stream } from "./api.js";
import { TEXTS, extend, newId, newReply } from "./chat.js";
import { byId, make, throttled } from "./dom.js";
import { showSources } from "./log.js";

const USUAL_PROMPT = "Write a Python function that merges two sorted lists.";
const USUAL_TOKENS = 256;
let controller;

// Returns the reply's ids, and the milliseconds from its first token to its last.
async function run(lane, request, signal) {
  const [reply, views] = [newReply(), TEXTS.map(() => make("div"))];
  const draw = throttled(() => TEXTS.forEach((key, index) => showSources(views[index], reply, key)));
  lane.querySelector("pre").replaceChildren(...views);
  for await (const { choices: [choice], timings, speculation } of stream(request, newId(), signal)) {
    extend(reply, choice);
    draw();
    if (!timings) continue;
    // The drafters still follow a plain reply, which a server without them would not pay for.
    const time = request.speculate === false ? speculation.steps * speculation.verify_ms : timings.predicted_ms;
    const rate = time && (1000 * (timings.predicted_n - 1)) / time;
    lane.querySelector("small").textContent = `${(time / 1000).toFixed(2)} s, ${rate.toFixed(0)} tokens/s`;
    return { ids: choice.token_ids, time };
  }
}

function verdict(fast, plain) {
  if (fast.ids.join() !== plain.ids.join()) return "The two replies differ, which is a bug in blockdraft.";
  const same = `Both wrote the same text, token for token: ${fast.ids.length} tokens.`;
  return fast.ids.length < 2 ? same : `${same} Speculation was ${(plain.time / fast.time).toFixed(2)} times as fast.`;
}

async function start() {
  const { signal } = (controller = new AbortController());
  const messages = [{ role: "user", content: byId("race-prompt").value }];
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  const request = { max_tokens: USUAL_TOKENS, ...settings(), messages, seed, return_token_ids: true };
  byId("race").querySelectorAll("pre, small").forEach((view) => view.replaceChildren());
  byId("race-start").disabled = true;
  byId("verdict").textContent = "Running…";
  try {
    const fast = await run(byId("fast"), request, signal);
    const plain = await run(byId("plain"), { ...request, speculate: false }, signal);
    byId("verdict").textContent = verdict(fast, plain);
  } catch (error) {
    byId("verdict").textContent = signal.aborted ? "" : error.message;
  }
  byId("race-start").disabled = false;
}

export function openRace(prompt) {
  byId("race-prompt").value = prompt || byId("race-prompt").value || USUAL_PROMPT;
  byId("race").showModal();
}

byId("race-start").onclick = start;
byId("race-close").onclick = () => byId("race").close();
byId("race").onclose = () => controller?.abort();
