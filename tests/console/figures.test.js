import assert from "node:assert/strict";
import { test } from "node:test";
import { exactSize, exactSpan, indented, parseSize, parseSpan, span } from "../../broker/console/format.js";
import { fromText, KINDS } from "../../broker/console/policies.js";
import { timeScale } from "../../broker/console/scale.js";
import { doesHarm, hasOutgrown } from "../../broker/console/verdict.js";

test("sizes and spans are read as the command line reads them", () => {
  for (const text of ["10G", "10gb", "10 GiB", "10240M", "10737418240"]) assert.equal(parseSize(text), 10 * 2 ** 30);
  for (const text of ["G", "-2", "1.5", "1,5G", "10X", "1e3", "99999999P"]) assert.equal(parseSize(text), undefined);
  for (const text of ["5400", "90m", "1h30m", "1H 30m", "1.5h"]) assert.equal(parseSpan(text), 5_400_000);
  for (const text of ["", "m", "1m15d", "1h30", "1 0s", "3x", "6M", "1y6m"]) assert.equal(parseSpan(text), undefined);
  assert.deepEqual([parseSize("0.0001K"), parseSpan("500ms"), parseSpan("1m5ms")], [1, 500, 60_005]);
});

test("a bare number is refused where other tools would read it in another unit", () => {
  const fields = (name) => KINDS.find((kind) => kind.name === name).fields;
  const [[time, size], [ttl], [expiry]] = ["retention", "message_ttl", "subscription_expiry"].map(fields);
  for (const field of [time, size, expiry]) assert.throws(() => fromText(field, "365"), /write a/);
  assert.deepEqual([fromText(time, "0"), fromText(size, "365B"), fromText(ttl, "120")], [0, 365, 120_000]);
});

test("a value that is put into a form comes back the same", () => {
  for (const value of [0, 1, 1023, 1024, 1536, 90_061_001, 2 ** 30, 2 ** 40 + 1, 2 ** 53 - 1]) {
    assert.deepEqual([parseSize(exactSize(value)), parseSpan(exactSpan(value))], [value, value]);
  }
  assert.deepEqual([-5, 59_700, 65_000, 3_634_000, 604_000_000].map(span), ["1s", "1m", "1m 5s", "1h 1m", "7d"]);
});

test("the time axis is exact between neighbours, and even across what was not sampled", () => {
  const samples = [
    [11, 1000, 110],
    [12, 2000, 120],
    [22, 5000, 220],
  ];
  const scale = timeScale({ fence: 100, end: 220, samples });
  assert.deepEqual([100, 110, 170, 220].map(scale.at), [0, 0.25, 0.625, 1]);
  assert.deepEqual([0, 0.2, 0.625, 1].map(scale.placeAt), [100, 110, 170, 220]);
  assert.equal(timeScale({ fence: 100, end: 110, samples: samples.slice(0, 1) }), undefined);
});

test("an export is indented without a change to its strings or numbers", () => {
  const value = { 'a":{,\\': [1, [], { b: null }], c: {} };
  assert.equal(indented(JSON.stringify(value)), JSON.stringify(value, null, 2));
  assert.equal(indented("[9223372036854775807]"), "[\n  9223372036854775807\n]");
});

test("an aborted transaction is harm, and counts once however many topics name it", () => {
  const topic = (aborted_transactions) => ({ messages: 0, bytes: 0, subscriptions: [], aborted_transactions });
  const preview = (...lists) => ({ topics: lists.map(topic) });
  assert.deepEqual([preview(undefined), preview(["3:7"])].map(doesHarm), [false, true]);
  assert.ok(!hasOutgrown(preview(["3:7"], ["3:7"]), preview(["3:7"])));
  assert.ok(hasOutgrown(preview(["3:7"], ["4:8"]), preview(["3:7"])));
});
