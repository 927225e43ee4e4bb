// The address says what is shown, so that Back, reload and bookmarks work.

/** @import { Route } from "./types" */

/** @returns {Route} */
export function route() {
  const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const { run = "", view = "", step = "", state = "", site = "" } = given;
  return { run, view, step, state, site };
}

/** The address of the same run with these changes. @param {Partial<Route>} changes */
export function link(changes) {
  const next = Object.entries("run" in changes ? changes : { ...route(), ...changes });
  return `#${new URLSearchParams(next.filter(([, value]) => value))}`;
}

/** Goes there, and adds nothing to the history. @param {Partial<Route>} changes */
export function go(changes) {
  location.replace(link(changes));
}
