// How long a run of 100,000 steps takes to open, and how evenly it scrolls. See docs/inspector.md.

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

try {
  await folder.run("wide", "wide", { items: 50_000 }, "--max-agents", "100000", "--concurrency", "1000");
  const opened = [];
  let page;
  for (let round = 0; round < ROUNDS; round++) {
    await folder.context?.close();
    page = await folder.newPage(browser);
    await page.addInitScript(watch);
    await page.goto(await folder.serve(), { waitUntil: "commit" });
    opened.push(await page.evaluate(() => globalThis.opened));
  }
  console.log(`steps: ${await page.locator("[data-state=done] strong").innerText()}`);
  console.log(`open, with a new server and a new tab: ${spread(opened)}`);
  for (const pixels of [100, 3000]) {
    console.log(`frames at ${pixels} px each: ${spread(await page.evaluate(scroll, pixels))}`);
  }
} finally {
  await folder.close();
  await browser.close();
}
