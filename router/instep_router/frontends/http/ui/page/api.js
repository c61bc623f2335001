// Calls the router's public API, and turns every way that can fail into an ApiError.
"use strict";

// A proxy may serve the page under a prefix, with or without a last slash.
const BASE = location.origin + location.pathname.replace(/\/*$/, "/");
const UNREACHABLE = 0;
const STATUS_OF_EVENT = { overloaded: 429, unavailable: 503 };

class ApiError extends Error {
  constructor(status, message, retryAfter = 0) {
    super(message);
    this.status = status;
    this.retryAfter = retryAfter;
  }

  /** Whether the same request may succeed later. 502 and 504 come from a proxy. */
  get passing() {
    return [UNREACHABLE, 429, 502, 503, 504].includes(this.status);
  }
}

const apiKey = {
  name: `instep key for ${BASE}`,
  value: "",
  // A browser that blocks storage throws, and the key then lasts until a reload.
  load() {
    try {
      this.value = sessionStorage.getItem(this.name) ?? "";
    } catch {}
  },
  save(value) {
    this.value = value;
    try {
      sessionStorage.setItem(this.name, value);
    } catch {}
  },
};
apiKey.load();

async function callApi(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey.value) headers.Authorization = `Bearer ${apiKey.value}`;
  const reply = await fetch(BASE + path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError(UNREACHABLE, "The server cannot be reached.");
  });
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => null);
  const message = refusal?.error?.message ?? `The server answered with status ${reply.status}.`;
  throw new ApiError(reply.status, message, Number(reply.headers.get("Retry-After")) || 0);
}

async function getJson(path) {
  const reply = await callApi(path, { signal: AbortSignal.timeout(10_000) });
  return reply.json().catch(() => {
    throw new ApiError(UNREACHABLE, "The server's reply could not be read.");
  });
}

/** Yields the chunks of a chat. `seed` is a BigInt, since a number would lose digits past 2^53. */
async function* streamChat({ seed, ...request }, signal) {
  const streamed = { ...request, stream: true, stream_options: { include_usage: true } };
  const body = `{"seed":${seed},${JSON.stringify(streamed).slice(1)}`;
  const reply = await callApi("v1/chat/completions", { method: "POST", body, signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let unread = ""; ; ) {
      const { done, value } = await reader.read().catch(() => ({ done: true }));
      if (done) throw new ApiError(UNREACHABLE, "The connection broke before the answer ended.");
      const lines = (unread + value).split("\n");
      unread = lines.pop();
      for (const line of lines.filter((line) => line.startsWith("data:"))) {
        const data = line.slice("data:".length).trim();
        if (data === "[DONE]") return;
        const { error, ...chunk } = JSON.parse(data);
        if (error) throw new ApiError(STATUS_OF_EVENT[error.code] ?? 500, error.message);
        yield chunk;
      }
    }
  } finally {
    reader.cancel().catch(() => {}); // Closing the connection cancels the request.
  }
}

/** The tokens that a chunk adds, each with its id, bytes, log-probability and alternatives. */
function tokensOf(chunk) {
  const [choice] = chunk.choices;
  return (choice?.logprobs?.content ?? []).map((each, i) => ({ ...each, id: choice.token_ids[i] }));
}
