// DOM helpers. User-supplied text is only ever inserted as text nodes and properties, never as markup.
export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child != null));
  return node;
}

export function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const createRow = (...cells) => createElement("tr", {}, ...cells);
export const createHeaderCell = (text, className = "") => createElement("th", { className }, text);
export const createCell = (content, className = "") => createElement("td", { className }, content);
export const createLinkButton = (text, onclick) =>
  createElement("button", { type: "button", className: "link", onclick }, text);

// Each option's value is its index in `names`.
export const createOptions = (names) => names.map((name, index) => new Option(name, index));

export function downloadFile(fileName, text, mimeType) {
  const href = URL.createObjectURL(new Blob([text], { type: mimeType }));
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Phones hide scroll bars, so show a hint while the table in `container` overflows it.
export function addScrollHint(container) {
  const hint = createElement("p", { className: "scroll-hint", hidden: true }, "Scroll sideways for more columns →");
  const observer = new ResizeObserver(() =>
    requestAnimationFrame(() => (hint.hidden = container.scrollWidth <= container.clientWidth + 1)),
  );
  container.before(hint);
  for (const node of [container, container.firstElementChild]) observer.observe(node);
}
