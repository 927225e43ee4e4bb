// How long large runs take to open, and how evenly they scroll. See docs/speed.md.

import { writeFileSync } from "node:fs";
import { Folder, launch } from "./support.js";

const ROUNDS = 7;
const [browser, folder] = [await launch(), new Folder()];
const spread = (values) => {
  const sorted = values.toSorted((a, b) => a - b);
  const at = (share) => sorted[Math.round(share * (sorted.length - 1))].toFixed(1);
  return `min ${at(0)}, median ${at(0.5)}, 95% ${at(0.95)}, max ${at(1)} ms`;
};

/** Runs in the page: the times between frames while the list moves by `pixels` in each. */
async function scroll(pixels) {
  const [list, times] = [document.getElementById("rows"), []];
  for (let frame = 0; frame <= 300; frame++) {
    times.push(await new Promise(requestAnimationFrame));
    list.scrollTop += pixels;
  }
  return times.slice(1).map((time, n) => time - times[n]);
}

/** Runs in the page: notes when the first frame with bars in it has been drawn. */
function watch() {
  globalThis.opened = new Promise((resolve) => {
    const look = () =>
      document.querySelector(".bar") ? setTimeout(() => resolve(performance.now())) : requestAnimationFrame(look);
    look();
  });
}

/** Opens the newest run several times, and gives the last page. */
async function open(name) {
  const opened = [];
  let page;
  for (let round = 0; round < ROUNDS; round++) {
    await folder.context?.close();
    folder.server?.kill();
    page = await folder.newPage(browser);
    await page.addInitScript(watch);
    await page.goto(await folder.serve(), { waitUntil: "commit" });
    opened.push(await page.evaluate(() => globalThis.opened));
  }
  console.log(`open ${name}, with a new server and a new tab: ${spread(opened)}`);
  return page;
}

async function script(id, body) {
  writeFileSync(`${folder.path}/job.js`, `export const meta = { name: "job" };\n${body}`);
  await folder.run("job.js", id, {});
}

try {
  await script("gates", 'await pipeline([...Array(10_000).keys()], (n) => approve("G3", n));');
  await open("10,000 waiting gates");
  await script("answers", 'await parallel(Array(200).fill(() => agent("A line. ".repeat(125_000))));');
  await open("200 answers of 1 MB");

  await folder.run("wide", "wide", { items: 50_000 }, "--max-agents", "100000", "--concurrency", "1000");
  const page = await open("100,000 steps");
  console.log(`steps: ${await page.locator("[data-state=done] strong").innerText()}`);
  for (const pixels of [100, 3000]) {
    console.log(`frames at ${pixels} px each: ${spread(await page.evaluate(scroll, pixels))}`);
  }
} finally {
  await folder.close();
  await browser.close();
}
