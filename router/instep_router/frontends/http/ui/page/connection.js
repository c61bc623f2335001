// Polls the server: says what state it is in, keeps the list of models, and asks for a key.
"use strict";

const POLL_MILLISECONDS = 1500;

const connection = {
  polls: 0,
  timer: 0,
  listed: "",
  /** While the key is refused, nothing is asked until the user gives another. */
  locked: false,
  /** The base model of each name that a request may use. */
  bases: new Map(),

  /** Also ends the loop of any earlier call, so that only one runs. */
  async poll({ relist = false } = {}) {
    clearTimeout(this.timer);
    const turn = ++this.polls;
    let failure, cluster, models;
    try {
      cluster = await getJson("v1/cluster");
      // Not at every poll: unlike /v1/cluster, each listing is logged and counted.
      if (relist || !this.listed) models = (await getJson("v1/models")).data;
    } catch (error) {
      failure = error;
    }
    if (turn !== this.polls) return;
    byId("cluster").classList.toggle("stale", Boolean(failure));
    this.locked = failure?.status === 401;
    if (this.locked) return this.askForKey();
    // A hidden tab stops asking, and starts again when it is shown.
    if (!document.hidden) {
      this.timer = setTimeout(() => this.poll({ relist: Boolean(failure) }), POLL_MILLISECONDS);
    }
    byId("key-dialog").close();
    byId("change-key").hidden = !apiKey.value;
    if (failure) return this.show("lost", "Offline", `${failure.message} Retrying…`);
    if (models) this.list(models);
    showCluster(cluster);
    this.showHealth(cluster);
  },

  showHealth(cluster) {
    const base = this.bases.get(byId("model").value);
    if ((cluster.models.find((model) => model.id === base) ?? cluster).serving) {
      if (this.bases.size) return this.show("ready", "Ready", "");
      return this.show("ready", "Ready", "This server's models embed or rerank, and cannot chat.");
    }
    const why = "No worker is ready: the model is loading, or the server is shutting down.";
    this.show("starting", "Not ready", `${why} A message that you send will wait.`);
  },

  show(state, label, trouble) {
    byId("state").dataset.state = state;
    setText(byId("state"), label);
    setText(byId("trouble"), trouble);
  },

  list(models) {
    const chatting = models.filter((model) => model.task === "generate");
    this.bases = new Map(chatting.map((model) => [model.id, model.parent ?? model.id]));
    // Replacing the options would close the menu while it is in use.
    if (this.listed === (this.listed = JSON.stringify([...this.bases]))) return;
    const chosen = byId("model").value;
    const options = chatting.map(({ id, parent }) => {
      return new Option(parent ? `${id} (adapter of ${parent})` : id, id, false, id === chosen);
    });
    // Another model must not take the place of the chosen one unasked.
    if (chosen && !this.bases.has(chosen)) {
      options.push(new Option(`${chosen} (no longer served)`, chosen, false, true));
    }
    byId("model").replaceChildren(...options);
  },

  askForKey() {
    this.show("lost", "Locked", "This server needs an API key.");
    byId("change-key").hidden = false;
    setText(byId("key-problem"), apiKey.value && "That key is not one of this server's.");
    this.openKeyDialog();
  },

  openKeyDialog() {
    clearTimeout(this.timer);
    this.polls++;
    if (!byId("key-dialog").open) byId("key-dialog").showModal();
    byId("key").select();
  },
};

byId("model").addEventListener("focus", () => {
  if (!connection.locked) connection.poll({ relist: true });
});
byId("change-key").addEventListener("click", () => connection.openKeyDialog());
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey.save(byId("key").value.trim());
  setText(byId("key-problem"), "");
  connection.poll({ relist: true });
});
byId("key-dialog").addEventListener("close", () => {
  byId("key").value = "";
  if (!connection.locked) connection.poll();
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !byId("key-dialog").open) connection.poll({ relist: true });
});
connection.poll({ relist: true });
