// Finding the message that is stuck, and getting past it. The tests build on each other's topics.

import assert from "node:assert/strict";
import { after, afterEach, before, test } from "node:test";
import { assertUsable, closeWithoutFaults, eventually, launchBrowser, Server, visit } from "./support.js";

const [ORDERS, LETTERS] = ["public/default/orders", "public/default/letters"];
const MARKUP = `<img src=x onerror=alert(1)><b id=x>"'&amp;`;
const [server, pages, clients] = [new Server(), [], []];
let browser;

async function open(hash, options) {
  pages.push(await visit(browser, `${server.url}/${hash}`, options));
  return pages.at(-1);
}

const card = (page, title) => page.locator(`section:has(h2:text-is('${title}'))`);
const payloads = (page) => page.getByRole("group", { name: "Payload" }).allInnerTexts();
const shows = (page, expected) =>
  eventually(`the page shows ${expected}`, async () => `${await payloads(page)}` === `${expected}`);
const unacknowledged = async (topic, name) =>
  JSON.parse(await server.run(`topics unacknowledged ${topic} -s ${name} --json`)).map((it) => it.payload);

before(async () => {
  [browser] = await Promise.all([launchBrowser(), server.start("standalone")]);
  await server.run("namespaces set-retention public/default --time -1 --size -1");
  await server.call("PUT", `v2/persistent/${ORDERS}/partitions`, 3);
  for (const name of ["billing", "mail"]) await server.subscribe(ORDERS, name);
  await server.run(`produce ${ORDERS}-partition-2 --key table-7 --properties size=large -m stuck`);
  const lag = async () =>
    (await server.call("GET", `v2/persistent/${ORDERS}/partitioned-stats`)).subscriptions.mail.lagSeconds;
  await eventually("it is older than the next will be", async () => (await lag()) >= 1);
  await server.run(`produce ${ORDERS}-partition-0 --key table-9 -m`, MARKUP);
});

afterEach(() => closeWithoutFaults(pages.splice(0)));

after(() => {
  for (const client of clients) client.kill();
  return Promise.all([browser?.close(), server.remove()]);
});

test("a partitioned topic is one, with its partitions and subscriptions by lag, and its clients", async () => {
  await server.run(`consume ${ORDERS} -s mail -n 2`);
  clients.push(
    ...[`consume ${ORDERS} -s mail -q`, `produce ${ORDERS}`, `produce ${ORDERS}`].map((it) => server.background(it)),
  );
  const page = await open(`#/topics/${ORDERS}`);
  await page.getByText("2 messages in all partitions").waitFor();
  const firstCells = (title) => card(page, title).locator("tbody tr > :first-child").allInnerTexts();
  await eventually("the partitions are by lag", async () => {
    return `${await firstCells("Partitions by lag")}` === "Partition 2,Partition 0,Partition 1";
  });
  await card(page, "Subscriptions by lag")
    .getByRole("row", { name: /^billing.* \d+s 2 messages 0$/ })
    .waitFor();
  assert.match(`${await firstCells("Subscriptions by lag")}`, /^billing.*mail/s);
  await eventually(
    "each client is listed once",
    async () => (await firstCells("Producers and consumers")).length === 3,
  );
  await card(page, "Producers and consumers").getByRole("cell", { name: "mail", exact: true }).waitFor();
});

test("a ranking has a partitioned topic as one row", async () => {
  await server.call("PUT", "v2/persistent/public/default/wide/partitions", 4);
  for (const index of [0, 1, 2, 3]) await server.publish(`wide-partition-${index}`, 4);
  await server.publish("plain", 8);
  const page = await open("");
  const rows = () => card(page, "Topics").locator("tbody tr").allInnerTexts();
  await eventually("the whole is the largest", async () => /^wide.*4 partitions/.test((await rows())[0] ?? ""));
  assert.doesNotMatch(`${await rows()}`, /-partition-/);
});

test("messages are searched, a link keeps the search, and payloads stay text", async () => {
  const page = await open(`#/topics/${ORDERS}`);
  await page.getByRole("link", { name: "Browse messages" }).click();
  await shows(page, [MARKUP, "stuck"]);
  assert.equal(await page.locator("main img, #x").count(), 0);
  for (const [label, text, expected] of [
    ["Payload contains", "<img", [MARKUP]],
    ["Key", "table", []],
    ["Property", "size=large", ["stuck"]],
  ]) {
    for (const input of await page.getByRole("textbox").all()) await input.clear();
    await page.getByLabel(label, { exact: true }).fill(text);
    await page.keyboard.press("Enter");
    await shows(page, expected);
  }
  await shows(await open(`console/${new URL(page.url()).hash}`), ["stuck"]);
});

test("payloads are decoded by their schema, a page at a time", async () => {
  const schema = JSON.stringify({ type: "record", name: "R", fields: [{ name: "item", type: "string" }] });
  await server.run("produce sales -n 30 -m", "\u0006tea");
  await server.call("POST", "v2/schemas/public/default/sales/schema", { type: "AVRO", schema, properties: {} });
  const page = await open("#/messages/public/default/sales");
  await page.getByText("25 messages in the first").waitFor();
  assert.deepEqual(JSON.parse((await payloads(page))[0]), { item: "tea" });
  await page.getByRole("button", { name: "Search on" }).click();
  await page.getByText("30 messages in all").waitFor();
});

test("the oldest of a backlog is acknowledged after a dry run, and the subscription is marked", async () => {
  const page = await open(`#/topics/${ORDERS}`);
  await card(page, "Subscriptions by lag").getByRole("link", { name: "2 messages" }).click();
  await shows(page, ["stuck", MARKUP]);
  await page.getByRole("article").first().getByRole("button", { name: "Acknowledge" }).click();
  const dialog = page.getByRole("dialog");
  await dialog.getByText(/billing.* would lose 1 message/).waitFor();
  assert.deepEqual(await unacknowledged(ORDERS, "billing"), ["stuck", MARKUP]);
  await dialog.getByRole("button", { name: /^Acknowledge/ }).click();
  await page.getByText("billing was moved past this message").waitFor();
  assert.deepEqual(await unacknowledged(ORDERS, "billing"), [MARKUP]);
  await page.getByRole("link", { name: "orders", exact: true }).click();
  await page.getByRole("row", { name: /^billing.*Moved past 1 skipped/ }).waitFor();
  await (await open(`#/topics/${ORDERS}-partition-2`)).getByText("moved past 1", { exact: true }).waitFor();
});

test("dead letters are sent back, one and then the rest", async () => {
  await server.run(`produce ${LETTERS} --properties REAL_TOPIC=persistent://${ORDERS} -m one -m two -m three`);
  const page = await open(`#/messages/${LETTERS}`);
  const confirm = async (count) => {
    await page.getByRole("button", { name: "Dry run" }).click();
    await page.getByText(`This would send ${count} back`).waitFor();
    await page.getByRole("dialog").getByRole("button", { name: "Send back" }).click();
    await page.getByText(`Sent ${count} back`).waitFor();
  };
  await page.getByRole("article").nth(1).getByRole("button", { name: "Send back" }).click();
  await confirm("1 dead letter");
  assert.deepEqual(await unacknowledged(ORDERS, "billing"), [MARKUP, "two"]);
  await page.getByRole("button", { name: "Send all back" }).click();
  await confirm("2 dead letters");
  assert.deepEqual((await unacknowledged(ORDERS, "billing")).sort(), [MARKUP, "one", "three", "two"]);
});

test("a form says how it has understood each value", async () => {
  const page = await open("#/namespaces/public/default");
  await page.getByRole("button", { name: /^Retention/ }).click();
  await page.getByLabel("Time", { exact: true }).fill("6m");
  await page.getByLabel("Size", { exact: true }).fill("1M");
  assert.deepEqual(await page.locator(".understood").allInnerTexts(), ["6 minutes", "1 MiB, or 1,048,576 bytes"]);
});

test("a change that comes between the last look and Apply is not overwritten", async () => {
  const page = await open("#/topics/public/default/plain");
  const isApply = (url) => url.searchParams.has("if_version");
  const intervene = (route) => server.run("topics set-message-ttl plain --ttl 9d").then(() => route.continue());
  await page.route(isApply, intervene, { times: 1 });
  await page.getByRole("button", { name: /^Message TTL/ }).click();
  await page.keyboard.type("1d");
  await page.getByRole("button", { name: "Apply" }).click();
  await page.getByText("someone has changed the policies meanwhile").waitFor();
  assert.equal((await server.explain("public/default/plain")).policies.values.message_ttl_ms, 9 * 86_400_000);
});

test("a paused namespace is marked wherever it is named, until it is resumed", async () => {
  await server.run("deletion pause public/default");
  const hashes = ["", "#/namespaces/public/default", `#/topics/${ORDERS}`, `#/messages/${ORDERS}`, "#/tenants/public"];
  const marksOn = (page) => page.locator(".pause:visible");
  for (const hash of [...hashes, "#/audit"])
    await marksOn(await open(hash))
      .first()
      .waitFor();
  await server.run("deletion resume public/default");
  await eventually("the marks have gone", async () => (await marksOn(pages.at(-1)).count()) === 0);
});

test("a key is erased after its dry run, and the receipt can be verified", async () => {
  for (const [key, text] of [
    [MARKUP, "first"],
    ["other", "second"],
    [MARKUP, "third"],
    ["other", "fourth"],
  ])
    await server.run(`produce people -m ${text} --key`, key);
  const page = await open("#/messages/public/default/people");
  await shows(page, ["first", "second", "third", "fourth"]);
  const eraseFirst = async (choice, count) => {
    await page
      .getByRole("button", { name: /^Erase \d/ })
      .first()
      .click();
    await page.getByRole("dialog").getByRole("combobox").selectOption({ label: choice });
    assert.ok(await page.getByRole("button", { name: "Erase for good" }).isDisabled());
    await page.getByRole("button", { name: "Dry run" }).click();
    await page.getByText(`This would erase ${count} for good.`).waitFor();
    await assertUsable(page);
    await page.getByRole("button", { name: "Erase for good" }).click();
  };
  await eraseFirst("Its key, in this topic", "2 messages");
  await shows(page, ["second", "fourth"]);
  await eraseFirst("This message", "1 message");
  await shows(page, ["fourth"]);
  assert.equal(JSON.parse(await server.run("topics find people --json")).payload, "fourth");

  await page.getByRole("link", { name: "See the receipt" }).first().click();
  await page.getByText("Complete", { exact: true }).waitFor();
  await page.getByText("2 messages", { exact: true }).waitFor();
  const [download] = await Promise.all([page.waitForEvent("download"), page.getByText("Download").click()]);
  assert.match(await server.run(`erasures verify ${await download.path()} --key`, MARKUP), /it is for these keys/);
  await page.setViewportSize({ width: 390, height: 900 });
  await assertUsable(page);
  await page.getByRole("main").getByRole("link", { name: "Erasures" }).click();
  await page.getByText("1 id in").waitFor();
  await assertUsable(page);
});

test("the pages fit, and pass an accessibility audit", async () => {
  for (const [colorScheme, width] of Object.entries({ light: 1280, dark: 390 })) {
    for (const [hash, last] of [
      [`#/topics/${ORDERS}`, "1 skipped"],
      [`#/messages/${ORDERS}?subscription=billing`, "4 messages in all"],
      [`#/messages/${LETTERS}`, "3 messages in all"],
    ]) {
      const page = await open(hash, { colorScheme, viewport: { width, height: 900 } });
      await page.getByText(last).waitFor();
      await assertUsable(page);
    }
  }
});
