// Building the page. Every string reaches it as a text node, so none is ever markup.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const button = (label, onclick, properties = {}) => make("button", { type: "button", onclick, ...properties }, label);

export function showError(message) {
  Object.assign(byId("error"), { textContent: message, hidden: !message });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that is served over plain HTTP to another machine has no such API.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  if (!document.execCommand("copy")) throw new Error("refused");
}

export function copyButton(text) {
  const element = button("Copy", async () => {
    element.textContent = await copy(text).then(() => "Copied", () => "Not copied");
    setTimeout(() => (element.textContent = "Copy"), 1500);
  });
  return element;
}

// The first click of two may put another button under the second, so only the first counts.
export function ignoreSecondClicks() {
  let lastTap = -Infinity;
  const check = (event) => {
    const isTap = event.pointerType === "touch";
    const isSecond = event.detail > 1 || (isTap && event.timeStamp - lastTap < 400);
    if (isTap) lastTap = event.timeStamp;
    if (isSecond && event.target.closest("button:not(.repeats)")) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  document.addEventListener("click", check, true);
}

// Returns a function that has `draw` run soon. Drawing a long reply then takes at most a fifth of the time.
export function throttled(draw) {
  let [timer, wait] = [0, 0];
  return () => {
    timer ||= setTimeout(() => {
      const started = performance.now();
      timer = 0;
      draw();
      wait = Math.max(30, 4 * (performance.now() - started));
    }, wait);
  };
}
