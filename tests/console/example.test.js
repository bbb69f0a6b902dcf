// The browser example, as a page of another origin.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { join } from "node:path";
import test from "node:test";
import { closeWithoutFaults, launchBrowser, ROOT, Server, visit } from "./support.js";

test("the example chats from a listed origin, and from no other", async (context) => {
  const server = new Server();
  const site = createServer(async (request, response) => {
    const [name, type] = request.url === "/chat.js" ? ["chat.js", "text/javascript"] : ["index.html", "text/html"];
    response.writeHead(200, { "content-type": type }).end(await readFile(join(ROOT, "examples/browser", name)));
  });
  await once(site.listen(0, server.host), "listening");
  const browser = await launchBrowser(server.host);
  context.after(() => Promise.all([browser.close(), server.remove(), site.close()]));
  const listed = `http://${server.host}:${site.address().port}`;
  await server.start(`standalone --allowed-origin ${listed}`);

  const pages = [await visit(browser, listed), await visit(browser, `http://other.test:${site.address().port}`)];
  for (const page of pages) {
    await page.getByLabel("Broker").fill(server.url.replace("http", "ws"));
    await page.getByRole("button", { name: "Join" }).click();
  }
  await pages[0].getByLabel("Message").fill("<b>Grüße</b>");
  await pages[0].getByRole("button", { name: "Send" }).click();
  assert.equal(await pages[0].getByRole("listitem").textContent(), "<b>Grüße</b>");
  await pages[1].getByText("Not connected").waitFor();
  assert.equal(await pages[1].getByRole("listitem").count(), 0);
  await closeWithoutFaults(pages);
});
