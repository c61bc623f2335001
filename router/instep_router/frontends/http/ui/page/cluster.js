// Draws /v1/cluster: totals, and each worker's queue, cache tiers and drafts.
"use strict";

const TIERS = { host: "Host memory", disk: "Disk" };

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** A labelled bar with a segment for each share. The text says all that the bar shows. */
function gauge(label, text, ...shares) {
  const segments = shares.map((share) => {
    const segment = element("span");
    segment.style.width = percent(share || 0, 2);
    return segment;
  });
  const row = fact(label, text);
  row.append(Object.assign(element("dd.bar", ...segments), { ariaHidden: "true" }));
  return row;
}

function* workerRows(worker) {
  const waited = worker.waiting ? ` (${worker.queue_seconds.toFixed(1)} s)` : "";
  yield fact("Queue", `${count(worker.running)} running, ${count(worker.waiting)} waiting${waited}`);
  if (worker.pages_total) {
    const used = worker.pages_in_use / worker.pages_total;
    const cached = worker.pages_cached / worker.pages_total;
    yield gauge("KV cache", `${percent(used)} in use, ${percent(cached)} cached`, used, cached);
  }
  for (const [tier, label] of Object.entries(TIERS)) {
    const { used_bytes: used, capacity_bytes: capacity } = worker.sources[tier] ?? {};
    if (capacity) yield gauge(label, `${size(used)} of ${size(capacity)}`, used / capacity);
  }
  const fetched = worker.sources.peer?.loaded_tokens_total;
  if (fetched) yield fact("From peers", plural(fetched, "token"));
  const proposed = sum(worker.proposed_drafts_total);
  if (proposed) {
    const share = sum(worker.accepted_drafts_total) / proposed;
    yield gauge("Drafts kept", `${percent(share)} of ${count(proposed)}`, share);
  }
  for (const gpu of worker.gpus ?? []) {
    const { memory_used_bytes: used, memory_capacity_bytes: capacity, utilization_ratio } = gpu;
    const busy = utilization_ratio === null ? "" : `${percent(utilization_ratio)} busy, `;
    const label = `GPU ${gpu.rank}`;
    if (!gpu.responding) yield fact(label, "not responding");
    else if (capacity) yield gauge(label, `${busy}${size(used)} of ${size(capacity)}`, used / capacity);
  }
  if (worker.adapters.length) {
    yield fact("Adapters", `${worker.adapters.length}, ${size(worker.adapter_bytes)}`);
  }
}

function workerCard(worker, withModel) {
  const state = element("span.state", worker.state);
  state.dataset.state = worker.state;
  const details = [
    withModel && worker.model,
    worker.prefill_only && "prefill",
    worker.kernels,
    worker.memory_bytes && size(worker.memory_bytes),
  ];
  return element(
    "li",
    element("div.title", element("h3", worker.id), state),
    element("p.hint", details.filter(Boolean).join(" · ")),
    worker.state !== "starting" && element("dl", ...workerRows(worker)),
  );
}

/** Computed tokens a second since the last call, over the workers that both calls saw. */
const throughput = {
  time: 0,
  totals: new Map(),
  measure(workers) {
    const now = performance.now();
    const totals = new Map(workers.map((w) => [`${w.model} ${w.id}`, w.computed_tokens_total]));
    const gains = [...totals].map(([id, total]) => total - (this.totals.get(id) ?? total));
    const rate = (1000 * sum(gains.filter((gain) => gain > 0))) / (now - this.time);
    Object.assign(this, { time: now, totals });
    return rate;
  },
};

function showCluster({ models, workers }) {
  const ready = workers.filter((worker) => worker.state === "ready");
  const total = (name) => count(sum(workers.map((worker) => worker[name])));
  byId("totals").replaceChildren(
    fact("Workers ready", `${ready.length} of ${workers.length}`),
    fact("Computed tok/s", count(throughput.measure(workers))),
    fact("Running", total("running")),
    fact("Waiting", total("waiting")),
  );
  byId("workers").replaceChildren(...workers.map((each) => workerCard(each, models.length > 1)));
}
