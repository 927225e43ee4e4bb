// The inspector as a person uses it, on real runs in a real store.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { after, test } from "node:test";
import axe from "axe-core";
import { Scale } from "../../src/ui/page/scale.js";
import { Folder, launch } from "./support.js";

const browser = await launch();
after(() => browser.close());

function scenario(name, body) {
  test(name, { timeout: 180_000 }, async (t) => {
    const folder = new Folder();
    t.after(() => folder.close());
    await body(folder);
  });
}

/** A run that waits at a gate, with one failed branch. */
async function audit(folder, options) {
  assert.equal((await folder.run("audit", "pr/7 é", { files: 12 })).code, 3);
  const page = await folder.open(browser, options);
  await page.locator(".question").waitFor();
  return page;
}

const bar = (page, key) => page.locator(`.bar[data-key="${key}"]`);
const button = (page, name) => page.getByRole("button", { name, exact: true });
const tab = (page, name) => page.getByRole("tab", { name }).click();
const counted = (page, state, n) => page.locator(`[data-state=${state}] strong`, { hasText: new RegExp(`^${n}$`) });
const rows = (page) => page.locator(".row").evaluateAll((all) => all.map((row) => row.dataset.key));

scenario("the timeline, plan and costs agree with the store", async (folder) => {
  const page = await audit(folder);
  const { run, steps } = await folder.json("show", "pr/7 é", "--json");
  await Promise.all([counted(page, "done", 34).waitFor(), counted(page, "failed", 1).waitFor()]);

  const stages = await Promise.all([0, 1, 2].map((n) => bar(page, `q1/api_client.rs/a${n}`).boundingBox()));
  assert.ok(stages.every((box, n) => n === 0 || (box.y === stages[0].y && box.x > stages[n - 1].x)));
  assert.deepEqual(await page.locator(".phase .label").allTextContents(), ["Plan", "Review", "Report"]);

  assert.equal(await page.locator(".activity .muted").innerText(), "at most 12");

  await bar(page, "q1/api_client.rs/a0").click();
  await page.locator("#step h3").first().waitFor();
  assert.match(
    await page.locator("#step").innerText(),
    /Answer.*lock is held.*Request.*api_client.*Transcript.*read_file/s,
  );

  await page.locator("[data-state=failed]").click();
  await page.locator("[data-state=failed][aria-current=true]").waitFor();
  assert.deepEqual(await rows(page), ["q1/auth_limits.rs/a0"]);
  assert.match(await page.locator(".reason").innerText(), /overloaded/);

  await tab(page, "Cost");
  const large = steps.filter((step) => step.model === "sim/large").reduce((sum, step) => sum + step.cost, 0);
  assert.equal(await page.locator("tr:has-text('sim/large') td").last().innerText(), `$${large.toFixed(4)}`);
  assert.ok((await page.locator("#figures").innerText()).includes(`$${run.summary.spent.usd.toFixed(4)}`));

  await tab(page, "Plan");
  await page.locator(".graph").waitFor();
  assert.deepEqual(await page.locator(".pipeline .node strong").allTextContents(), [
    "finder",
    "skeptic",
    "writer",
    "approve",
  ]);
});

scenario("a script has no plan, and is drawn from its keys", async (folder) => {
  writeFileSync(
    `${folder.path}/twice.js`,
    `export const meta = { name: "twice", description: "Two stages" };
     const stage = (label) => (text) => agent(String(text), { label, model: "sim/small" });
     return await pipeline([1, 2, 3], stage("read"), stage("check"));`,
  );
  assert.equal((await folder.run("twice.js", "script", {})).code, 0);
  const page = await folder.open(browser);
  await counted(page, "done", 6).waitFor();
  assert.deepEqual(await rows(page), ["~p0", "~p0/0", "~p0/1", "~p0/2"]);
  await tab(page, "Plan");
  await page.locator(".graph").waitFor();
  assert.deepEqual(await page.locator(".node :is(strong, .count)").allTextContents(), ["read", "3", "check", "3"]);
});

scenario("a decision lets the run go on, in the name of who made it", async (folder) => {
  const page = await audit(folder);
  await button(page, "Approve").click();
  await page.locator("#next", { hasText: "resume" }).waitFor();
  assert.equal((await folder.json("resume", "pr/7 é")).length, 11);
  await page.locator(".pill.completed").waitFor();
  await bar(page, "q1/auth_session.rs/g3").click();
  await page.getByText("Decision by tester").waitFor();
  await tab(page, "Log");
  await page.getByText("files left out: 1").waitFor();
});

/** Decides the one card, and waits until it has gone. */
async function decide(page, title, choice, typed) {
  await page.getByRole("heading", { name: title }).waitFor();
  if (typed) await page.getByRole("textbox", { name: "Its result" }).fill(typed);
  await button(page, choice).click();
  await page.locator(".question").waitFor({ state: "detached" });
}

scenario("a step in doubt, and a writing step that has changed, are settled either way", async (folder) => {
  const resume = (note) => folder.start("resume", "news", "--args", JSON.stringify({ note })).ended;
  assert.equal((await folder.run("announce", "news", { note: "a" })).code, 3);
  const page = await folder.open(browser);
  const settle = async (note, title, choice, typed) => {
    assert.equal((await resume(note)).code, 3);
    await decide(page, title, choice, typed);
    return resume(note);
  };
  assert.equal((await settle("a", "Did send for everyone happen?", "Run it again")).code, 3);
  assert.equal((await settle("a", "Did send for everyone happen?", "It happened", "7")).out, '["a",7]\n');
  assert.equal((await settle("b", "Run editor again?", "Keep its result")).out, '["a",7]\n');

  await page.locator(".row", { hasText: /editor.*Kept by tester/ }).click();
  await page.locator("#step h3").first().waitFor();
  const kept = await page.locator("#step").innerText();
  assert.match(kept, /done, Kept by tester.*Tokens.*Answer.*Request/s);
  assert.doesNotMatch(kept, /ran again/);
  await page.keyboard.press("Escape");
  await page.locator(".row", { hasText: /send.*Kept by tester/ }).waitFor();
  assert.equal((await settle("c", "Run editor again?", "Run it again")).out, '["c",7]\n');
});

scenario("a step in doubt that did not happen fails", async (folder) => {
  assert.equal((await folder.run("announce", "news", { note: "a" })).code, 3);
  const page = await folder.open(browser);
  await decide(page, "Did send for everyone happen?", "It did not happen", "it bounced");
  assert.equal((await folder.start("resume", "news").ended).code, 1);
  await counted(page, "failed", 1).waitFor();
  await page.locator("#next", { hasText: "To retry" }).waitFor();
});

scenario("another item's result cannot be kept", async (folder) => {
  assert.equal((await folder.run("board", "pins", { notes: ["a"] })).code, 0);
  assert.equal((await folder.start("resume", "pins", "--args", '{"notes": ["b"]}').ended).code, 3);
  const page = await folder.open(browser);
  await page.locator(".question").waitFor();
  assert.deepEqual(await page.locator(".question button").allTextContents(), ["Run it"]);
  await decide(page, "Run pin too?", "Run it");
  assert.equal((await folder.start("resume", "pins").ended).code, 0);
});

scenario("the hint for failures is the command line's", async (folder) => {
  const page = await audit(folder);
  await button(page, "Approve").click();
  await page.locator("#next p", { hasText: /^To retry what failed: .* --retry-failed$/ }).waitFor();
  await folder.json("resume", "pr/7 é");
  await page.locator("#next p", { hasText: /^To retry what failed: .* resume 'pr\/7 é'$/ }).waitFor();
  const { out } = await folder.start("show", "pr/7 é").ended;
  assert.ok(out.endsWith(`${await page.locator("#next").innerText()}\n`));
});

scenario("of many questions the first are cards, and the rest are counted", async (folder) => {
  const script = `export const meta = { name: "many" };
    await pipeline([...Array(1000).keys()], (n) => approve("G3", n));`;
  writeFileSync(`${folder.path}/many.js`, script);
  assert.equal((await folder.run("many.js", "many", {})).code, 3);
  const page = await folder.open(browser);
  await page.getByText("980 more questions").waitFor();
  await button(page, "Approve").first().click();
  await page.getByText("979 more questions").waitFor();
  assert.equal(await page.locator(".question").count(), 20);
});

scenario("a double click approves one action, not the next as well", async (folder) => {
  await folder.run("audit", "two", { files: 48 }, "--concurrency", "48");
  const page = await folder.open(browser);
  const first = button(page, "Approve").first();
  // The second click comes the moment that the next card has moved up.
  await page.evaluate(() => {
    const again = new MutationObserver((changes) => {
      if (!changes.some((change) => change.removedNodes.length > 0)) return;
      again.disconnect();
      document.querySelector(".primary").click();
    });
    again.observe(document.getElementById("questions"), { childList: true });
  });
  await first.click();
  await counted(page, "waiting", 1).waitFor();
  await page.waitForResponse(/api\/steps/);
  assert.equal((await folder.json("questions", "two", "--json")).length, 1);
});

scenario("a rejection keeps what was typed while the page polls", async (folder) => {
  const page = await audit(folder);
  await page.getByRole("textbox", { name: "Reason" }).fill("a duplicate");
  await page.waitForResponse(/api\/steps/);
  await page.waitForResponse(/api\/steps/);
  await button(page, "Reject").click();
  await page.locator("#next").waitFor();
  assert.equal((await folder.json("resume", "pr/7 é")).length, 10);
  const gate = await folder.json("show", "pr/7 é", "q1/auth_session.rs/g3", "--json");
  assert.deepEqual(gate.decision.decision, { reject: "a duplicate" });
});

scenario("markup stays text everywhere, a diff is shown, and an answer keeps its digits", async (folder) => {
  const note = '<img src=x onerror="document.title=1"> **bold** \u202Egnp.exe';
  folder.makeRepository();
  assert.equal((await folder.run("edit", "<b>id</b>", { note }, "--allow-writes")).code, 3);
  const page = await folder.open(browser);
  await bar(page, "a0").click();
  const spelled = note.replace("\u202E", "\\u{202e}");
  assert.equal((await page.locator(".diff .added").innerText()).trim(), `+${spelled}`);
  assert.equal(await page.locator("h1").innerText(), "<b>id</b>");
  assert.equal(await page.locator("main img, aside img, b").count(), 0);
  assert.ok(!(await page.locator("body").textContent()).includes("\u202E"));

  const answer = async (text) => {
    await page.getByRole("textbox", { name: "Your answer" }).fill(text);
    await button(page, "Answer").click();
  };
  await answer("seven");
  await page.locator(".question .why", { hasText: "not JSON" }).waitFor();
  await answer('"seven"');
  await page.locator(".question .why", { hasText: "does not fit" }).waitFor();
  await answer("9007199254740993");
  await page.locator("#next").waitFor();
  assert.equal((await folder.start("resume", "<b>id</b>").ended).out, "9007199254740993\n");
  await tab(page, "Input and result");
  await page.locator("#panel pre", { hasText: "9007199254740993" }).waitFor();
});

scenario("a run in another process is followed and stopped", async (folder) => {
  await folder.run("wide", "first", { items: 1 });
  const page = await folder.open(browser);
  await page.locator("h1", { hasText: "first" }).waitFor();
  const running = folder.run("audit", "live", { files: 300 }, "--concurrency", "2");
  await page.getByRole("link", { name: /live/ }).click();
  await counted(page, "running", 2).waitFor();
  await page.locator(".bar.running").first().waitFor();
  await button(page, "Stop").click();
  await button(page, "Stop the run").click();
  assert.equal((await running).code, 1);
  await page.locator(".pill.stopped").waitFor();
  await counted(page, "running", 0).waitFor();

  folder.server.kill();
  await page.getByRole("alert").filter({ hasText: "not answering" }).waitFor();
});

scenario("the link's token is in no address or request but its own, and works once", async (folder) => {
  const page = await audit(folder);
  const [origin, token] = folder.link.split("/#token=");
  assert.ok(!page.url().includes(token));
  await page.reload();
  await page.locator(".question").waitFor();
  const all = await Promise.all(folder.requests.map(async (it) => [it.url(), await it.allHeaders()]));
  assert.ok(all.every(([url, headers]) => url.startsWith(origin) && !headers.referer && !headers.cookie));
  const told = all.filter((request) => JSON.stringify(request).includes(token));
  assert.deepEqual(
    told.map(([url]) => url),
    [`${origin}/api/session`],
  );

  const other = await browser.newPage();
  await other.goto(folder.link);
  await other.getByText("Each link works once").waitFor();
  assert.equal(await other.locator(".run").count(), 0);
  await other.close();
});

scenario("a keyboard is enough", async (folder) => {
  const page = await audit(folder);
  const press = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  const tabTo = async (selector) => {
    for (let n = 0; !(await page.locator(`${selector}:focus`).count()); n++) {
      assert.ok(n < 40, `Tab does not reach ${selector}`);
      await press("Tab");
    }
  };
  await tabTo("#rows");
  await press("ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowDown", "ArrowDown", "Enter");
  await page.locator("#step h2", { hasText: "skeptic" }).waitFor();
  await press("Escape", "+");
  await page.locator("#step").waitFor({ state: "hidden" });
  await button(page, "Show all time").waitFor();
  await press("0", "/");
  await page.keyboard.type("overloaded");
  assert.deepEqual(await rows(page), ["q1/auth_limits.rs/a0"]);
  await tabTo("[role=tab]");
  await press("ArrowRight");
  await page.locator(".graph").waitFor();
  await tabTo(".primary");
  await page.locator(".primary[aria-disabled=false]").waitFor();
  await press("Enter");
  await page.locator("#next").waitFor();
});

for (const colorScheme of ["light", "dark"]) {
  scenario(`axe finds no fault in ${colorScheme}`, async (folder) => {
    const page = await audit(folder, { colorScheme, viewport: { width: 1600, height: 900 } });
    await page.evaluate(axe.source);
    await bar(page, "a0").click();
    await page.locator("#step h3").first().waitFor();
    for (const view of ["Timeline", "Plan", "Cost"]) {
      await tab(page, view);
      await page.getByRole("tabpanel", { name: view }).waitFor();
      const { violations } = await page.evaluate(() => globalThis.axe.run({ preload: false }));
      assert.deepEqual(
        violations.flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html}`)),
        [],
      );
    }
  });
}

scenario("an agent's calls nest under it, and its text is shown as it is written, as text", async (folder) => {
  const markup = '<img src=x onerror="document.title=1"><b>Dear</b>\x1b[2J\u202e';
  const spelled = '<img src=x onerror="document.title=1"><b>Dear</b>\\u{1b}[2J\\u{202e}';
  const letter = `${markup}\n${Array.from({ length: 2000 }, (_, n) => `w${n}`).join(" ")}`;
  assert.equal((await folder.run("support", "s", { letter })).code, 3);
  const page = await folder.open(browser);
  const drawer = page.locator("#step");
  await counted(page, "waiting", 1).waitFor();
  assert.deepEqual(await rows(page), ["a0", "a0/t1/0", "a0/t2/0"]);
  assert.match(await page.locator(".row").first().innerText(), /clerk.*turn 2 · refund.*\$0\.02/s);
  await page.locator(".row .twist").first().click();
  assert.deepEqual(await rows(page), ["a0"]);
  await page.locator("#rows").press("ArrowRight");
  await page.locator('.row[data-key="a0/t1/0"] .label').click();
  await drawer.getByText(spelled).waitFor();

  await page.locator('.row[data-key="a0"] .label').click();
  await drawer.locator("h2", { hasText: "clerk" }).waitFor();
  assert.match(await drawer.innerText(), /waiting.*Turn\s+2\s+At\s+refund.*Directory.*\$0\.02.*call lookup.*Dear/s);
  await page.locator(".primary[aria-disabled=false]").click();
  await page.locator("#next").waitFor();

  const run = folder.start("resume", "s");
  const text = drawer.locator("section:has(h3:text('Text so far')) pre");
  await text.getByText("w0").waitFor();
  const call = drawer.locator("details").first();
  await call.locator("summary").click();
  const next = (await text.innerText()).split(" ").length + 5;
  await text.getByText(`w${next} `).waitFor();
  assert.equal(await call.getAttribute("open"), null);
  assert.ok((await text.innerText()).startsWith(`${spelled}\nw0 w1 `));
  assert.equal(await page.locator("#step img, #step b").count(), 0);
  await page.evaluate(axe.source);
  assert.deepEqual((await page.evaluate(() => globalThis.axe.run({ preload: false }))).violations, []);

  run.kill("SIGKILL");
  await counted(page, "interrupted", 1).waitFor();
  await drawer.locator("dd", { hasText: "interrupted" }).waitFor();
  assert.match(await drawer.innerText(), /Text so far.*w0.*Transcript.*call refund/s);
  await tab(page, "Cost");
  await page.locator("tr:has-text('clerk')").waitFor();
  assert.deepEqual((await page.locator("tr:has-text('clerk') td").allInnerTexts()).slice(-3), ["1", "2K", "$0.02"]);
});

scenario("only the rows in view exist, and they are the right ones", async (folder) => {
  await folder.run("wide", "wide", { items: 3000 }, "--max-agents", "6000", "--concurrency", "256");
  const page = await folder.open(browser);
  await counted(page, "done", "6,000").waitFor();
  for (const first of [1500, 1490, 1520, 100]) {
    await page.locator("#rows").evaluate((list, row) => list.scrollTo(0, row * 26), first);
    await page.waitForFunction((row) => document.querySelector(".row").id === `row-${row - 12}`, first);
    const keys = await rows(page);
    assert.ok(keys.length < 80);
    assert.deepEqual(
      keys,
      Array.from(keys, (_, n) => `q0/${first - 13 + n}`),
    );
  }
  await page.locator("#rows").press("End");
  assert.equal(await page.locator(".cursor").getAttribute("data-key"), "q0/2999");
});

test("a pause of days takes little of the axis", () => {
  const day = 86_400_000;
  const steps = [0, 3 * day].map((start) => ({ kind: "step", start, end: start + 10_000 }));
  const scale = new Scale(steps, 9 * day);
  const shares = [0, 10_000, day, 3 * day, 3 * day + 10_000, Infinity].map((time) => scale.at(time));
  assert.deepEqual(shares, shares.toSorted());
  assert.ok(shares[1] > 0.45 && shares[3] < 0.55 && shares[5] === 1, `${shares}`);
});

scenario("a supervised task is reviewed beside its diff, and sent back", async (folder) => {
  folder.makeRepository();
  const task = `[[task]]
    id = "note"
    repo = "."
    goal = "Write <b>a note</b>"
    worker = "sim/instant"
    writable = ["NOTE.md"]
    verify = ["test -s NOTE.md"]
    publish.merge = "master"`;
  writeFileSync(`${folder.path}/tasks.toml`, task);
  assert.equal((await folder.start("supervise", "tasks.toml", "--id", "r").ended).code, 3);
  const page = await folder.open(browser);
  await page.locator(".question .added", { hasText: "+Write <b>a note</b>" }).waitFor();
  assert.match(await page.locator(".question .patch summary").innerText(), /^NOTE.md new file/);

  await tab(page, "Tasks");
  await page.locator(".tasks summary").click();
  await page.locator(".tasks .added").first().waitFor();
  assert.match(await page.locator(".tasks tbody tr").innerText(), /^note\s+accepted\s+1\s/);

  await button(page, "Request changes").click();
  await page.locator(".question .why", { hasText: "Say what" }).waitFor();
  await page.locator(".question textarea").fill("Be kinder");
  await button(page, "Request changes").click();
  await page.locator(".question").waitFor({ state: "detached" });
  assert.equal((await folder.start("resume", "r").ended).code, 3);
  await page.locator(".question .added", { hasText: "tester asks for changes: Be kinder" }).waitFor();
});
