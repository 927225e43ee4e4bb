// The tasks of a supervised run.

import { get } from "./api.js";
import { patchOf } from "./diff.js";
import { fill, h } from "./dom.js";
import { count, number, usd } from "./format.js";

/** @import { Task } from "./types" */

/** The patch is fetched when it is opened. @param {string} run @param {Task["status"]} status */
function changes(run, { task, work }) {
  if (!work || work.base === work.commit) return false;
  const patch = h("div");
  const toggle = async () => patch.hasChildNodes() || fill(patch, ...(await patchOf(run, task)));
  const title = `${count(work.files.length, "file")} · ${work.commit.slice(0, 10)}`;
  return h("details", { toggle }, h("summary", "", title), patch);
}

/** @param {string} run */
export async function tasksView(run) {
  /** @type {Task[]} */
  const tasks = await get("tasks", { run });
  const rows = tasks.map(({ state, status }) => {
    const notes = [status.note, status.answer, ...status.published, ...status.drift];
    return h(
      "tr",
      "",
      h("th", { scope: "row" }, status.task),
      ...[state, number(status.attempts), usd(status.spent.usd)].map((it) => h("td", "", it)),
      h("td", "", ...notes.map((note) => note && h("p", "", note)), changes(run, status)),
    );
  });
  const heads = ["Task", "State", "Attempts", "Cost", "Outcome"].map((it) => h("th", { scope: "col" }, it));
  return [h("table", "tasks", h("thead", "", h("tr", "", ...heads)), h("tbody", "", ...rows))];
}
