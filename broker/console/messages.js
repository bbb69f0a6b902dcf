// The message browser: searches a topic, and shows payloads as text.

import { administers, call, consumes, escaped, namespaceOf, PARTITION, pathOf, query, topicLink } from "./api.js";
import { badge, button, card, empty, entered, h, notice, patch, textField } from "./dom.js";
import { erase } from "./erasures.js";
import { counted, indented, moment, size, span } from "./format.js";
import { failure } from "./live.js";
import { acknowledge, replay } from "./message-actions.js";
import { namespaceAnchor } from "./paused.js";
import { enteredTime, timeField } from "./value-field.js";

const PAGE = 25;
const PAYLOAD_BYTES = 64 * 1024;
const LINES_MAX = 400;
/** These are taken exactly as typed. */
const TEXTS = ["key", "producer", "contains", "property", "subscription"];

/** A field named `id` or `contains` would hide that member of its form. */
const fieldName = (/** @type {string} */ name) => `by-${name}`;

/** The conditions in the address, as the API takes them. */
function filterOf() {
  const [property, id] = [query.get("property"), query.get("id")];
  const [name = "", ...value] = property.split("=");
  if (property && value.length === 0) throw new Error("write the property as NAME=VALUE");
  const time = (/** @type {string} */ name) => (query.get(name) ? Number(query.get(name)) : undefined);
  const text = (/** @type {string} */ name) => query.get(name) || undefined;
  const to = time("to");
  return {
    key: text("key"),
    producer: text("producer"),
    contains: text("contains"),
    subscription: text("subscription"),
    properties: property ? { [name]: value.join("=") } : {},
    from_time: time("from"),
    // The field has whole seconds, and all of the last one is meant.
    to_time: to && to + 999,
    from_id: id || undefined,
    to_id: id || undefined,
  };
}

/** @param {ReturnType<typeof filterOf>} filter */
function inWords({ key, producer, contains, subscription, properties, from_time, to_time, from_id }) {
  const conditions = [
    from_id && `with the id ${from_id}`,
    key && `with the key “${key}”`,
    Object.entries(properties).map(([name, value]) => `whose property “${name}” is “${value}”`),
    producer && `from the producer “${producer}”`,
    contains && `that contain “${contains}”`,
    from_time && `stored from ${moment(from_time)}`,
    to_time && `stored until ${moment(to_time)}`,
    subscription && `that “${subscription}” has not acknowledged`,
  ];
  return conditions.flat().filter(Boolean).join(", ");
}

/** @param {FoundMessage} message */
function payloadOf({ payload, payload_hex, decoded, unreadable, is_null, is_cut, size: bytes }) {
  if (unreadable) return h("p", "muted", `There is no payload to show: ${unreadable}.`);
  if (is_null || bytes === 0) return h("p", "muted", is_null ? "The value is null." : "The payload is empty.");
  const lines = (decoded ? indented(decoded) : (payload ?? payload_hex?.replace(/.{8}/g, "$& ") ?? "")).split(/\r?\n/);
  const how = decoded ? ", decoded by its schema" : payload === undefined ? ", in hexadecimal" : "";
  const part = is_cut || lines.length > LINES_MAX ? ". Only the beginning is shown" : "";
  const props = { class: "payload", tabindex: 0, role: "group", "aria-label": "Payload" };
  const shown = lines.slice(0, LINES_MAX).map((line) => h("div", {}, line));
  return [h("div", props, shown), h("small", {}, `${size(bytes)}${how}${part}.`)];
}

/** @param {FoundMessage} message */
function standing({ delivery, deliver_at }) {
  if (!delivery) return null;
  const { state, consumer, address, redeliveries, age_ms } = delivery;
  /** @type {Record<string, Child>} */
  const states = {
    waiting: badge("plain", "Waiting"),
    delayed: badge("plain", `Due ${moment(deliver_at ?? 0)}`),
    delivered: [badge("warn", "Delivered"), " to ", h("bdi", {}, `${consumer} at ${address}`), "."],
    in_transaction: badge("warn", "Acknowledged in an open transaction"),
  };
  const again = redeliveries > 0 && [" ", h("b", {}, `Redelivered ${counted(redeliveries, "time")}.`)];
  return h("p", {}, states[state], ` It is ${span(age_ms)} old.`, again);
}

/** @param {FoundMessage} message */
function facts({ key, producer, publish_time, event_time, deliver_at, schema_version, properties }) {
  const own = [
    ["Key", key],
    ["Producer", producer],
    ["Published", moment(publish_time)],
    ["Event time", event_time && moment(event_time)],
    ["Due", deliver_at && moment(deliver_at)],
    ["Schema version", schema_version?.toString()],
  ].filter(([, value]) => typeof value === "string");
  /** @type {(kind: string) => (pair: unknown[]) => Child} */
  const item =
    (kind) =>
    ([name, value]) =>
      h("div", kind, h("dt", {}, h("bdi", {}, String(name))), h("dd", {}, h("bdi", {}, String(value))));
  return h("dl", "facts", own.map(item("own")), Object.entries(properties).map(item("property")));
}

/**
 * @param {Visit} visit
 * @param {FoundMessage} message
 * @param {() => string[]} subscriptions
 * @param {(outcome: () => Child, key?: string) => void} erased
 */
function entryOf(visit, message, subscriptions, erased) {
  const { id, topic, stored_time, properties } = message;
  const [outcome, state] = [h("div", { role: "status" }), h("div", {}, standing(message))];
  const askToAcknowledge = () => {
    if (subscriptions().length === 0) return patch(outcome, notice("plain", "The topic has no subscription."));
    acknowledge(visit, message, subscriptions(), (name) => {
      patch(state);
      patch(outcome, notice("warn", h("bdi", {}, name), " was moved past this message."));
    });
  };
  const filter = { from_id: id, to_id: id, subscription: query.get("subscription") || undefined };
  const askToReplay = () => replay(visit, topic, filter, `Send ${id} back`, (words) => patch(outcome, words));
  const partition = PARTITION.exec(topic)?.[1];
  return h(
    "article",
    { class: "message", "aria-label": `Message ${id}` },
    h(
      "header",
      {},
      h("h3", {}, id),
      h("span", "muted", partition && `Partition ${partition}, `, `stored ${moment(stored_time)}`),
      h(
        "div",
        "buttons",
        "REAL_TOPIC" in properties && button("Send back", askToReplay, id),
        button("Acknowledge", askToAcknowledge, id),
        administers(visit.who, pathOf(topic)) && button("Erase", () => erase(visit, message, erased), id),
      ),
    ),
    state,
    facts(message),
    payloadOf(message),
    outcome,
  );
}

/**
 * One search, which goes on a page at a time as it is asked to.
 * @param {Visit} visit
 * @param {string} path
 * @param {() => string[]} subscriptions
 * @param {AbortSignal} until
 */
function results(visit, path, subscriptions, until) {
  const filter = filterOf();
  const { properties, ...plain } = filter;
  const named = [...Object.entries(plain), ...Object.entries(properties).map(([name, it]) => [`property.${name}`, it])];
  const conditions = named.flatMap(([name, value]) => (value === undefined ? [] : [[String(name), String(value)]]));
  const [list, footer, outcome] = [h("div"), h("footer", { "aria-live": "polite" }), h("div", { role: "status" })];
  // Who asks for a subscription's backlog wants each partition's oldest, and not all of the first partition.
  const perPartition = !!filter.subscription && !inWords({ ...filter, subscription: undefined });
  const state = {
    after: "",
    progress: 0,
    unsearched: 0,
    heldBack: 0,
    hasLetters: false,
    found: /** @type {FoundMessage[]} */ ([]),
  };
  let round = new AbortController();

  const askToReplay = () => replay(visit, path, filter, "Send all that match back", (words) => patch(outcome, words));

  /** @type {(words: string, control?: Child) => void} */
  function tell(words, control) {
    const doubt = state.unsearched > 0 && ` Not searched, since they are encrypted or unreadable: ${state.unsearched}.`;
    const controls = h("div", "buttons", state.hasLetters && button("Send all back", askToReplay), control);
    const held = state.heldBack > 0 && ` An open transaction holds back ${counted(state.heldBack, "more message")}.`;
    patch(footer, h("span", "muted", words, doubt, held), controls);
  }

  /** @type {Map<FoundMessage, HTMLElement>} */
  const entries = new Map();

  /** @param {FoundMessage} message */
  function draw(message) {
    const entry = entryOf(visit, message, subscriptions, (outcome, key) => {
      for (const [{ id, key: own }, element] of entries) {
        if (id === message.id || (key && key === own))
          element.replaceChildren(h("header", {}, h("h3", {}, id)), h("div", { role: "status" }, outcome()));
      }
    });
    entries.set(message, entry);
    return entry;
  }

  /** @param {FoundMessage[]} messages */
  function add(messages) {
    state.hasLetters ||= messages.some((message) => "REAL_TOPIC" in message.properties);
    state.found.push(...messages);
    if (perPartition) state.found = state.found.sort((a, b) => a.stored_time - b.stored_time).slice(0, PAGE);
    else list.append(...messages.map(draw));
  }

  async function readOn() {
    round = new AbortController();
    patch(outcome);
    const [signal, wanted] = [AbortSignal.any([until, round.signal]), state.found.length + PAGE];
    const sofar = () => `${counted(state.found.length, "message")} in the first ${Math.floor(state.progress * 100)}%`;
    try {
      do {
        tell(
          `Searching: ${sofar()}.`,
          button("Stop", () => round.abort()),
        );
        const limit = perPartition ? PAGE : wanted - state.found.length;
        const paging = { limit, payload_bytes: PAYLOAD_BYTES, per_partition: perPartition, after: state.after };
        const more = Object.entries(paging).flatMap(([name, value]) => (value ? [[name, String(value)]] : []));
        const route = `geminga/v1/persistent/${escaped(path)}/messages?${new URLSearchParams([...conditions, ...more])}`;
        /** @type {SearchPage} */
        const { messages, next, progress, unsearched } = await call(route, { signal });
        signal.throwIfAborted();
        add(messages);
        Object.assign(state, {
          after: next,
          progress,
          unsearched: state.unsearched + unsearched.encrypted + unsearched.unreadable,
          heldBack: state.heldBack + unsearched.held_back,
        });
      } while (state.after !== null && (perPartition || state.found.length < wanted));
    } catch (error) {
      if (!signal.aborted) patch(outcome, failure(error));
    }
    if (state.after !== null) return tell(`${sofar()}.`, button("Search on", readOn));
    if (perPartition) list.append(...state.found.map(draw));
    if (state.found.length === 0) list.append(empty(inWords(filter) ? "No messages match" : "No messages"));
    const isCut = perPartition && state.found.length === PAGE;
    tell(
      isCut
        ? `The oldest ${PAGE}. Add a condition to find others.`
        : `${counted(state.found.length, "message")} in all.`,
    );
  }

  readOn();
  const asked = h(
    "p",
    "asked muted",
    inWords(filter) ? `Messages ${inWords(filter)}, oldest first.` : "All messages, oldest first.",
  );
  return [asked, list, outcome, footer];
}

/**
 * @param {Visit} visit
 * @param {string} path `tenant/namespace/topic`
 */
export function messagesPage(visit, path) {
  const name = pathOf(path).split("/").slice(2).join("/");
  const above = [namespaceAnchor(namespaceOf(path)), " · ", h("a", { href: topicLink(path) }, h("bdi", {}, name))];
  if (!consumes(visit.who, path)) {
    return {
      title: "Messages",
      above,
      body: h("div", "card", empty("You may not see this", "It takes the right to consume.")),
    };
  }
  const chosen = query.get("subscription");
  /** @type {(name: string) => HTMLElement} */
  const option = (name) => h("option", { value: name, selected: name === chosen }, name);
  const choice = h(
    "select",
    { name: fieldName("subscription") },
    Object.assign(h("option", {}, "Any message"), { value: "" }),
    chosen && option(chosen),
  );
  /** @type {string[]} */
  let known = [];
  call(`v2/persistent/${escaped(path)}/subscriptions`, { signal: visit.signal }).then(
    (/** @type {string[]} */ names) => {
      known = names;
      choice.append(...names.filter((name) => name !== chosen).map(option));
    },
    // The search says what is wrong.
    () => {},
  );
  const subscriptions = () => (query.get("subscription") ? [query.get("subscription")] : known);
  /** @type {(label: string, name: string, placeholder?: string) => Child} */
  const field = (label, name, placeholder) =>
    textField(label, fieldName(name), { value: query.get(name), placeholder });
  const form = h(
    "form",
    { class: "fields filters", "aria-label": "Search the messages" },
    field("Key", "key"),
    field("Payload contains", "contains"),
    field("Property", "property", "NAME=VALUE"),
    field("Producer", "producer"),
    field("Message id", "id", "12:0:3"),
    h("label", "field", "Unacknowledged by", choice),
    timeField("Stored from", "from"),
    timeField("Stored until", "to"),
    h("button", { type: "submit", class: "primary" }, "Search"),
  );
  const shown = h("div");
  let search = new AbortController();

  function show() {
    search.abort();
    search = new AbortController();
    try {
      shown.replaceChildren(...results(visit, path, subscriptions, AbortSignal.any([visit.signal, search.signal])));
    } catch (error) {
      shown.replaceChildren(failure(error));
    }
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const data = new FormData(form);
    const exact = TEXTS.map((name) => [name, String(data.get(fieldName(name)) ?? "")]);
    const [from, to] = [enteredTime(data, "from"), enteredTime(data, "to")];
    query.set({ ...Object.fromEntries(exact), id: entered(data, fieldName("id")), from, to });
    show();
  });
  show();
  return { title: "Messages", above, body: card("Search", null, form, shown) };
}
