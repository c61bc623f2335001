// One answer: streams it, tries again while the server is away, and replays it.
"use strict";

const MAX_ATTEMPTS = 40;
const MAX_PAUSE_SECONDS = 8;
const ENDINGS = { length: "It reached the limit on tokens." };

function pause(seconds, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, 1000 * seconds);
    signal.onabort = resolve;
  });
}

/** Equal ids and equal log-probabilities, the alternatives' too. The API keeps every digit. */
function sameBits(a, b) {
  const bits = (token) => [token.id, token.logprob, ...token.top_logprobs.map((t) => t.logprob)];
  const [ours, theirs] = [bits(a), bits(b)];
  return ours.length === theirs.length && ours.every((value, i) => Object.is(value, theirs[i]));
}

class Answer {
  #thoughts = tokenText("Reasoning");
  #reasoning = element("details", element("summary", "Reasoning"), this.#thoughts);
  #content = tokenText("Answer");
  #note = element("p.note");
  #facts = element("dl.facts");
  #verdict = element("span.verdict");
  #aligner;
  #times;
  replayButton = element("button", "Replay");

  constructor(request) {
    this.request = request;
    this.#note.role = this.#verdict.role = "status";
    this.replayButton.hidden = true;
    const footer = element("footer", this.#facts, element("div", this.replayButton, this.#verdict));
    const speaker = element("h3", request.model || "Model");
    this.node = element("li.answer", speaker, this.#reasoning, this.#content, this.#note, footer);
    this.#reset();
  }

  /** As the next request's history has it. */
  get message() {
    const reasoning_content = this.#thoughts.textContent || undefined;
    return { role: "assistant", content: this.#content.textContent, reasoning_content };
  }

  /** Throws if it fails before its first token. A later failure is shown, and the text kept. */
  async run(signal) {
    this.node.classList.add("running");
    try {
      await this.#persist(signal, this.#note, () => this.#stream(signal));
      setText(this.#note, this.finish ? (ENDINGS[this.finish] ?? "") : "Stopped.");
      if (this.finish) announce(`Answer: ${this.#content.textContent}`);
    } catch (error) {
      if (!this.tokens.length) throw error;
      setText(this.#note, `The answer broke off. ${error.message}`);
    } finally {
      this.node.classList.remove("running");
      this.replayButton.hidden = !this.tokens.length;
      this.#showFacts();
    }
  }

  /** Sends the same request to a worker with the same fingerprint, and compares the tokens. */
  async replay(signal) {
    const show = (kind, text) => {
      this.#verdict.className = `verdict ${kind}`;
      setText(this.#verdict, text);
    };
    show("", "Replaying…");
    try {
      const result = await this.#persist(signal, this.#verdict, () => this.#compare(signal));
      if (!result) return show("", "Replay stopped.");
      if (!result.same) return show("differs", `Bits differ at token ${count(result.matched + 1)}`);
      const cached = result.usage?.prompt_tokens_details.cached_tokens;
      const how = cached ? `, ${count(cached)} cached` : "";
      show("same", `Bits match: ${plural(result.matched, "token")}${how}`);
    } catch (error) {
      show("failed", `Not replayed. ${error.message}`);
    }
  }

  /** Calls `attempt` until it succeeds, is stopped, or fails in a way that waiting cannot mend. */
  async #persist(signal, status, attempt) {
    for (let tries = 1; !signal.aborted; tries++) {
      try {
        return await attempt();
      } catch (error) {
        if (signal.aborted) break;
        if (!error.passing || tries === MAX_ATTEMPTS) throw error;
        const cause = error.status === 429 ? "The server is overloaded. " : "";
        setText(status, `${cause}${error.message} Retrying…`);
        await pause(Math.max(error.retryAfter, Math.min(tries, MAX_PAUSE_SECONDS)), signal);
      }
    }
  }

  async #stream(signal) {
    const sent = performance.now();
    let begun = false;
    for await (const chunk of streamChat(this.request, signal)) {
      if (!begun) {
        // After a broken stream the seed gives the same answer, from its start.
        this.#reset();
        this.#times.sent = sent;
        this.fingerprint = chunk.system_fingerprint;
        begun = true;
      }
      this.#add(chunk);
    }
  }

  async #compare(signal) {
    const pinned = { ...this.request, system_fingerprint: this.fingerprint };
    let matched = 0;
    let usage;
    for await (const chunk of streamChat(pinned, signal)) {
      usage = chunk.usage ?? usage;
      for (const token of tokensOf(chunk)) {
        const original = this.tokens[matched];
        if (!original || !sameBits(original, token)) return { same: false, matched };
        // An answer that was stopped is compared as far as it went.
        if (++matched === this.tokens.length && !this.finish) return { same: true, matched };
      }
    }
    return { same: matched === this.tokens.length, matched, usage };
  }

  #reset() {
    Object.assign(this, { tokens: [], finish: null, usage: null });
    this.#aligner = new TokenAligner();
    this.#times = {};
    this.#reasoning.hidden = this.#reasoning.open = true;
    for (const node of [this.#thoughts, this.#content, this.#note]) node.replaceChildren();
  }

  #add(chunk) {
    const tokens = tokensOf(chunk);
    for (const token of tokens) {
      this.tokens.push(token);
      this.#aligner.add(token);
    }
    if (tokens.length) {
      this.#times.last = performance.now();
      this.#times.first ??= this.#times.last;
      this.#times.firstTokens ??= tokens.length;
    }
    const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
    if (delta.reasoning_content) {
      this.#reasoning.hidden = false;
      this.#thoughts.append(...this.#aligner.nodes(delta.reasoning_content));
    }
    if (delta.content) this.#content.append(...this.#aligner.nodes(delta.content));
    this.finish = finish_reason ?? this.finish;
    this.usage = chunk.usage ?? this.usage;
    this.#showFacts();
  }

  #showFacts() {
    const { sent, first, last, firstTokens } = this.#times;
    const facts = [fact("seed", String(this.request.seed))];
    if (this.fingerprint) facts.push(fact("fingerprint", this.fingerprint));
    if (this.usage) {
      const { prompt_tokens, prompt_tokens_details, completion_tokens_details } = this.usage;
      const cached = prompt_tokens_details.cached_tokens;
      facts.push(fact("cached", `${count(cached)} of ${count(prompt_tokens)}`));
      const kept = completion_tokens_details.accepted_prediction_tokens;
      const drafted = kept + completion_tokens_details.rejected_prediction_tokens;
      if (drafted) facts.push(fact("drafts kept", `${count(kept)} of ${count(drafted)}`));
    }
    facts.push(fact("tokens", count(this.tokens.length)));
    if (first) facts.push(fact("first token", `${count(first - sent)} ms`));
    if (last > first) {
      const speed = (1000 * (this.tokens.length - firstTokens)) / (last - first);
      facts.push(fact("speed", `${speed.toFixed(1)} tok/s`));
    }
    this.#facts.replaceChildren(...facts);
  }
}
