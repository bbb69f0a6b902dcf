// Erasing a key or a message from every copy, and the receipts for that.

import { call, callForText, escaped, namespaceLink, namespaceOf, PARTITION, pathOf, topicLink } from "./api.js";
import { ask } from "./confirmation.js";
import { badge, button, card, empty, h, notice, patch, saveJson, table } from "./dom.js";
import { counted, indented, moment, number, sentence } from "./format.js";
import { failure, live } from "./live.js";
import { pauseMark } from "./paused.js";

const ROUTE = "geminga/v1/erasures";
const TOPICS_SHOWN_MAX = 5;

/** @type {Record<string, ["good" | "warn" | "bad", string]>} */
const STATES = {
  hiding: ["bad", "Not hidden yet"],
  erasing: ["warn", "Erasing"],
  suspended: ["warn", "Suspended"],
  complete: ["good", "Complete"],
  incomplete: ["bad", "Incomplete"],
};

/** @param {ErasureReceipt} receipt */
const stateOf = ({ state }) => badge(...(STATES[state] ?? ["warn", state]));

/** @param {ErasureReceipt} receipt */
const named = ({ keys, message_ids }) => (keys > 0 ? counted(keys, "key") : counted(message_ids.length, "id"));

/** @param {ErasureReceipt} receipt */
const scopeOf = ({ scope }) => [
  h("a", { href: scope.includes("://") ? topicLink(scope) : namespaceLink(scope) }, h("bdi", {}, pathOf(scope))),
  pauseMark(namespaceOf(scope)),
];

/**
 * Goes through all pages.
 * @param {string} route
 * @param {object} body
 * @param {AbortSignal} signal
 */
async function foresee(route, body, signal) {
  const sum = { messages: 0, opaque: 0, topics: new Map(), clusters: new Set() };
  let after = null;
  do {
    /** @type {{ topics: ErasedIn[], other_clusters: string[], next: string | null }} */
    const page = await call(`${route}?dry_run=true`, { signal, body: { ...body, after } });
    for (const { topic, messages, opaque_batches } of page.topics) {
      sum.topics.set(topic, (sum.topics.get(topic) ?? 0) + messages);
      sum.messages += messages;
      sum.opaque += opaque_batches;
    }
    for (const cluster of page.other_clusters) sum.clusters.add(cluster);
    after = page.next;
  } while (after !== null);
  return sum;
}

/**
 * @param {Visit} visit
 * @param {FoundMessage} message
 * @param {(outcome: () => Child, key?: string) => void} done `key` is given if all its messages have gone.
 */
export function erase(visit, { topic, id, key }, done) {
  const whole = topic.replace(PARTITION, "");
  const options = [
    h("option", { value: "message" }, "This message"),
    h("option", { value: "topic" }, "Its key, in this topic"),
    h("option", { value: "namespace" }, "Its key, in this namespace"),
  ];

  /** @type {(data: FormData) => [string, { keys?: (string | null | undefined)[], message_ids?: string[] }]} */
  function requestOf(data) {
    const what = data.get("what") ?? "message";
    if (what === "message") return [`geminga/v1/persistent/${escaped(topic)}/erase`, { message_ids: [id] }];
    const scope = what === "topic" ? `persistent/${escaped(whole)}` : `namespaces/${escaped(namespaceOf(topic))}`;
    return [`geminga/v1/${scope}/erase`, { keys: [key] }];
  }

  /** @type {Awaited<ReturnType<typeof foresee>> | undefined} */
  let foreseen;
  ask(visit, {
    title: `Erase the message ${id}`,
    about: [
      "It goes from every copy, and no undo window brings it back.",
      key && [" Its key is “", h("bdi", {}, key), "”."],
    ],
    fields: key ? h("label", "field", "Erase", h("select", { name: "what" }, options)) : undefined,
    verb: "Erase for good",
    async dryRun(data, signal) {
      foreseen = await foresee(...requestOf(data), signal);
      return { erased: foreseen.messages, messages: 0, bytes: 0, topics: [] };
    },
    describe: () =>
      foreseen &&
      notice(
        "bad",
        h("strong", {}, `This would erase ${counted(foreseen.messages, "message")} for good.`),
        [...foreseen.topics]
          .slice(0, TOPICS_SHOWN_MAX)
          .map(([name, count]) => [` ${number(count)} in `, h("bdi", {}, pathOf(name)), "."]),
        foreseen.opaque > 0 && ` Batches that cannot be looked into: ${number(foreseen.opaque)}.`,
        [...foreseen.clusters].map((name) => [" The cluster ", h("bdi", {}, name), " would be told to erase too."]),
      ),
    async act(data) {
      const [route, body] = requestOf(data);
      /** @type {ErasureReceipt} */
      const receipt = await call(route, { body });
      const link = () => h("a", { href: `#/erasures/${receipt.id}` }, "See the receipt");
      const words = receipt.hidden_at
        ? "This message is erased. "
        : "The erasure is ordered, but has not hidden it yet. ";
      done(() => notice(receipt.hidden_at ? "good" : "warn", words, link()), body.keys?.[0] ?? undefined);
    },
  });
}

/** @param {Visit} visit */
export function erasuresPage(visit) {
  let pages = 1;

  /** @param {AbortSignal} signal */
  async function load(signal) {
    /** @type {ErasurePage} */
    const all = await call(ROUTE, { signal });
    // A page may have none that this caller sees.
    for (let loaded = 1; all.next && (loaded < pages || all.receipts.length === 0); loaded += 1) {
      /** @type {ErasurePage} */
      const { receipts, next } = await call(`${ROUTE}?after=${all.next}`, { signal });
      Object.assign(all, { receipts: [...all.receipts, ...receipts], next });
    }
    return all;
  }

  /** @param {ErasureReceipt} receipt */
  const row = (receipt) => [
    [h("a", { href: `#/erasures/${receipt.id}` }, moment(receipt.ordered_at)), h("div", {}, stateOf(receipt))],
    [`${named(receipt)} in `, scopeOf(receipt)],
    number(receipt.messages),
  ];

  function showOlder() {
    pages += 1;
    list.reload();
  }

  /** @param {ErasurePage} page */
  const draw = ({ receipts, next }) =>
    receipts.length === 0
      ? empty("No erasures", "Erase a key or a message from a topic's messages, or with geminga topics erase.")
      : [
          table([["Ordered"], ["Of"], ["Messages", "number"]], receipts.map(row)),
          next && h("footer", {}, button("Show older ones", showOlder)),
        ];
  const list = live(visit.signal, 3000, load, draw);
  return { title: "Erasures", body: card("Receipts", null, list.element) };
}

/** @param {ErasureReceipt} receipt */
function drawReceipt(receipt) {
  const { role, ordered_in, ordered_at, hidden_at, ended_at, problem, out_of_reach } = receipt;
  /** @type {[string, Child][]} */
  const facts = [
    ["State", stateOf(receipt)],
    ["Of", [`${named(receipt)} in `, scopeOf(receipt)]],
    ["Found", `${counted(receipt.messages, "message")}${ended_at ? "" : " so far"}`],
    ["Ordered", [moment(ordered_at), role && `, by ${role}`, ordered_in && `, for the cluster ${ordered_in}`]],
    ["Hidden", hidden_at ? moment(hidden_at) : "Not yet"],
    ["Ended", ended_at ? moment(ended_at) : "Not yet"],
  ];
  const holders = receipt.holders.map(({ kind, name, confirmed_at, problem }) => [
    h("bdi", {}, kind === "offload_store" ? "The offload store" : `${sentence(kind)} ${name}`),
    confirmed_at ? moment(confirmed_at) : h("bdi", {}, problem ? `No: ${problem}` : "Not yet"),
  ]);
  const topics = receipt.topics.map(({ topic, messages }) => [h("bdi", {}, pathOf(topic)), number(messages)]);
  return [
    h(
      "div",
      "message",
      h(
        "dl",
        "facts",
        facts.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
      ),
      problem && notice("warn", `It is held up: ${problem}.`),
      out_of_reach.map((what) => notice("bad", `Out of reach: ${what}.`)),
    ),
    table([["Holder"], ["Confirmed"]], holders),
    topics.length > 0 && table([["Topic"], ["Messages", "number"]], topics),
  ];
}

/**
 * @param {Visit} visit
 * @param {string} id 16 hex digits.
 */
export function receiptPage({ signal }, id) {
  const problem = h("div", { role: "alert" });

  async function download() {
    patch(problem);
    try {
      saveJson(`erasure-${id}.json`, indented(await callForText(`${ROUTE}/${id}`, { signal })), signal);
    } catch (error) {
      patch(problem, failure(error));
    }
  }

  const receipt = live(signal, 1000, (signal) => call(`${ROUTE}/${id}`, { signal }), drawReceipt);
  return {
    title: `Erasure ${id}`,
    above: h("a", { href: "#/erasures" }, "Erasures"),
    body: card("Receipt", button("Download", download), problem, receipt.element),
  };
}
