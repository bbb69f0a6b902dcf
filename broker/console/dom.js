// Builds and updates elements. Strings only ever become text nodes and attribute values, never markup.

/** @typedef {Record<string, string | number | boolean | null | undefined | (() => void) | Record<string, string>>} Props */

/**
 * Spells out the invisible characters that could reorder or hide a name.
 * @param {string} text
 */
const visible = (text) =>
  text.replace(/[\p{Bidi_Control}\p{Cc}\u200b\ufeff]/gu, (letter) => `\\u{${letter.codePointAt(0)?.toString(16)}}`);

/**
 * @param {Child} child
 * @returns {Node[]}
 */
function nodesOf(child) {
  if (Array.isArray(child)) return child.flatMap(nodesOf);
  if (typeof child === "string") return [document.createTextNode(visible(child))];
  return child ? [child] : [];
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Props | string} props Attributes, `style` and `onclick`; or only the class.
 * @param {Child[]} children
 */
export function h(tag, props = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(typeof props === "string" ? { class: props } : props)) {
    if (typeof value === "function") element.onclick = value;
    else if (value && typeof value === "object") Object.assign(element.style, value);
    else if (value || value === 0) element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...nodesOf(children));
  return element;
}

/**
 * Gives `parent` these children by changing only what differs, so focus, selection and scrolling stay.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function patch(parent, ...children) {
  const key = parent.contains(document.activeElement) && document.activeElement?.getAttribute("data-key");
  merge(parent, nodesOf(children));
  if (key && document.activeElement?.getAttribute("data-key") !== key) {
    const moved = parent.querySelector(`[data-key="${CSS.escape(key)}"]`);
    if (moved instanceof HTMLElement) moved.focus({ preventScroll: true });
  }
}

/**
 * @param {Element} parent
 * @param {Node[]} wanted
 */
function merge(parent, wanted) {
  const present = [...parent.childNodes];
  for (const [index, next] of wanted.entries()) {
    const old = present[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else if (old instanceof HTMLElement && next instanceof HTMLElement) update(old, next);
    else if (old.nodeValue !== next.nodeValue) old.nodeValue = next.nodeValue;
  }
  for (const extra of present.slice(wanted.length)) extra.remove();
}

/**
 * @param {HTMLElement} old
 * @param {HTMLElement} next
 */
function update(old, next) {
  for (const name of new Set([...old.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    // The content security policy forbids the attribute, and allows the property.
    if (name === "style") old.style.cssText = next.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  old.onclick = next.onclick;
  merge(old, [...next.childNodes]);
}

/**
 * @param {Child} title
 * @param {Child} tools
 * @param {Child[]} body
 */
export const card = (title, tools, ...body) => h("section", "card", h("header", {}, h("h2", {}, title), tools), body);

/**
 * @param {"good" | "warn" | "bad" | "plain"} tone
 * @param {Child[]} words
 */
export const notice = (tone, ...words) => h("p", `notice ${tone}`, words);

/**
 * @param {"good" | "warn" | "bad" | "plain"} tone
 * @param {string} word
 */
export const badge = (tone, word) => h("span", `badge ${tone}`, word);

/**
 * @param {string} title
 * @param {Child[]} help
 */
export const empty = (title, ...help) => h("div", "empty", h("strong", {}, title), help);

/**
 * @param {[title: string, kind?: string][]} columns The kind is a class for each of its cells.
 * @param {Child[][]} rows
 */
export function table(columns, rows) {
  const head = columns.map(([title, kind]) => h("th", { scope: "col", class: kind }, title));
  const cells = (/** @type {Child[]} */ row) => row.map((cell, at) => h("td", columns[at]?.[1] ?? {}, cell));
  const body = rows.map((row) => h("tr", {}, cells(row)));
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
}

/**
 * A row of buttons of which one is pressed.
 * @param {string} label
 * @param {Record<string, string>} options
 * @param {string} chosen
 * @param {(value: string) => void} choose
 */
export function choices(label, options, chosen, choose) {
  const buttons = Object.entries(options).map(([value, words]) =>
    h("button", { type: "button", "aria-pressed": String(value === chosen), onclick: () => choose(value) }, words),
  );
  return h("div", { class: "choices", role: "group", "aria-label": label }, buttons);
}

/**
 * @param {number} fraction
 */
export const percent = (fraction) => `${(Math.min(Math.max(fraction, 0), 1) * 100).toFixed(3)}%`;

/** @type {(tone: string, value: number, most: number, words: string) => Child} */
export const meter = (tone, value, most, words) =>
  h(
    "div",
    "meter",
    h("span", value > 0 ? {} : "muted", words),
    value > 0 && h("span", "groove", h("i", { class: tone, style: { width: percent(value / most) } })),
  );

/** @type {(title: string, figure: string, aside: Child) => Child} */
export const tile = (title, figure, aside) =>
  h("div", "card", h("dt", {}, title), h("dd", "figure", figure), h("dd", "muted", aside));

/**
 * @param {string} words
 * @param {() => void} onclick
 * @param {string} [subject] Tells it from the same button in other rows.
 */
export const button = (words, onclick, subject) =>
  h("button", { type: "button", "aria-label": subject && `${words} ${subject}`, "data-key": subject, onclick }, words);

/** @type {(label: string, name: string, props: Props) => Child} */
export const textField = (label, name, props) =>
  h("label", "field", label, h("input", { name, autocomplete: "off", spellcheck: "false", ...props }));

/** @type {(data: FormData, name: string) => string} */
export const entered = (data, name) => String(data.get(name) ?? "").trim();

/** @type {(name: string, text: string, until: AbortSignal) => void} */
export function saveJson(name, text, until) {
  const href = URL.createObjectURL(new Blob([text, "\n"], { type: "application/json" }));
  h("a", { href, download: name }).click();
  until.addEventListener("abort", () => URL.revokeObjectURL(href));
}
