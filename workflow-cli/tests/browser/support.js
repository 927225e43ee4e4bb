// The `simulation` example in a folder of its own, and Chromium on its inspector.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

const PROGRAM = resolve(process.env.SIMULATION ?? `${import.meta.dirname}/../../../target/debug/examples/simulation`);

export function launch() {
  const executablePath = process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  return chromium.launch({ executablePath, args: ["--disable-quic"], ignoreDefaultArgs: ["--hide-scrollbars"] });
}

export class Folder {
  path = mkdtempSync(join(tmpdir(), "inspector "));
  children = [];
  /** What the browser complained of: script errors, and breaches of the content security policy. */
  faults = [];
  requests = [];

  #options = { cwd: this.path, env: { PATH: process.env.PATH, HOME: this.path } };

  /** Starts the program. `ended` gives its exit code and stdout. */
  start(...args) {
    const child = spawn(PROGRAM, args, { ...this.#options, stdio: ["ignore", "pipe", "ignore"] });
    const chunks = [];
    child.stdout.on("data", (chunk) => chunks.push(chunk));
    child.ended = once(child, "close").then(([code]) => ({ code, out: Buffer.concat(chunks).toString() }));
    this.children.push(child);
    return child;
  }

  run(workflow, id, input, ...options) {
    return this.start("run", workflow, "--id", id, "--args", JSON.stringify(input), ...options).ended;
  }

  async json(...args) {
    const { code, out } = await this.start(...args).ended;
    assert.equal(code, 0);
    return JSON.parse(out);
  }

  makeRepository() {
    const git = (...args) => execFileSync("git", args, { ...this.#options, stdio: "ignore" });
    git("init");
    git("-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--allow-empty", "-m", "Start");
  }

  /** Starts the inspector, and gives its link. */
  async serve() {
    this.server = this.start("ui", "--by", "tester");
    const failed = this.server.ended.then(() => assert.fail("the inspector ended"));
    [this.link] = await Promise.race([once(createInterface(this.server.stdout), "line"), failed]);
    return this.link;
  }

  async newPage(browser, options = {}) {
    this.context = await browser.newContext({ viewport: { width: 1440, height: 900 }, ...options });
    this.context.setDefaultTimeout(60_000);
    const page = await this.context.newPage();
    page.on("pageerror", (error) => this.faults.push(error.stack));
    page.on(
      "console",
      (it) => it.type() === "error" && !/^Failed to load/.test(it.text()) && this.faults.push(it.text()),
    );
    page.on("request", (request) => this.requests.push(request));
    return page;
  }

  async open(browser, options) {
    const page = await this.newPage(browser, options);
    await page.goto(await this.serve());
    return page;
  }

  async close() {
    await this.context?.close();
    for (const child of this.children) child.kill("SIGKILL");
    await Promise.all(this.children.map((child) => child.ended));
    rmSync(this.path, { recursive: true });
    assert.deepEqual(this.faults, []);
  }
}
