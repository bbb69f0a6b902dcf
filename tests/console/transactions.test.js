// A topic that an open transaction holds back.

import assert from "node:assert/strict";
import { once } from "node:events";
import { connect } from "node:net";
import { after, before, test } from "node:test";
import { assertUsable, closeWithoutFaults, eventually, launchBrowser, Server, visit } from "./support.js";

const COMMANDS = { connect: 2, producer: 5, send: 6, newTransaction: 50, addPartition: 52 };
const server = new Server();
let browser;

const varint = (value) => (value < 128n ? [Number(value)] : [Number(value & 127n) | 128, ...varint(value >> 7n)]);

/** `fields` has numbers, strings and other messages, by their tags. */
function protobuf(fields) {
  const encoded = Object.entries(fields).flatMap(([tag, value]) => {
    if (typeof value === "number") return [...varint(BigInt(tag * 8)), ...varint(BigInt(value))];
    const bytes = typeof value === "string" ? Buffer.from(value) : protobuf(value);
    return [...varint(BigInt(tag * 8 + 2)), ...varint(BigInt(bytes.length)), ...bytes];
  });
  return Buffer.from(encoded);
}

function sized(...parts) {
  const whole = Buffer.concat([Buffer.alloc(4), ...parts]);
  whole.writeUInt32BE(whole.length - 4);
  return whole;
}

/** Sends one message in a transaction that stays open, which no command does. Returns the transaction's id. */
async function sendInTransaction(path) {
  const [socket, topic] = [connect(6750, server.host), `persistent://${path}`];
  const ask = (type, body, ...payload) => {
    socket.write(sized(sized(protobuf({ 1: type, [type]: body })), ...payload));
    return once(socket, "data");
  };
  try {
    await ask(COMMANDS.connect, { 1: "console test", 4: 19 });
    await ask(COMMANDS.newTransaction, { 1: 1, 2: 3_600_000, 3: 0 });
    const [{ id }] = await server.call("GET", "geminga/v1/transactions");
    const [most, least] = id.split(":").map(Number);
    await ask(COMMANDS.addPartition, { 1: 2, 2: least, 3: most, 4: topic });
    await ask(COMMANDS.producer, { 1: topic, 2: 1, 3: 3, 4: "till" });
    const metadata = protobuf({ 1: "till", 2: 0, 3: Date.now(), 22: least, 23: most });
    await ask(COMMANDS.send, { 1: 1, 2: 0, 4: least, 5: most }, sized(metadata), Buffer.alloc(256 << 10));
    return id;
  } finally {
    socket.destroy();
  }
}

before(async () => {
  [browser] = await Promise.all([launchBrowser(), server.start("standalone")]);
});

after(() => Promise.all([browser?.close(), server.remove()]));

test("the page names the transaction that holds a topic back, and the dry run that would abort it", async () => {
  const path = "public/default/invoices";
  await server.run("namespaces set-retention public/default --time 0 --size 0");
  await server.addTopic(path);
  await server.subscribe(path, "accounts");
  await server.publish(path, 2);
  const id = await sendInTransaction(path);
  await server.publish(path, 3);

  const page = await visit(browser, `${server.url}/#/topics/${path}?axis=size`);
  const zone = (name) => page.locator(`[data-zone=${name}] .figure`);
  const words = `A transaction holds back 1 MiB in 4 messages. Nobody can read them until transaction ${id} ends`;
  await page.getByText(words).waitFor();
  await page.getByText("in 2 messages can be read. The oldest is held by the subscription accounts").waitFor();
  assert.deepEqual([await zone("backlog").textContent(), await zone("blocked").textContent()], ["512 KiB", "1 MiB"]);
  await page
    .locator(".lane", { has: page.getByText(id, { exact: true }) })
    .locator(".held.blocked")
    .waitFor();
  await page.getByText(`geminga transactions abort ${id}`).waitFor();

  await page.getByRole("button", { name: /^Retention/ }).click();
  await page.getByLabel("Time", { exact: true }).fill("1h");
  await page.getByLabel("Size", { exact: true }).fill("300K");
  await page.getByRole("checkbox").check();
  await page.getByText(`The transaction ${id} would be aborted`).waitFor();
  await zone("doomed").waitFor();
  await assertUsable(page);
  await page.getByRole("button", { name: "Cancel" }).click();

  await server.run("topics unsubscribe invoices -s accounts");
  await page.getByText(`Nothing can be read yet. The oldest is held by the transaction ${id}`).waitFor();
  await server.run(`transactions abort ${id}`);
  await eventually("nothing is held back", async () => (await page.locator(".blocked").count()) === 0);
  await closeWithoutFaults([page]);
});
