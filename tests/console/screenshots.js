// Pictures of each page, light and dark, narrow and wide, with no topics and with 10,000. It takes about five minutes.

import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { addTopics, launchBrowser, ROOT, Server, visit } from "./support.js";

const SHOWN = "shop/checkout/orders";
const PAYMENTS = "shop/catalog/payments";
const LISTS = ["cluster", "tenants", "tenants/public", "deleted", "erasures", "legal-holds", "audit"];
const NAMESPACES = ["shop/checkout", "shop/catalog", "shop/search", "data/ingest", "data/audit", "ops/logs"];
const [STEPS, STEP_TIME] = [480, 250];
const VIEWS = ["light", "dark"].flatMap((colorScheme) => [1280, 390].map((width) => ({ colorScheme, width })));

const file = (name) => join(ROOT, "target/screenshots", `${name.replaceAll("/", "-")}.png`);

async function fillOthers() {
  for (const [index, topic] of (await addTopics(server, NAMESPACES, 9997)).slice(0, 24).entries()) {
    if (index % 3 !== 1) await server.subscribe(topic, "worker");
    await server.publish(topic, Math.ceil(45 / (index + 1.5)));
  }
}

/** A partitioned topic with a backlog, and its dead letters. */
async function fillPayments() {
  await server.call("PUT", `v2/persistent/${PAYMENTS}/partitions`, 6);
  for (const name of ["ledger", "fraud-check"]) await server.subscribe(PAYMENTS, name);
  clients.push(server.background(`consume ${PAYMENTS} -s ledger -q`));
  for (let number = 0; number < 8; number++) {
    const payload = JSON.stringify({ order: 4100 + number, cents: 1250 * number, card: { country: "NL" } });
    await server.run(`produce ${PAYMENTS} --key customer-${number} --properties channel=web -m ${payload}`);
    if (number < 2) await server.run(`produce ${PAYMENTS}-DLQ --properties REAL_TOPIC=${PAYMENTS} -m ${payload}`);
  }
  await server.run("deletion pause shop/catalog");
}

/** Publishes at a pace that swells and ebbs, and leaves the subscriptions at different places. */
async function fillShown() {
  await server.addTopic(SHOWN);
  for (const name of ["audit", "billing", "search-index"]) await server.subscribe(SHOWN, name);
  const producer = server.background(`produce ${SHOWN}`);
  clients.push(producer, server.background(`consume ${SHOWN} -s billing -q`));
  const start = Date.now();
  for (let step = 0; step < STEPS; step++) {
    const phase = step / STEPS;
    const pace = 1.25 + 0.7 * Math.sin(phase * 13) + 0.3 * Math.sin(phase * 41) + phase;
    producer.stdin.write(`${"x".repeat(2000)}\n`.repeat(Math.round(pace * 42)));
    await sleep(start + (step + 1) * STEP_TIME - Date.now());
  }
  for (const [subscription, phase] of Object.entries({ audit: 0.3, "search-index": 0.8 })) {
    const before = { time: Math.round(start + phase * STEPS * STEP_TIME) };
    await server.call("POST", `geminga/v1/persistent/${SHOWN}/actions`, { expire: { subscription, before } });
  }
  await server.run(`topics set-retention ${SHOWN} --time 7d --size 64M`);
}

async function dryRun(page) {
  await page.getByRole("button", { name: /^Retention/ }).click();
  await page.getByLabel("Size", { exact: true }).fill("40M");
  await page.getByLabel("Hard").check();
  await page.getByRole("button", { name: "Dry run" }).click();
  await page.getByText("This would delete").waitFor();
}

async function shoot(name, hash, prepare) {
  const page = await visit(browser, `${server.url}/${hash}`);
  await page.waitForFunction(() => document.querySelector("h1") && !document.querySelector(".loading"));
  await prepare?.(page);
  for (const { colorScheme, width } of VIEWS) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 800 });
    await page.screenshot({ path: file(`${name}-${colorScheme}-${width}`), fullPage: true });
  }
  await page.close();
}

const [server, browser, clients] = [new Server(), await launchBrowser(), []];
try {
  await server.start("local-cluster --brokers 2 --segment-size 6M --delete-delay 1h");
  for (const hash of ["", "namespaces/public/default", ...LISTS]) await shoot(`empty-${hash}`, `#/${hash}`);
  for (const namespace of NAMESPACES) await server.addNamespace(namespace);
  await server.run("clusters set-retention --time 7d --size 10G");
  await Promise.all([fillShown(), fillOthers(), fillPayments()]);
  await shoot("overview", "");
  const page = await visit(browser, `${server.url}/#/topics/${SHOWN}`, { viewport: { width: 1160, height: 1000 } });
  await dryRun(page);
  await page.getByRole("region", { name: "Log and policies" }).screenshot({ path: file("readme") });
  await page.close();
  await shoot("topic", `#/topics/${SHOWN}`);
  await shoot("dry-run", `#/topics/${SHOWN}`, dryRun);
  await shoot("namespace", "#/namespaces/shop/checkout", dryRun);
  await shoot("partitioned", `#/topics/${PAYMENTS}`);
  const searched = (page) => page.getByText(/messages in all/).waitFor();
  await shoot("backlog", `#/messages/${PAYMENTS}?subscription=fraud-check`, searched);
  await shoot("letters", `#/messages/${PAYMENTS}-DLQ`, searched);
  const receipt = JSON.parse(await server.run(`topics erase ${PAYMENTS} --key customer-1 --json`));
  await shoot("receipt", `#/erasures/${receipt.id}`);
  for (const hash of [...LISTS, "tenants/shop"]) await shoot(hash, `#/${hash}`);
} finally {
  for (const client of clients) client.kill();
  await Promise.all([browser.close(), server.remove()]);
}
