// What a dry run comes to: in words, and as figures that tell whether it is out of date.

import { h, notice } from "./dom.js";
import { cause, counted, exactSpan, size } from "./format.js";

const LOSSES_MAX = 4;
const REPLICATOR = /^pulsar\.repl\./;
/** A loss may grow by this much between a dry run and its Apply, as it does on the command line. */
const GROWTH_MAX = 1.25;

/**
 * One that has sent to several of the topics counts once.
 * @param {TopicPreview[]} topics
 */
const abortedIn = (topics) => [...new Set(topics.flatMap((topic) => topic.aborted_transactions ?? []))];

/** @param {string[]} names */
const listed = (names) => `${names.slice(0, LOSSES_MAX).join(", ")}${names.length > LOSSES_MAX ? " and others" : ""}`;

/** @param {TopicPreview[]} topics */
function harmTo(topics) {
  const sum = (/** @type {(topic: TopicPreview) => number | boolean | undefined} */ part) =>
    topics.reduce((sum, topic) => sum + Number(part(topic) ?? 0), 0);
  return {
    messages: sum((topic) => topic.messages),
    bytes: sum((topic) => topic.bytes),
    inViews: sum((topic) => topic.compacted?.messages),
    unacked: sum((topic) => topic.subscriptions.reduce((sum, loss) => sum + loss.messages, 0)),
    subscriptions: sum((topic) => topic.deleted_subscriptions?.length),
    topics: sum((topic) => topic.deletes_topic),
    refusing: sum((topic) => !!topic.producer_refusal),
    producers: sum((topic) => topic.stopped_producers?.length),
    erased: sum((topic) => topic.erased_messages),
    erasedBytes: sum((topic) => topic.erased_bytes),
    erasedTopics: sum((topic) => topic.erases_topic),
    transactions: abortedIn(topics).length,
  };
}

/** @param {TopicPreview[]} topics */
const onResume = (topics) => topics.flatMap((topic) => topic.on_resume ?? []);

/** @param {TopicPreview[]} topics */
const onRelease = (topics) => topics.flatMap((topic) => topic.on_release ?? []);

/** @param {Preview} preview */
const figures = ({ topics, erased = 0 }) => [
  erased,
  ...[topics, onResume(topics), onRelease(topics)].flatMap((some) => Object.values(harmTo(some))),
];

/** @param {Preview} preview */
export const doesHarm = (preview) => figures(preview).some((figure) => figure > 0);

/**
 * @param {Preview} latest
 * @param {Preview} earlier
 */
export function hasOutgrown(latest, earlier) {
  const before = figures(earlier);
  return figures(latest).some((figure, kind) => figure > (before[kind] ?? 0) * GROWTH_MAX);
}

/** @param {TopicPreview[]} topics */
function sideEffects(topics) {
  const harm = harmTo(topics);
  const kept = topics.reduce((sum, topic) => sum + (topic.compacted?.kept_messages ?? 0), 0);
  const names = topics.flatMap((topic) => topic.deleted_subscriptions ?? []);
  const named = topics.length === 1 && names.length <= LOSSES_MAX;
  const aborted = listed(abortedIn(topics));
  return [
    harm.erased > 0 &&
      ` ${size(harm.erasedBytes)} in ${counted(harm.erased, "message")} that can still be brought back would be erased for good.`,
    harm.erasedTopics > 0 && ` ${counted(harm.erasedTopics, "deleted topic")} could no longer be undeleted.`,
    harm.inViews > 0 && ` Compacted views would lose ${counted(harm.inViews, "message")}.`,
    kept > 0 && ` Compacted views would keep ${counted(kept, "message")} that the log has not.`,
    named
      ? names.map((name) => [" The subscription ", h("bdi", "name", name), " would be deleted."])
      : names.length > 0 && ` ${counted(names.length, "subscription")} would be deleted.`,
    harm.topics > 0 && ` ${counted(harm.topics, "topic")} would be deleted as inactive.`,
    harm.transactions === 1 && ` The transaction ${aborted} would be aborted, with all that it has sent to any topic.`,
    harm.transactions > 1 &&
      ` ${counted(harm.transactions, "transaction")} would be aborted, with all that they have sent to any topic: ${aborted}.`,
    harm.refusing > 0 &&
      ` ${counted(harm.refusing, "topic")} would refuse producers, which stops ${counted(harm.producers, "producer")} now.`,
  ];
}

/** @param {TopicPreview[]} topics Those that lose messages. */
function wayBack(topics) {
  const windows = topics.flatMap((topic) => topic.undo_window_ms || []);
  if (windows.length === 0) return null;
  const shortest = windows.reduce((least, window) => Math.min(least, window));
  const where = windows.length < topics.length ? `On ${windows.length} of them, it` : "It";
  return ` ${where} could be undone for ${windows.some((it) => it > shortest) ? "at least " : ""}${exactSpan(shortest)}.`;
}

/** @param {TopicPreview[]} topics */
function heldBack(topics) {
  const names = [...new Set(topics.flatMap((topic) => (topic.on_release && topic.legal_holds) || []))];
  return names.length === 1
    ? `The legal hold ${listed(names)} keeps it for now. Once that is released`
    : `The legal holds ${listed(names)} keep it for now. Once they are released`;
}

/**
 * @param {string} when
 * @param {TopicPreview[]} topics
 */
function putOff(when, topics) {
  if (topics.length === 0) return null;
  const { messages, bytes, unacked } = harmTo(topics);
  return [
    ` ${when}, ${size(bytes)} in ${counted(messages, "message")} would go.`,
    unacked > 0 && ` Subscriptions would lose ${counted(unacked, "unacknowledged message")}.`,
    sideEffects(topics),
  ];
}

/**
 * @param {Preview} preview
 * @param {Level} level
 */
export function verdict(preview, level) {
  const { messages, bytes, topics } = preview;
  const losses = topics.flatMap((topic) => topic.subscriptions);
  const [losers, overriding] = [topics.filter((it) => it.messages > 0), topics.filter((it) => it.overridden).length];
  const isOne = level === "topic" && topics.length === 1;
  const [limit, noun] = [losers[0]?.limit, level === "topic" ? "partition" : "topic"];
  const [extent, rule] = isOne
    ? ["", limit ? `, by ${cause(limit)}` : ""]
    : [` from ${counted(losers.length, noun)}`, ""];
  const named = losses.map((loss) => [
    " ",
    h("bdi", "name", loss.name.replace(REPLICATOR, "")),
    ` would lose ${counted(loss.messages, "message")}`,
    REPLICATOR.test(loss.name) ? " before replication." : " that it has not acknowledged.",
  ]);
  const lost = counted(harmTo(topics).unacked, "unacknowledged message");
  const summed = ` ${counted(losses.length, "subscription")} would lose ${lost}.`;
  const deleted = `This would delete ${size(bytes)} in ${counted(messages, "message")}${extent} now${rule}.`;
  const harmless = doesHarm(preview) ? "This would delete no message now." : "This would delete nothing now.";
  const lesser = harmTo(topics).erased > 0 ? "This would erase deleted messages now." : harmless;
  return notice(
    doesHarm(preview) ? "bad" : "good",
    h("strong", {}, messages > 0 ? deleted : lesser),
    wayBack(losers),
    losses.length > 0 && (isOne && losses.length <= LOSSES_MAX ? named : summed),
    sideEffects(topics),
    overriding > 0 && ` ${counted(overriding, "topic")} would keep a policy that overrides this one.`,
    putOff("Deletion is paused. Once it is resumed", onResume(topics)),
    putOff(heldBack(topics), onRelease(topics)),
  );
}
