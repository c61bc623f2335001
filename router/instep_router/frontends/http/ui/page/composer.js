// The message being written, with its images, and the options that go with it.
"use strict";

const MAX_IMAGES = 32;
// In base64, these fill most of the 32 MiB that a request may have.
const MAX_IMAGE_MEBIBYTES = 20;

function thumbnail({ name, url }) {
  return Object.assign(element("img"), { src: url, alt: name });
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

const composer = {
  prompt: byId("prompt"),
  images: [],

  get empty() {
    return !this.prompt.value.trim() && !this.images.length;
  },

  /** Empties the composer, and returns what it held. */
  take() {
    const draft = { text: this.prompt.value, images: this.images };
    this.prompt.value = "";
    this.setImages([]);
    this.refuse("");
    return draft;
  },

  /** Puts back a draft that got no answer, before whatever was written since. */
  restore({ text, images }) {
    this.prompt.value = [text, this.prompt.value].filter(Boolean).join("\n");
    this.setImages([...images, ...this.images]);
  },

  refuse(message) {
    setText(byId("refusal"), message);
  },

  async attach(files) {
    this.refuse("");
    for (const file of files) {
      try {
        if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
        const bytes = file.size + sum(this.images.map((image) => image.size));
        if (this.images.length >= MAX_IMAGES || bytes > MAX_IMAGE_MEBIBYTES * 2 ** 20) {
          const limit = `${MAX_IMAGES} images, of ${MAX_IMAGE_MEBIBYTES} MiB in all`;
          throw new Error(`${file.name} does not fit: the limit is ${limit}.`);
        }
        const url = await dataUrl(file);
        this.setImages([...this.images, { name: file.name, size: file.size, url }]);
      } catch (error) {
        this.refuse(error.message);
      }
    }
  },

  setImages(images) {
    this.images = images;
    const items = images.map((image) => {
      const remove = element("button", "×");
      Object.assign(remove, { type: "button", ariaLabel: `Remove ${image.name}` });
      remove.addEventListener("click", () => {
        this.setImages(this.images.filter((other) => other !== image));
        this.prompt.focus();
      });
      return element("li", thumbnail(image), remove);
    });
    byId("attachments").replaceChildren(...items);
  },
};

function userMessage({ text, images }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: images.length ? parts : text };
}

/** The request for `messages`. An option that is left blank is left to the server. */
function chatRequest(messages) {
  const { system, seed, reasoning_effort, ...numbers } = Object.fromEntries(
    new FormData(byId("sampling")),
  );
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  return {
    model: byId("model").value,
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    seed: BigInt(seed || crypto.getRandomValues(new Uint32Array(1))[0]),
    reasoning_effort: reasoning_effort || undefined,
    ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
    logprobs: true,
    top_logprobs: 5,
    return_token_ids: true,
  };
}

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  composer.attach([...target.files]);
  target.value = ""; // So that the same file can be chosen again.
});
composer.prompt.addEventListener("paste", (event) => {
  // Office programs copy a picture of the text along with it.
  if (event.clipboardData.types.includes("text/plain")) return;
  composer.attach([...event.clipboardData.files]);
});
addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  composer.attach([...event.dataTransfer.files]);
});
