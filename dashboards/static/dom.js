// Elements, the theme and the tooltip. Text only ever enters the page as a text node.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function color(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

export function fontFamily() {
  return getComputedStyle(document.body).fontFamily;
}

/** Reads or writes the reader's choice. A browser may forbid storage, above all to a local file. */
function storedTheme(choice) {
  try {
    if (choice) localStorage.setItem("overlaptrace-theme", choice);
    return localStorage.getItem("overlaptrace-theme");
  } catch {
    return null;
  }
}

/** Follows the system until the reader chooses. Drawings listen for "theme" on the document. */
export function setUpTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const button = document.getElementById("theme");
  const root = document.documentElement;
  const apply = (dark) => {
    root.dataset.theme = dark ? "dark" : "light";
    button.textContent = dark ? "Light theme" : "Dark theme";
    document.dispatchEvent(new Event("theme"));
  };
  const follow = () => apply(storedTheme() ? storedTheme() === "dark" : system.matches);
  follow();
  system.addEventListener("change", follow);
  button.addEventListener("click", () => {
    apply(root.dataset.theme !== "dark");
    storedTheme(root.dataset.theme);
  });
}

/** The button says how it went. Pages served without HTTPS have only the older way to copy. */
export async function copyText(text, button) {
  let isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  if (!isCopied) {
    const field = document.body.appendChild(element("textarea", { value: text, className: "offstage" }));
    field.select();
    isCopied = document.execCommand("copy");
    field.remove();
    button.focus();
  }
  button.dataset.title ??= button.textContent;
  button.textContent = isCopied ? "Copied" : "The browser refused";
  setTimeout(() => (button.textContent = button.dataset.title), 2000);
}

// A scroll is reported a frame late, so a tooltip that was shown since then is not stale.
let tooltipScroll = 0;
addEventListener("scroll", () => scrollY !== tooltipScroll && hideTooltip());

/** `facts` are [name, value] pairs; those without a value are left out. */
export function showTooltip(pointer, { title, facts, footer }) {
  const tooltip = document.getElementById("tooltip");
  const pairs = facts
    .filter(([, value]) => value)
    .flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  tooltip.replaceChildren(element("b", {}, title), element("dl", {}, ...pairs));
  if (footer) tooltip.append(element("p", {}, footer));
  Object.assign(tooltip.style, { left: 0, top: 0 });
  tooltip.hidden = false;
  tooltipScroll = scrollY;
  const place = (at, length, room) =>
    `${at + length + 30 < room ? at + 14 : Math.max(at - length - 14, 4)}px`;
  const { offsetWidth, offsetHeight } = tooltip;
  tooltip.style.left = place(pointer.clientX, offsetWidth, innerWidth);
  tooltip.style.top = place(pointer.clientY, offsetHeight, innerHeight);
}

export function hideTooltip() {
  document.getElementById("tooltip").hidden = true;
}
