// Markdown as elements. The libraries only parse: their HTML is never used.

import { copyButton, make } from "./dom.js";
import highlighter from "./vendor/highlight.js";
import markdownIt from "./vendor/markdown-it.js";

// Highlighting longer code would hold up the page.
const MOST_HIGHLIGHTED = 50_000;
const parser = markdownIt({ html: false, breaks: true });

const coloured = (node) =>
  typeof node === "string" ? node : fill(make("span", { className: node.scope?.split(".")[0] ?? "" }), node.children.map(coloured));

// There may be too many to spread into a call.
function fill(element, children) {
  children.forEach((child) => element.append(child));
  return element;
}

function codeBlock({ content, info }) {
  const [text, language] = [content.replace(/\n$/, ""), info.trim().split(/\s/)[0]];
  const isKnown = text.length <= MOST_HIGHLIGHTED && highlighter.getLanguage(language);
  const code = isKnown ? coloured(highlighter.highlight(text, { language })._emitter.rootNode) : text;
  const bar = make("div", {}, make("span", {}, language), copyButton(text));
  return make("div", { className: "code" }, bar, make("pre", {}, make("code", {}, code)));
}

function link(address, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return make("span", {}, ...children);
  return make("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

function opened(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  // The paragraphs of a tight list are hidden.
  const element = make(token.hidden ? "span" : token.tag);
  if (token.attrGet("start") !== null) element.start = Number(token.attrGet("start"));
  if (token.attrGet("style")) element.style.textAlign = token.attrGet("style").replace("text-align:", "");
  return element;
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return make("code", {}, token.content);
    case "hr":
    case "softbreak":
    case "hardbreak":
      return make(token.tag);
    // Loading one would tell its server what the model was asked.
    case "image":
      return link(token.attrGet("src"), token.content || "image");
    default:
      return token.content;
  }
}

function build(tokens) {
  const open = [document.createDocumentFragment()];
  for (const token of tokens) {
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(open.at(-1).appendChild(opened(token)));
    else open.at(-1).append(leaf(token));
  }
  return open[0];
}

// What each of a view's blocks was built from.
const sources = new WeakMap();

// Blocks that have not changed stay, so a growing reply keeps its selection and is highlighted once.
export function showMarkdown(view, text) {
  const blocks = [];
  for (const token of parser.parse(text, {})) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  const keys = blocks.map((tokens) => tokens.map(({ tag, content, info }) => `${tag} ${info} ${content}`).join("\0"));
  let kept = 0;
  while (kept < keys.length && kept < view.childNodes.length && sources.get(view.childNodes[kept]) === keys[kept]) kept++;
  while (view.childNodes.length > kept) view.lastChild.remove();
  for (; kept < keys.length; kept++) {
    view.append(build(blocks[kept]));
    sources.set(view.lastChild, keys[kept]);
  }
}
