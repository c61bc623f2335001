// Cuts an answer's text at its tokens, colours them, and shows a token's alternatives.
"use strict";

/** A token below the nth of these probabilities gets the class `pn`. */
const COLOUR_STEPS = [0.05, 0.2, 0.5, 0.8];
const tokenOfSpan = new WeakMap();

/**
 * Finds the tokens behind each piece of text. The two do not arrive aligned: the server holds text
 * back while it may begin a marker, and leaves markers such as <think> out.
 */
class TokenAligner {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  /** The tokens that no text has claimed yet, and their spelling. */
  #pending = [];
  #spelling = "";

  add(token) {
    const text = this.#decoder.decode(Uint8Array.from(token.bytes), { stream: true });
    if (text) this.#pending.push({ token, text });
    this.#spelling += text;
  }

  /** Nodes whose text is exactly `text`. Text that no tokens spell stays plain. */
  nodes(text) {
    let start = this.#spelling.indexOf(text);
    const insideMarker = () => /<[^>]*$|\[[^\]]*$/.test(this.#spelling.slice(0, start));
    while (start > 0 && insideMarker()) start = this.#spelling.indexOf(text, start + 1);
    if (start < 0) return [text];
    this.#take(start);
    return this.#take(text.length).map(tokenSpan);
  }

  #take(length) {
    this.#spelling = this.#spelling.slice(length);
    const taken = [];
    while (length > 0) {
      const first = this.#pending[0];
      const text = first.text.slice(0, length);
      taken.push({ token: first.token, text });
      length -= text.length;
      first.text = first.text.slice(text.length);
      if (!first.text) this.#pending.shift();
    }
    return taken;
  }
}

function tokenSpan({ token, text }) {
  const step = COLOUR_STEPS.findIndex((limit) => Math.exp(token.logprob) < limit);
  const span = element(step < 0 ? "span.token" : `span.token.p${step}`, text);
  tokenOfSpan.set(span, token);
  return span;
}

const inspector = {
  box: byId("inspector"),
  span: null,

  show(span) {
    this.hide();
    const token = tokenOfSpan.get(span);
    if (!token) return;
    this.span = span;
    span.classList.add("inspected");
    const isChosen = (other) => String(other.bytes) === String(token.bytes);
    const rows = [...token.top_logprobs, ...(token.top_logprobs.some(isChosen) ? [] : [token])];
    this.box.replaceChildren(
      ...rows.map((each) => {
        const row = element(isChosen(each) ? "div.chosen" : "div");
        row.append(element("code", JSON.stringify(each.token)), chance(each));
        row.style.setProperty("--share", percent(Math.exp(each.logprob)));
        return row;
      }),
      element("p.hint", `id ${token.id}, logprob ${token.logprob.toPrecision(7)}`),
    );
    this.box.hidden = false;
    const { left, top, bottom } = span.getBoundingClientRect();
    const { offsetWidth: width, offsetHeight: height } = this.box;
    const fitsBelow = bottom + height + 12 < innerHeight;
    this.box.style.left = `${Math.max(8, Math.min(left, innerWidth - width - 8))}px`;
    this.box.style.top = `${fitsBelow ? bottom + 6 : top - height - 6}px`;
  },

  hide() {
    this.span?.classList.remove("inspected");
    this.span = null;
    this.box.hidden = true;
  },

  /** Moves through the tokens of `text` by a key, and reads the token out. */
  step(text, key) {
    const spans = [...text.querySelectorAll(".token")];
    const at = spans.indexOf(this.span);
    const moves = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: spans.length - 1 };
    const span = spans[moves[key]];
    if (!span) return false;
    span.scrollIntoView({ block: "nearest" });
    this.show(span);
    const token = tokenOfSpan.get(span);
    const spoken = (each) => `${JSON.stringify(each.token)} ${chance(each)}`;
    announce(`${spoken(token)}. Likeliest: ${token.top_logprobs.map(spoken).join(", ")}.`);
    return true;
  },
};

const chance = (token) => percent(Math.exp(token.logprob), 1);

/** A block of the model's text, whose tokens can be inspected by pointer or by keyboard. */
function tokenText(label) {
  const text = element("div.text");
  Object.assign(text, { tabIndex: 0, dir: "auto", role: "group", ariaLabel: label });
  text.setAttribute("aria-describedby", "token-hint");
  text.addEventListener("pointerover", (event) => inspector.show(event.target));
  text.addEventListener("mouseleave", () => inspector.hide());
  text.addEventListener("blur", () => inspector.hide());
  text.addEventListener("keydown", (event) => {
    if (event.key === "Escape") inspector.hide();
    else if (inspector.step(text, event.key)) event.preventDefault();
  });
  return text;
}

byId("colour").addEventListener("change", ({ target }) => {
  document.body.classList.toggle("plain", !target.checked);
});
