// The status page. It shows /drawthru/status, which src/status/mod.rs writes. Texts only ever go in as text nodes.

/**
 * @typedef {"ok" | "warning" | "fault" | "plain"} Level
 * @typedef {{level: Level, subject: string, text: string}} Finding
 * @typedef {{level: Level, headline: string, detail: string}} Verdict
 * @typedef {{name: string, total: number, free: number}} Device
 * @typedef {{condition: string, text: string, devices: Device[]}} Health
 * @typedef {{holder: string, changing_hands: boolean, working: number, requests_waiting: number,
 *   drawings_waiting: number}} Turns
 * @typedef {{workflow: string, waits: boolean, doing: string, steps: number[] | null, seconds: number}} OpenDrawing
 * @typedef {{workflow: string, outcome: string, reason: string | null, seconds_ago: number, seconds: number,
 *   stages: Record<string, number>}} LastDrawing
 * @typedef {{name: string, description: string, edits: boolean, does: string, is_default: boolean,
 *   model: string | null, origin: string, traced: string[], problems: Finding[]}} Workflow
 * @typedef {{name: string, aliases: string[], kind: string, is_default: boolean, problems: Finding[]}} Preset
 * @typedef {{version: string, verdict: Verdict, upstream: Health, comfyui: Health, gpu: Turns | null,
 *   open_drawings: OpenDrawing[], last_drawings: LastDrawing[], workflows: Workflow[], presets: Preset[],
 *   setup: Finding[], base_url: string | null, key: string, containers_reach_us: boolean}} Status
 * @typedef {{level: Level, text: string, pictures: string[]}} TrialResult
 */

// The page's own URL may hold a password, which fetch refuses.
const ROOT = location.origin + location.pathname.replace(/\/drawthru\/$/, "");
const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;

/** @type {Record<string, [Level, string]>} */
const BADGES = {
  up: ["ok", "Up"],
  on_demand: ["ok", "Starts on demand"],
  not_ready: ["warning", "Not ready"],
  unusable: ["fault", "Cannot be used"],
  down: ["fault", "Down"],
  done: ["ok", "Done"],
  failed: ["fault", "Failed"],
  refused: ["warning", "Refused"],
  cancelled: ["plain", "Cancelled"],
  ok: ["ok", "Fine"],
  warning: ["warning", "Unsure"],
  fault: ["fault", "Fault"],
  default: ["plain", "Default"],
  waiting: ["plain", "Waiting"],
  running: ["ok", "Running"],
};

/** @type {Record<string, string>} */
const STAGES = {
  wait: "waiting",
  unload: "unloading the language model",
  render: "in ComfyUI",
  review: "in review",
  free: "freeing the GPU afterwards",
};

/** @type {Record<string, string>} */
const KEY_ADVICE = {
  any: "No API key is needed. If your frontend insists on one, type anything.",
  upstream: "As the API key, give your model server's key. drawthru passes it on.",
  drawthru: "As the API key, give one of drawthru's api_keys, such as the one that you opened this page with.",
};

// ---- Building elements

/** @param {string} id */
function at(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
function field(id) {
  return /** @type {HTMLInputElement | HTMLSelectElement} */ (at(id));
}

/** @param {string} tag @param {string} className @param {...(Node | string)} children */
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** @param {string} name */
function badge(name) {
  const [level, text] = BADGES[name];
  return element("span", `badge ${level}`, text);
}

/** Begins each line with a capital, unless it begins with an address or a setting. @param {string} text */
function sentence(text) {
  return text.replace(/^(?!drawthru)[a-z](?=[a-z']*[ ,])/gm, (letter) => letter.toUpperCase());
}

/** @param {string} text */
function quiet(text) {
  return element("p", "quiet", sentence(text));
}

/** @param {string} name @param {Node[]} marks @param {Node[]} lines */
function row(name, marks, lines) {
  return element("li", "", element("div", "title", element("strong", "", name), ...marks), ...lines);
}

/** Leaves alone what has not changed, so that it can be selected. @param {string} id @param {(Node | string)[]} nodes */
function fill(id, nodes) {
  const holder = at(id);
  nodes.forEach((node, place) => {
    const wanted = typeof node === "string" ? new Text(node) : node;
    const present = holder.childNodes[place];
    if (!present) holder.append(wanted);
    else if (!present.isEqualNode(wanted)) present.replaceWith(wanted);
  });
  while (holder.childNodes.length > nodes.length) holder.lastChild?.remove();
}

/** @param {string} id @param {Node[]} rows @param {string} ifNone */
function fillList(id, rows, ifNone) {
  fill(id, rows.length ? rows : [element("li", "quiet", ifNone)]);
}

/** @param {number} seconds */
function duration(seconds) {
  if (seconds < 100) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return `${Math.round(seconds / 3600)} h`;
}

// ---- The rows of each list

/** @param {Finding} finding */
function problem({ level, text }) {
  return element("p", "", badge(level), " ", sentence(text));
}

/** @param {string} name @param {Health} health */
function serverRow(name, { condition, text }) {
  return row(name, [badge(condition)], [quiet(text)]);
}

/** @param {Turns | null} turns */
function whoseTurn(turns) {
  if (!turns) return "Not shared: chats and drawings may run at the same time.";
  const holder = turns.holder === "comfyui" ? "ComfyUI" : "the language model";
  const now = turns.changing_hands ? `It is being taken from ${holder}.` : `It is ${holder}'s turn.`;
  const waiting = `Chats waiting: ${turns.requests_waiting}. Drawings waiting: ${turns.drawings_waiting}.`;
  return `Shared. ${now} Running: ${turns.working}. ${waiting}`;
}

/** @param {Status} status */
function gpuRow({ gpu, comfyui }) {
  const gibibytes = (/** @type {number} */ bytes) => (bytes / 2 ** 30).toFixed(1);
  const devices = comfyui.devices.map(({ name, total, free }) =>
    quiet(`ComfyUI draws on ${name}, with ${gibibytes(free)} of ${gibibytes(total)} GiB free.`),
  );
  return row("GPU", [], [...devices, quiet(whoseTurn(gpu))]);
}

/** @param {OpenDrawing} drawing */
function openRow({ workflow, waits, doing, steps, seconds }) {
  const marks = [badge(waits ? "waiting" : "running"), element("small", "", `for ${duration(Math.floor(seconds))}`)];
  const lines = [quiet(doing)];
  if (steps) lines.push(Object.assign(document.createElement("progress"), { max: steps[1], value: steps[0] }));
  return row(workflow || "A drawing", marks, lines);
}

/** @param {LastDrawing} drawing */
function lastRow({ workflow, outcome, reason, seconds_ago, seconds, stages }) {
  const spent = Object.entries(STAGES)
    .filter(([stage]) => stages[stage] >= 0.05)
    .map(([stage, words]) => `${duration(stages[stage])} ${words}`);
  const time = quiet(`Took ${duration(seconds)}${spent.length ? `: ${spent.join(", ")}` : ""}.`);
  const marks = [badge(outcome), element("small", "", `${duration(seconds_ago)} ago`)];
  return row(workflow || "A drawing", marks, reason ? [element("p", "", sentence(reason)), time] : [time]);
}

/** @param {Workflow} workflow */
function workflowRow({ name, description, does, is_default, model, origin, traced, problems }) {
  const lines = [quiet(`${does}${model ? `, using ${model}` : ""}; ${origin}.`)];
  if (description) lines.unshift(element("p", "", description));
  if (traced.length) lines.push(quiet(`Traced: ${traced.join("; ")}.`));
  return row(name, is_default ? [badge("default")] : [], [...lines, ...problems.map(problem)]);
}

/** @param {Preset} preset */
function presetRow({ name, aliases, kind, is_default, problems }) {
  const about = quiet(`A ${kind}${aliases.length ? `, also called ${aliases.join(", ")}` : ""}.`);
  return row(name, is_default ? [badge("default")] : [], [about, ...problems.map(problem)]);
}

/** @param {Finding} finding */
function findingRow({ level, subject, text }) {
  return row(subject[0].toUpperCase() + subject.slice(1), [badge(level)], [quiet(text)]);
}

// ---- Showing the status

/** @param {Verdict} verdict */
function showVerdict({ level, headline, detail }) {
  at("verdict").className = level;
  fill("headline", [headline]);
  fill("detail", [sentence(detail)]);
  document.title = `drawthru: ${headline}`;
}

/** @param {Status} status */
function showAddresses({ base_url, key, containers_reach_us }) {
  const base = new URL(base_url ?? `${ROOT}/v1`);
  fill("base", [base.href]);
  fill("key-advice", [KEY_ADVICE[key]]);
  at("key-field").hidden = key !== "upstream";
  // Any other address is the same from inside a container.
  at("docker").hidden = !["127.0.0.1", "localhost", "[::1]"].includes(base.hostname);
  at("docker-advice").hidden = containers_reach_us;
  base.hostname = "host.docker.internal";
  fill("docker-base", [base.href]);
  fill("port", [base.port]);
}

/** @param {Status} status */
function show(status) {
  fill("version", [status.version]);
  showVerdict(status.verdict);
  showAddresses(status);
  fill("servers", [serverRow("Model server", status.upstream), serverRow("ComfyUI", status.comfyui), gpuRow(status)]);
  fillList("open", status.open_drawings.map(openRow), "Nothing is being drawn, and no drawing waits.");
  fillList("last", status.last_drawings.map(lastRow), "Nothing has been drawn since drawthru was started.");
  fillList("workflows", status.workflows.map(workflowRow), "None yet.");
  fillList("presets", status.presets.map(presetRow), "None. Each is a small file in the presets folder.");
  fillList("setup", status.setup.map(findingRow), "Not checked yet.");
  showTargets(status);
}

async function refresh() {
  try {
    const response = await fetch(`${ROOT}/drawthru/status`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) throw new Error(`${response.status} ${response.statusText}`);
    show(await response.json());
    at("main").hidden = false;
  } catch (error) {
    // What was true a moment ago must not pass for the present.
    at("main").hidden = true;
    const detail = `Start it again, and this page will follow. The browser says: ${reasonOf(error)}`;
    showVerdict({ level: "fault", headline: "drawthru does not answer", detail });
  }
}

/** Each look has both servers asked, so a tab that nobody sees does not look. */
async function keepRefreshing() {
  for (;;) {
    if (document.hidden) {
      document.title = "drawthru";
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    await refresh();
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}

/** @param {unknown} error */
function reasonOf(error) {
  return error instanceof Error ? error.message : String(error);
}

// ---- Trying a prompt

/** The upstream's models, and the line about the upstream at the time that they were asked for. */
const known = { models: /** @type {string[]} */ ([]), upstream: "" };
let trial = new AbortController();

/** @param {string} path @param {object} [body] @param {AbortSignal} [signal] */
async function call(path, body, signal) {
  /** @type {RequestInit} */
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), signal };
  request.headers = { "content-type": "application/json" };
  if (!at("key-field").hidden) {
    request.headers.authorization = `Bearer ${field("key").value.trim()}`;
    // Otherwise the browser would answer a wrong key with a login box of its own.
    request.credentials = "omit";
  }
  const response = await fetch(ROOT + path, request);
  const reply = await response.json().catch(() => ({}));
  if (reply.error || !response.ok) {
    throw new Error(reply.error?.message ?? reply.error ?? `${response.status} ${response.statusText}`);
  }
  return reply;
}

async function listModels() {
  const list = await call("/v1/models").catch(() => ({}));
  known.models = (list.data ?? []).map((/** @type {{id: string}} */ model) => model.id);
}

/** @param {Status} status */
function showTargets({ upstream, workflows }) {
  if (known.upstream !== upstream.text) {
    known.upstream = upstream.text;
    listModels();
  }
  const others = workflows.filter(({ edits, is_default }) => !edits && !is_default);
  fill("target", [
    new Option("ComfyUI alone", "workflow:"),
    new Option("ComfyUI alone, small and quick", "size:256x256"),
    ...others.map(({ name }) => new Option(`ComfyUI alone, with ${name}`, `workflow:${name}`)),
    ...known.models.map((name) => new Option(`The model ${name}, as in a chat`, `model:${name}`)),
  ]);
}

/** @param {string} prompt @param {Record<string, string>} options @returns {Promise<TrialResult>} */
async function drawDirectly(prompt, options) {
  /** @type {{summary: string, warnings?: string[], data: {b64_json: string}[]}} */
  const reply = await call("/drawthru/draw", { prompt, ...options }, trial.signal);
  const text = [`ComfyUI drew it: ${reply.summary}.`, ...(reply.warnings ?? [])].join("\n");
  return { level: "ok", text, pictures: reply.data.map((picture) => `data:image/png;base64,${picture.b64_json}`) };
}

/** @param {string} prompt @param {string} model @returns {Promise<TrialResult>} */
async function askModel(prompt, model) {
  const messages = [{ role: "user", content: `Draw this: ${prompt}` }];
  /** @type {{choices: {message: {content: string | null}}[], drawthru?: {pictures: {url: string | null}[]}}} */
  const reply = await call("/drawthru/link/v1/chat/completions", { model, messages }, trial.signal);
  const files = (reply.drawthru?.pictures ?? []).flatMap(({ url }) => url?.split("/").pop() ?? []);
  if (files.length) {
    const text = "The model called the drawing tool, and ComfyUI drew it. Your frontend can do the same.";
    return { level: "ok", text, pictures: files.map((file) => `pictures/${file}`) };
  }
  const answer = (reply.choices[0].message.content ?? "").slice(0, 600);
  const text = `No picture came. If this model cannot call tools, /draw still works in a chat. The answer was:\n${answer}`;
  return { level: "warning", text, pictures: [] };
}

/** @param {TrialResult} result */
function showTrial({ level, text, pictures }) {
  at("trial-result").className = level;
  fill("trial-result", [sentence(text)]);
  const images = pictures.map((src) => Object.assign(new Image(), { src, alt: "The picture that you asked for" }));
  fill("trial-pictures", images);
}

/** @param {SubmitEvent} event */
async function tryPrompt(event) {
  event.preventDefault();
  if (at("draw").hidden) return;
  const prompt = field("prompt").value;
  // A target is "model:NAME" for a chat, or else an option of /draw with its value.
  const [kind, value] = field("target").value.split(/:(.*)/s);
  trial = new AbortController();
  at("draw").hidden = true;
  at("stop").hidden = false;
  showTrial({ level: "plain", text: "Working on it…", pictures: [] });
  try {
    showTrial(await (kind === "model" ? askModel(prompt, value) : drawDirectly(prompt, { [kind]: value })));
  } catch (error) {
    if (trial.signal.aborted) showTrial({ level: "plain", text: "Stopped.", pictures: [] });
    else showTrial({ level: "fault", text: reasonOf(error).replace(/^drawthru: /, ""), pictures: [] });
  }
  at("draw").hidden = false;
  at("stop").hidden = true;
}

// ---- Copying an address

/** @param {HTMLElement} button */
async function copy(button) {
  const address = at(button.dataset.copies ?? "");
  getSelection()?.selectAllChildren(address);
  // navigator.clipboard is missing on plain http, which is how a machine on a home network is reached.
  button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  await new Promise((resolve) => setTimeout(resolve, 2000));
  button.textContent = "Copy";
}

for (const button of document.querySelectorAll("button")) {
  if (button.dataset.copies) button.addEventListener("click", () => copy(button));
}
at("trial").addEventListener("submit", tryPrompt);
at("stop").addEventListener("click", () => trial.abort());
at("key").addEventListener("change", listModels);
keepRefreshing();
