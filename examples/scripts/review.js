// workflow run examples/scripts/review.js --model MODEL --args '{"files": ["src/main.rs"]}'

export const meta = {
  name: "review",
  description: "Finds bugs in files, and keeps those that most of three skeptics confirm",
  phases: [
    { title: "Find", detail: "One reader for each file" },
    { title: "Verify", detail: "Three votes on each finding" },
  ],
};

/** @typedef {{ line: number, claim: string }} Bug */

const FINDINGS = {
  type: "object",
  required: ["bugs"],
  properties: {
    bugs: {
      type: "array",
      maxItems: 5,
      items: {
        type: "object",
        required: ["line", "claim"],
        properties: { line: { type: "integer" }, claim: { type: "string" } },
      },
    },
  },
};
const VERDICT = { type: "object", required: ["real"], properties: { real: { type: "boolean" } } };

/** @type {string[]} */
const files = args?.files ?? [];
if (files.length === 0) throw new Error('name some files: --args \'{"files": ["src/main.rs"]}\'');

/**
 * @param {string} file
 * @param {Bug} bug
 */
async function verify(file, bug) {
  const prompt = `Read ${file} and try to refute this claim about line ${bug.line}: ${bug.claim}`;
  const vote = () => agent(prompt, { schema: VERDICT, agentType: "Explore", phase: "Verify" });
  const votes = await parallel([vote, vote, vote]);
  return votes.filter((it) => it?.real).length >= 2 ? [{ file, ...bug }] : [];
}

// A file's findings are verified while other files are still being read.
const reviewed = await pipeline(
  files,
  (file) =>
    agent(`Read ${file} and list its bugs.`, {
      schema: FINDINGS,
      agentType: "Explore",
      label: file,
      phase: "Find",
    }),
  (/** @type {{ bugs: Bug[] } | null} */ found, file) =>
    found && Promise.all(found.bugs.map((bug) => verify(file, bug))),
);

// @ts-expect-error: a script is the body of a function
return {
  bugs: reviewed.flatMap((bugs) => bugs?.flat() ?? []),
  unread: files.filter((_, index) => reviewed[index] === null),
};
