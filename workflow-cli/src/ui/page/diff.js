// A patch, file by file.

import { get, messageOf } from "./api.js";
import { block, h } from "./dom.js";

/** The lines of a patch that are coloured. */
const COLOURED = 3000;

/** @param {string[]} lines those of one file */
function file(lines) {
  const first = lines.findIndex((line) => line.startsWith("@@"));
  const [head, body] = first < 0 ? [lines, []] : [lines.slice(0, first), lines.slice(first)];
  const [, from, to] = /^diff --git "?a\/(.*?)"? "?b\/(.*?)"?\n/s.exec(head[0] ?? "") ?? [];
  const facts = head.filter((line) => /^(new file|deleted file|new mode|GIT binary)/.test(line));
  const [added, removed] = ["+", "-"].map((sign) => body.filter((line) => line.startsWith(sign)).length);
  const about = [...facts.map((line) => line.trim()), `+${added} −${removed}`].join(" · ");
  const title = h("summary", "", from === to ? (to ?? head[0]) : `${from} → ${to}`, " ", h("span", "muted", about));
  const spans = body.map((line) =>
    h("span", { "+": "added", "-": "removed", "@": "hunk" }[line.charAt(0)] ?? "", line),
  );
  return h("details", { class: "patch", open: true }, title, body.length > 0 && h("pre", "diff", ...spans));
}

/** @param {string} patch */
function coloured(patch) {
  const lines = patch.split(/(?<=\n)/);
  /** @type {string[][]} */
  const files = [];
  for (const line of lines.slice(0, COLOURED)) {
    if (line.startsWith("diff --git ") || files.length === 0) files.push([]);
    files.at(-1)?.push(line);
  }
  const rest = lines.slice(COLOURED).join("");
  return [...files.map(file), rest && block(rest)];
}

/** That of a step, a task or a task's gate. @param {string} run @param {string} key */
export function patchOf(run, key) {
  return get("diff", { run, key }).then(
    (text) => (text ? coloured(String(text)) : [h("p", "muted", "It changed no file.")]),
    (error) => [h("p", "why", messageOf(error))],
  );
}
