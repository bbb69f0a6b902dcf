import assert from "node:assert/strict";
import { test } from "node:test";
import { launchBrowser, Server, visit } from "./support.js";

test("a log's picture shows what is offloaded, and what another cluster lacks", async (context) => {
  const [server, browser] = [new Server(), await launchBrowser()];
  context.after(() => Promise.all([browser.close(), server.remove()]));
  await server.start(`standalone --segment-size 1M --offload-url file://${server.directory}`);
  await server.run("clusters create west");
  await server.run("tenants update public --allowed-clusters standalone,west");
  await server.run("namespaces set-clusters public/default --clusters standalone,west");
  await server.run("topics create-subscription t -s billing");
  await server.run("topics set-replicated-subscription-status t -s billing --enable");
  await server.publish("t", 10);
  await server.run("topics offload t --size-threshold 1K");
  await server.run("topics offload-status t --wait-complete");

  const page = await visit(browser, `${server.url}/console/#/topics/public/default/t`);
  await page.getByText("2 offloaded").waitFor();
  assert.equal(await page.locator(".segment.offloaded").count(), 2);
  const lane = page.locator(".lane", { hasText: "another cluster" });
  assert.match(await lane.innerText(), /west.*10 yet to cross/s);
  assert.match(await page.locator(".lane", { hasText: "billing" }).innerText(), /replicated subscription/);
  assert.deepEqual(page.faults, []);
});
