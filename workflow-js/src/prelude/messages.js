// `receive`. A promise cannot be cancelled, so the host's request for a message outlives a race that
// it has lost. What comes of it goes to the next `receive` of that name, and never to the loser.

import { request, setTimeout } from "./calls.js";
import { check } from "./values.js";

/**
 * @import { Settle } from "./state.js"
 * @typedef {{ receiver: Receiver | null }} Request One that the host has, and whom it is for.
 * @typedef {{ limit: number | null, request: Request | null, resolve: Settle, reject: Settle }} Receiver
 */

/**
 * A promise that knows whether anything still waits for it.
 * @extends {Promise<any>}
 */
class Receipt extends Promise {
  holders = 0;
  isDropped = false;
  /** @type {(isWanted: boolean) => void} */
  onChange = () => {};

  static get [Symbol.species]() {
    return Promise;
  }

  /** @param {number} change */
  hold(change) {
    this.holders += change;
    if (this.isDropped === (this.holders === 0)) return;
    this.isDropped = !this.isDropped;
    this.onChange(!this.isDropped);
  }

  /** @param {any} [onValue] @param {any} [onError] @returns {any} */
  // biome-ignore lint/suspicious/noThenProperty: `await` calls this, which is how it counts holders.
  then(onValue, onError) {
    this.hold(1);
    const next = new Receipt((/** @type {Settle} */ resolve) =>
      resolve(super.then(onValue, onError)),
    );
    next.onChange = (isWanted) => this.hold(isWanted ? 1 : -1);
    return next;
  }
}

/** @param {unknown} value It was in a race, which is over. */
export function release(value) {
  if (value instanceof Receipt) value.hold(-1);
}

/** The receivers of one name. */
class Mailbox {
  /** @type {unknown[]} What has come while nothing waited for it. */
  messages = [];
  /** @type {Set<Receiver>} */
  waiting = new Set();
  /** @type {Set<Receiver>} Those of them that have no request. */
  unserved = new Set();
  /** @type {Set<Request>} Those with no receiver and no timeout. */
  spare = new Set();

  /** @param {string} name */
  constructor(name) {
    this.name = name;
  }

  /** @param {Receiver} receiver */
  add(receiver) {
    this.waiting.add(receiver);
    if (!receiver.request) this.unserved.add(receiver);
    this.serve();
  }

  /** @param {Receiver} receiver */
  remove(receiver) {
    this.waiting.delete(receiver);
    this.unserved.delete(receiver);
    // One with a timeout keeps its request, and so its deadline.
    if (!receiver.request || receiver.limit !== null) return;
    this.spare.add(receiver.request);
    receiver.request.receiver = null;
    receiver.request = null;
  }

  serve() {
    if (this.messages.length > 0) {
      // In a turn of its own, so that a race is over before a second of its promises settles.
      if (this.waiting.size > 0) setTimeout(() => this.handOver(null));
      return;
    }
    for (const receiver of this.unserved) {
      const [spare] = receiver.limit === null ? this.spare : [];
      receiver.request = spare ?? this.ask(receiver.limit);
      receiver.request.receiver = receiver;
      this.spare.delete(receiver.request);
    }
    this.unserved.clear();
  }

  /** @param {number | null} limit */
  ask(limit) {
    /** @type {Request} */
    const asked = { receiver: null };
    const end = () => {
      this.spare.delete(asked);
      if (asked.receiver) asked.receiver.request = null;
      return asked.receiver;
    };
    request(() => ({ receive: [this.name, limit] })).then(
      (message) => {
        this.messages.push(message);
        this.handOver(end());
      },
      (error) => {
        const receiver = end();
        if (receiver) this.remove(receiver);
        receiver?.reject(error);
      },
    );
    return asked;
  }

  /** @param {Receiver | null} preferred */
  handOver(preferred) {
    const [first] = this.waiting;
    const receiver = preferred && this.waiting.has(preferred) ? preferred : first;
    if (!receiver || this.messages.length === 0) return;
    this.remove(receiver);
    receiver.resolve(this.messages.shift());
    this.serve();
  }
}

/** @type {Map<string, Mailbox>} */
const mailboxes = new Map();

/**
 * @param {string} name
 * @param {{ timeoutMs?: number }} [options]
 */
export function receive(name, options) {
  /** @type {(isWanted: boolean) => void} */
  let onChange = () => {};
  const receipt = new Receipt((/** @type {Settle} */ resolve, /** @type {Settle} */ reject) => {
    check(typeof name === "string", "receive() takes a name, which is a string");
    const limit = options?.timeoutMs ?? null;
    const isLimit = limit === null || (Number.isSafeInteger(limit) && limit >= 0);
    const isOptions = options === undefined || typeof options === "object";
    check(isLimit && isOptions, "receive() takes { timeoutMs }, a whole number of milliseconds");
    const mailbox = mailboxes.get(name) ?? new Mailbox(name);
    mailboxes.set(name, mailbox);
    /** @param {Settle} settle @returns {Settle} */
    const last = (settle) => (value) => {
      receipt.onChange = () => {};
      settle(value);
    };
    const receiver = { limit, request: null, resolve: last(resolve), reject: last(reject) };
    onChange = (isWanted) => (isWanted ? mailbox.add(receiver) : mailbox.remove(receiver));
    mailbox.add(receiver);
  });
  receipt.onChange = onChange;
  return receipt;
}
