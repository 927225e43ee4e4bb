// workflow run examples/scripts/announce.js --model MODEL --args '{"changes": "Search is faster."}'

export const meta = {
  name: "announce",
  description: "Drafts an announcement three ways, picks one, and waits for a person to approve it",
  phases: [{ title: "Draft" }, { title: "Choose" }],
};

/** @type {string} */
const changes = args?.changes ?? (await ask("What has changed?"));

phase("Draft");
const written = await parallel(
  ["plain", "warm", "technical"].map(
    (tone) => () => agent(`Announce this in two ${tone} sentences:\n\n${changes}`, { label: tone }),
  ),
);
const drafts = written.filter((draft) => draft !== null);
if (drafts.length === 0) throw new Error("no draft was written");

phase("Choose");
const listed = drafts.map((draft, index) => `Draft ${index}: ${draft}`).join("\n\n");
const choice = await agent(`Which draft is the clearest?\n\n${listed}`, {
  label: "judge",
  schema: {
    type: "object",
    required: ["best"],
    properties: { best: { enum: [...drafts.keys()] } },
  },
});

// The run waits here, and no process needs to stay up.
// @ts-expect-error: a script is the body of a function
return await approve("G2", { publish: drafts[choice?.best ?? 0] });
