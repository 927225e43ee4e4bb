// Everything on the page is built here, from elements and text nodes. Nothing parses HTML.

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => void)>} Attributes */

/** Characters that are invisible, or reorder the text around them. */
const DECEPTIVE = /(?![\t\n]|\r\n)[\p{Cc}\p{Bidi_Control}]/gu;

/** @param {string} text */
export function harmless(text) {
  return text.replace(DECEPTIVE, (c) => `\\u{${c.charCodeAt(0).toString(16)}}`);
}

/** @param {Element} element @param {Child[]} children */
export function fill(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children) {
    if (child) fragment.append(typeof child === "string" ? harmless(child) : child);
  }
  element.replaceChildren(fragment);
}

/**
 * Like `fill`, but it keeps what has not changed, so that polling moves neither focus nor selection.
 * Elements that look the same must behave the same.
 * @param {Element} element @param {Child[]} children
 */
export function update(element, ...children) {
  const wanted = document.createElement("div");
  fill(wanted, ...children);
  morph(element, wanted);
}

/** @param {Element} element @param {Element} wanted */
function morph(element, wanted) {
  const [old, fresh] = [[...element.childNodes], [...wanted.childNodes]];
  fresh.forEach((node, index) => {
    const there = old[index];
    if (!there) element.append(node);
    else if (there instanceof Element && node instanceof Element && isSame(there, node)) {
      // Whether it is open is for the reader to say.
      if (there instanceof HTMLDetailsElement) node.toggleAttribute("open", there.open);
      for (const { name } of [...there.attributes]) {
        if (!node.hasAttribute(name)) there.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) set(there, name, value);
      morph(there, node);
    } else if (!there.isEqualNode(node)) there.replaceWith(node);
  });
  for (const node of old.slice(fresh.length)) node.remove();
}

/** @param {Element} a @param {Element} b */
function isSame(a, b) {
  return a.tagName === b.tagName && a.getAttribute("href") === b.getAttribute("href");
}

/** @param {Element} element @param {string} name @param {string} value */
function set(element, name, value) {
  if (element.getAttribute(name) === value) return;
  // The content security policy refuses a style attribute, but not the object model.
  if (name === "style") /** @type {HTMLElement} */ (element).style.cssText = value;
  else element.setAttribute(name, value);
}

/**
 * @template {Element} E
 * @param {E} element @param {string | Attributes} attributes @param {Child[]} children
 */
function build(element, attributes, children) {
  const all = typeof attributes === "string" ? { class: attributes || undefined } : attributes;
  for (const [name, value] of Object.entries(all)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== undefined) set(element, name, String(value));
  }
  if (children.length > 0) fill(element, ...children);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {string | Attributes} attributes classes, or attributes and listeners
 * @param {Child[]} children
 */
export function h(tag, attributes = "", ...children) {
  return build(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function svg(tag, attributes, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
export function field(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
}

/** A sign whose shape, as well as its colour, tells the state. @param {string} state */
export function mark(state) {
  return h("span", { class: `mark ${state}`, role: "img", "aria-label": state });
}

/** The characters of one text that are shown before a click: laying out megabytes takes seconds. */
export const SHOWN = 50_000;

/** Text as it is, and any other value as JSON. @param {unknown} value */
export function block(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  const pre = h("pre", typeof value === "string" ? "prose" : "", text.slice(0, SHOWN));
  if (text.length > SHOWN) {
    const label = `Show all ${text.length.toLocaleString("en")} characters`;
    pre.append("\n", h("button", { type: "button", click: () => fill(pre, text) }, label));
  }
  return pre;
}

let toastTimer = 0;

/** @param {string} text */
export function toast(text) {
  fill(byId("toast"), text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(byId("toast")), 5000);
}
