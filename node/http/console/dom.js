// Making and refreshing elements. Text only ever becomes text nodes and attribute values, never markup.

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | undefined>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, String(value));
  }
  for (const child of children) if (child) element.append(child);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Gives an element these children, and keeps what it can of those that it has, so that focus and selection stay.
 * @param {Element} element
 * @param {Child[]} children
 */
export function refresh(element, ...children) {
  const nodes = children.flatMap((child) => (child ? [typeof child === "string" ? new Text(child) : child] : []));
  const kept = [...element.childNodes];
  kept.slice(nodes.length).forEach((old) => old.remove());
  nodes.forEach((node, at) => {
    const old = kept[at];
    if (!old) element.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Element && node instanceof Element && old.tagName === node.tagName) {
      old.getAttributeNames().forEach((name) => node.hasAttribute(name) || old.removeAttribute(name));
      for (const { name, value } of node.attributes)
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      refresh(old, ...node.childNodes);
    } else old.replaceWith(node);
  });
}

/**
 * @template R
 * @typedef {[heading: string, cell: (row: R) => Child, kind?: "number" | "prose" | "prose code"]} Column
 */

/**
 * Shows the first `most` rows, and says how many more there are.
 * @template R
 * @param {string} label
 * @param {Column<R>[]} columns
 * @param {R[]} rows
 * @param {string} ifEmpty
 */
export function table(label, columns, rows, ifEmpty, most = 200) {
  if (rows.length === 0) return html("p", { class: "faint" }, ifEmpty);
  const head = html(
    "tr",
    {},
    ...columns.map(([heading, , kind]) => html("th", { scope: "col", class: kind?.split(" ")[0] }, heading)),
  );
  const line = (/** @type {R} */ row) =>
    html(
      "tr",
      {},
      ...columns.map(([heading, cell, kind]) => html("td", { class: kind, "data-heading": heading }, cell(row))),
    );
  return html(
    "div",
    { class: "scroll", role: "region", tabindex: 0, "aria-label": label },
    html("table", {}, html("thead", {}, head), html("tbody", {}, ...rows.slice(0, most).map(line))),
    rows.length > most && html("p", { class: "faint" }, `${rows.length - most} more are not shown; narrow the search.`),
  );
}

/**
 * @param {string} tone
 * @param {string} text
 */
export function toned(tone, text) {
  return html("span", { class: tone }, text);
}

/**
 * A link to a page of the console.
 * @param {string} page
 * @param {Record<string, string>} parameters
 * @param {string} text
 */
export function link(page, parameters, text) {
  return html("a", { href: `#${page}?${new URLSearchParams(parameters)}` }, text);
}

/**
 * @param {string} title
 * @param {string} figure
 * @param {string} tone
 * @param {string} detail
 */
export function tile(title, figure, tone, detail) {
  return html(
    "section",
    { class: "card tile" },
    html("h2", {}, title),
    html("strong", { class: tone }, figure),
    html("p", {}, detail),
  );
}

/**
 * A form of text fields, which puts them in the page's address.
 * @param {string} page
 * @param {URLSearchParams} parameters
 * @param {[name: string, label: string, example: string][]} fields
 * @param {string} action
 */
export function addressForm(page, parameters, fields, action) {
  const inputs = fields.map(([name, label, placeholder]) => {
    const attributes = {
      name,
      placeholder,
      value: parameters.get(name) ?? "",
      autocapitalize: "off",
      spellcheck: "false",
    };
    return html("label", { class: "wide" }, label, html("input", attributes));
  });
  const form = html("form", { class: "fields" }, ...inputs, html("button", {}, action));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const address = `#${page}?${new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, String(value).trim()]))}`;
    if (location.hash === address) dispatchEvent(new HashChangeEvent("hashchange"));
    else location.hash = address;
  });
  return form;
}
