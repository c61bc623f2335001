// What the other scripts share. All run in one scope, in the order that index.html lists them.
"use strict";

const byId = (id) => document.getElementById(id);

/** Makes an element from "tag.class". Strings become text nodes, and false children are skipped. */
function element(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.className = classes.join(" ");
  made.append(...children.filter(Boolean));
  return made;
}

/** A term and its value, for a description list. */
const fact = (term, value) => element("div", element("dt", term), element("dd", value));

/** Leaves equal text alone, since a screen reader reads a live region again at every write. */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const announce = (text) => byId("announcer").replaceChildren(text);
const count = (number) => Math.round(number).toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

/** On a narrow screen, one panel shows at a time. */
function showPanel(name) {
  document.body.dataset.view = name;
  for (const button of document.querySelectorAll("nav button")) {
    button.setAttribute("aria-pressed", button.value === name);
  }
}

for (const button of document.querySelectorAll("nav button")) {
  button.addEventListener("click", () => showPanel(button.value));
}
