// The scheduled backups of metadata, and the export of the configuration.

import { call, callForText, reasonOf } from "./api.js";
import { button, card, empty, h, notice, patch, saveJson, table } from "./dom.js";
import { exactSpan, indented, moment, size, span } from "./format.js";
import { live } from "./live.js";

/** Each look lists the object store. */
const PERIOD = 15_000;
const LISTED_MAX = 10;
/** As in the alert. */
const INTERVALS_MAX = 2;

/** @param {BackupStatus} status */
function draw({ interval_ms, backups, error }) {
  if (interval_ms === null) return empty("No backups are scheduled", "Start the brokers with --backup-url.");
  const latest = backups.at(-1);
  const age = latest && Date.now() - latest.taken_at;
  const isLate = age === undefined || age > INTERVALS_MAX * interval_ms;
  const state = age === undefined ? "There is no backup yet." : `The latest backup is ${span(age)} old.`;
  const rows = backups
    .slice(-LISTED_MAX)
    .reverse()
    .map((one) => [moment(one.taken_at), h("bdi", {}, one.name), size(one.bytes)]);
  return [
    notice(isLate ? "warn" : "good", h("strong", {}, state), ` One is due every ${exactSpan(interval_ms)}.`),
    error && notice("bad", `The last try failed: ${error}.`),
    rows.length > 0 && table([["Taken"], ["Name", "roomy"], ["Size", "number"]], rows),
  ];
}

/** @param {Visit} visit */
export function backupsCard({ who, signal }) {
  const problem = h("div", { role: "alert" });

  async function download() {
    patch(problem);
    try {
      saveJson(`${who.cluster}.json`, indented(await callForText("geminga/v1/config", { signal })), signal);
    } catch (error) {
      patch(problem, notice("bad", `The configuration could not be exported: ${reasonOf(error)}.`));
    }
  }

  const status = live(signal, PERIOD, (signal) => call("geminga/v1/metadata/backups", { signal }), draw);
  return card("Backups", button("Download the configuration", download), problem, status.element);
}
