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
      // The user decides whether a `details` element is open.
      const stale = old.getAttributeNames().filter((name) => name !== "open" && !node.hasAttribute(name));
      stale.forEach((name) => old.removeAttribute(name));
      for (const { name, value } of node.attributes)
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      refresh(old, ...node.childNodes);
    } else old.replaceWith(node);
  });
}

/**
 * @param {string} text
 * @param {() => unknown} onClick
 */
export function button(text, onClick) {
  const element = html("button", { type: "button" }, text);
  element.addEventListener("click", onClick);
  return element;
}

/**
 * @param {string} label
 * @param {() => unknown} onInput
 */
export function searchBox(label, onInput) {
  const input = html("input", { type: "search", autocapitalize: "off", spellcheck: "false" });
  input.addEventListener("input", onInput);
  return {
    element: html("div", { class: "fields" }, html("label", { class: "wide" }, label, input)),
    /** Whether the text has what was typed, in any letter case. */
    finds: (/** @type {string} */ text) => text.toLowerCase().includes(input.value.trim().toLowerCase()),
  };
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
