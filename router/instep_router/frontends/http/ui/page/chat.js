// The conversation. One answer or replay runs at a time.
"use strict";

const chat = {
  messages: [],
  /** The AbortController of what is running. */
  running: null,

  async send() {
    if (this.running || composer.empty) return;
    if (!byId("sampling").checkValidity()) {
      showPanel("options");
      byId("sampling").reportValidity();
      return;
    }
    const { messages } = this; // A new chat may replace the array before the answer ends.
    const draft = composer.take();
    const asked = userMessage(draft);
    const answer = new Answer(chatRequest([...messages, asked]));
    const text = Object.assign(element("div.text", draft.text), { dir: "auto" });
    const speaker = element("h3.unseen", "You");
    const question = element("li.question", speaker, ...draft.images.map(thumbnail), text);
    byId("turns").append(question, answer.node);
    follower.following = true;
    answer.replayButton.addEventListener("click", () => {
      if (!this.running) this.run((signal) => answer.replay(signal));
    });

    try {
      await this.run((signal) => answer.run(signal));
    } catch (error) {
      composer.refuse(error.message);
    }
    if (answer.tokens.length) {
      messages.push(asked, answer.message);
    } else {
      question.remove();
      answer.node.remove();
      composer.restore(draft);
    }
  },

  async run(work) {
    this.setRunning(new AbortController());
    try {
      await work(this.running.signal);
    } finally {
      this.setRunning(null);
    }
  },

  setRunning(controller) {
    this.running = controller;
    // One button, so that it keeps the keyboard's focus.
    byId("send").textContent = controller ? "Stop" : "Send";
    for (const button of byId("turns").querySelectorAll("button")) {
      button.ariaDisabled = Boolean(controller);
    }
  },

  clear() {
    this.running?.abort();
    this.messages = [];
    byId("turns").replaceChildren();
    composer.refuse("");
    showPanel("chat");
    composer.prompt.focus();
  },
};

/** Keeps the end of the conversation in view, unless the reader has scrolled up. */
const follower = { scroller: byId("scroller"), following: true, top: 0 };
follower.scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = follower.scroller;
  if (scrollHeight - scrollTop - clientHeight < 24) follower.following = true;
  else if (scrollTop < follower.top) follower.following = false;
  follower.top = scrollTop;
});
new ResizeObserver(() => {
  if (follower.following) follower.scroller.scrollTop = follower.scroller.scrollHeight;
}).observe(byId("turns"));

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (chat.running) chat.running.abort();
  else chat.send();
});
composer.prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  chat.send();
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) chat.running?.abort();
});
byId("new-chat").addEventListener("click", () => chat.clear());
