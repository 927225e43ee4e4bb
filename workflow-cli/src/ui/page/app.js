// Keeps the page in step with the store and with its own address.

import { get, getSteps, messageOf, post, signIn } from "./api.js";
import { costView } from "./cost.js";
import { block, byId, fill, h, toast, update } from "./dom.js";
import { count } from "./format.js";
import { isOwned, showHeader } from "./header.js";
import { buildModel } from "./model.js";
import { planView } from "./plan.js";
import { showQuestions } from "./questions.js";
import { go, route } from "./route.js";
import { refreshRuns } from "./runs.js";
import { closeStep, showStep } from "./step.js";
import { tasksView } from "./tasks.js";
import { showTimeline } from "./timeline.js";

/** @import { Log, Model, Plan, Status, Steps } from "./types" */
/** @typedef {{id: string, version: string, status: Status, plan: Plan | null, model: Model}} Loaded */

/** Milliseconds between looks at a run that is executing, and at one that is not. */
const [BUSY, QUIET] = [500, 1500];
const VIEWS = { "": "Timeline", tasks: "Tasks", plan: "Plan", cost: "Cost", values: "Input and result", log: "Log" };

/** @type {Loaded | null} */
let loaded = null;
/** What the panel shows, so that it is drawn again only when that changes. */
let inPanel = "";
/** The number of the latest refresh. An earlier one that is still under way gives up. */
let turn = 0;
let timer = 0;

/** @param {string} run @returns {Promise<Loaded>} */
async function load(run) {
  const known = loaded?.id === run ? loaded : null;
  /** @type {[Status, Steps | null, Plan | null]} */
  const [status, steps, plan] = await Promise.all([
    get("run", { run }),
    getSteps(run, known?.version ?? ""),
    get("plan", { run }),
  ]);
  if (known && !steps) return { ...known, status };
  if (!steps) throw new Error("The server sent no steps.");
  return { id: run, version: steps[0], status, plan, model: buildModel(steps, plan) };
}

/** @param {string} run */
async function valuesView(run) {
  /** @type {{input: unknown, output?: unknown}} */
  const values = await get("values", { run });
  const result = "output" in values ? block(values.output) : h("p", "muted", "The run has not completed.");
  return [h("h2", "", "Input"), block(values.input), h("h2", "", "Result"), result];
}

/** @param {string} run */
async function logView(run) {
  /** @type {Log} */
  const { earlier, lines } = await get("log", { run });
  if (lines.length === 0) return [h("p", "empty", "Nothing has been logged.")];
  const rows = lines.map(([key, text]) => h("li", "", h("span", "key", key), h("span", "", text)));
  return [earlier > 0 && h("p", "muted", `After ${count(earlier, "earlier line")}:`), h("ol", "log", ...rows)];
}

/** @param {string} view @param {Loaded} run */
async function showPanel(view, { id, version, status, plan, model }) {
  const wanted = [view, id, view === "values" ? status.run.state : version].join("\n");
  const panel = byId("panel");
  if (view === "plan") update(panel, ...planView(model, plan));
  else if (view === "cost") update(panel, ...costView(model, status.run));
  if (wanted === inPanel) return;
  inPanel = wanted;
  if (view !== "log" && view !== "values" && view !== "tasks") return;
  const read = { log: logView, values: valuesView, tasks: tasksView }[view](id);
  const content = await read.catch((error) => [h("p", "why", messageOf(error))]);
  if (wanted === inPanel) (view === "log" ? update : fill)(panel, ...content);
}

/** @param {string} view @param {Model} model */
function showTabs(view, { leaves }) {
  const hasTasks = view === "tasks" || leaves.some((row) => row.label.startsWith("task "));
  const offered = Object.entries(VIEWS).filter(([name]) => name !== "tasks" || hasTasks);
  const tabs = offered.map(([name, title]) => {
    const attributes = { role: "tab", "aria-selected": name === view, tabindex: name === view ? 0 : -1 };
    return h("button", { ...attributes, type: "button", click: () => go({ view: name }) }, title);
  });
  update(byId("tabs"), ...tabs);
  [byId("timeline").hidden, byId("panel").hidden] = [view !== "", view === ""];
  byId("panel").ariaLabel = Reflect.get(VIEWS, view);
}

/** @param {boolean} changed whether the steps or the address have */
function render(changed) {
  const { run, view: asked, step } = route();
  const view = Object.hasOwn(VIEWS, asked) ? asked : "";
  if (loaded?.id !== run) {
    loaded = null;
    showTimeline(null);
  }
  byId("run").hidden = !loaded;
  showStep(run, step ? loaded?.model.leaves.find((row) => row.key === step) : undefined);
  if (!loaded) return;
  showHeader(loaded.status, loaded.model);
  showQuestions(loaded.status, refresh);
  showTabs(view, loaded.model);
  if (!changed && loaded.model.tally.running === 0) return;
  if (view === "") showTimeline(loaded.model);
  showPanel(view, loaded);
}

/** @param {string} message */
function complain(message) {
  byId("trouble").hidden = !message;
  update(byId("trouble"), message);
}

async function refresh() {
  const [mine, began, { run }] = [++turn, performance.now(), route()];
  clearTimeout(timer);
  try {
    const [newest, next] = await Promise.all([refreshRuns(), run ? load(run) : null]);
    if (mine !== turn) return;
    if (!run && newest) go({ run: newest });
    const changed = next?.model !== loaded?.model;
    loaded = next;
    complain("");
    render(changed);
  } catch (error) {
    if (mine !== turn) return;
    complain(messageOf(error));
  }
  // A large run is read less often, so that watching it does not slow it or the page.
  const pace = loaded && isOwned(loaded.status.run.state) ? BUSY : QUIET;
  const pause = Math.min(Math.max(pace, 4 * (performance.now() - began)), 10_000);
  timer = setTimeout(() => document.hidden || refresh(), pause);
}

async function navigate() {
  await signIn();
  render(true);
  if (!loaded) refresh();
}

const confirmation = /** @type {HTMLDialogElement} */ (byId("confirm"));
byId("stop").addEventListener("click", () => confirmation.showModal());
byId("keep").addEventListener("click", () => confirmation.close());
byId("really-stop").addEventListener("click", async () => {
  confirmation.close();
  toast("Stopping…");
  toast(await post("stop", { run: route().run }).then(() => "The run is no longer going.", messageOf));
  refresh();
});

byId("tabs").addEventListener("keydown", ({ key }) => {
  const [tabs, move] = [[...byId("tabs").querySelectorAll("button")], { ArrowLeft: -1, ArrowRight: 1 }[key]];
  const next = move && tabs.at((tabs.findIndex((tab) => tab.matches(":focus")) + move) % tabs.length);
  if (!next) return;
  next.focus();
  next.click();
});

addEventListener("keydown", (event) => {
  if (confirmation.open || /** @type {Element} */ (event.target).matches("input, textarea, select")) return;
  if (event.key === "Escape") closeStep();
  if (event.key === "/") {
    event.preventDefault();
    byId("step-search").focus();
  }
});
addEventListener("hashchange", () => {
  confirmation.close();
  navigate();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
byId("run-state").addEventListener("change", refresh);
navigate();
