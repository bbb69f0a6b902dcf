// Another site's page, served by this test, gets nowhere with a broker that has no authentication.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { after, before, test } from "node:test";
import { launchBrowser, Server, visit } from "./support.js";

const TRIM = "/admin/geminga/v1/persistent/public/default/orders/actions";
const BODY = '{"trim":{"before":"latest"}}';
const server = new Server();
const [OTHER_PORT, PROXY_PORT] = [8181, 8182];
const other = createServer((_, answer) => answer.setHeader("content-type", "text/html").end("<body>Another site"));
/** Under a prefix, and rewriting Host, as nginx does by default. */
const proxy = createServer((asked, answer) => {
  const options = { method: asked.method, headers: { ...asked.headers, host: `${server.host}:8180` } };
  const relay = (given) => given.pipe(answer.writeHead(given.statusCode, given.headers));
  asked.pipe(request(server.url + asked.url.replace("/mq", ""), options, relay).on("error", () => answer.destroy()));
});
let browser;

const messages = async () => (await server.explain("public/default/orders")).messages;

before(async () => {
  [browser] = await Promise.all([launchBrowser(server.host), server.start("standalone --http-host a.test,mq.test")]);
  await once(other.listen(OTHER_PORT, server.host), "listening");
  await once(proxy.listen(PROXY_PORT, server.host), "listening");
  await server.run("produce orders -m", "<script>document.title='ran'</script>");
});

after(async () => {
  await browser?.close();
  await Promise.all([server.remove(), other.close(), proxy.close()]);
});

// Browsers send Sec-Fetch-Site to a loopback address, and over plain HTTP to a name they do not.
for (const [from, to] of [
  [`${server.host}:${OTHER_PORT}`, `${server.host}:8180`],
  [`other.test:${OTHER_PORT}`, `${server.host}:8180`],
  [`other.test:${OTHER_PORT}`, "mq.test:8180"],
  [`mq.test:${OTHER_PORT}`, "mq.test:8180"],
]) {
  test(`a page of ${from} can neither drive nor frame ${to}`, async () => {
    const [page, url] = [await visit(browser, `http://${from}/`), `http://${to}${TRIM}`];
    const attempts = await page.evaluate(
      async ([url, body]) => {
        const tried = [
          fetch(url, { method: "POST", body, mode: "no-cors", referrerPolicy: "no-referrer" }),
          fetch(url, { method: "POST", body, headers: { "x-requested-with": "geminga-console" } }),
          fetch(new URL("/admin/v2/tenants", url)),
        ];
        return (await Promise.allSettled(tried)).map((outcome) => outcome.status);
      },
      [url, BODY],
    );
    assert.deepEqual(attempts.slice(1), ["rejected", "rejected"]);

    await page.setContent(`<iframe src="http://${to}/console/"></iframe>`);
    assert.equal(await page.frames()[1].locator(".brand").count(), 0);

    // A form's plain text can be made valid JSON.
    const field = `name='${BODY.slice(0, -2)},"x":"' value='"}}'`;
    await page.setContent(`<form method=post enctype=text/plain action="${url}"><input ${field}><button>Go`);
    const [answer] = await Promise.all([page.waitForResponse(url), page.getByRole("button").click()]);
    assert.equal(answer.status(), 403);
    assert.equal(await messages(), 1);
  });
}

test("a link from another site opens the console", async () => {
  const page = await visit(browser, `http://other.test:${OTHER_PORT}/`);
  await page.setContent(`<a href="${server.url}/#/topics/public/default/orders">Look</a>`);
  await page.getByRole("link").click();
  await page.getByText("in 1 message can be read").waitFor();
});

test("a name that is pointed at the broker is refused, unless it was given", async () => {
  const page = await visit(browser, "http://rebound.test:8180/");
  await page.getByText('if "rebound.test" is yours, give it with --http-host').waitFor();
  const statuses = await page.evaluate(
    async ([path, body]) => [
      (await fetch("/admin/v2/tenants", { referrerPolicy: "no-referrer" })).status,
      (await fetch(path, { method: "POST", body })).status,
    ],
    [TRIM, BODY],
  );
  assert.deepEqual(statuses, [403, 403]);
  await (await visit(browser, "http://mq.test:8180/")).getByText("Healthy").waitFor();
  const [asProgram] = await once(
    request(`${server.url}/admin/v2/tenants`, { headers: { host: "x.test" } }).end(),
    "response",
  );
  assert.equal(asProgram.resume().statusCode, 200);
});

test("a payload is served as data that no tab may run", async () => {
  const page = await visit(browser, `${server.url}/console/`);
  const path = "/admin/v2/persistent/public/default/orders/examinemessage?initialPosition=earliest&messagePosition=1";
  const answer = await page.request.get(server.url + path);
  assert.match(await answer.text(), /<script>/);
  assert.doesNotMatch(answer.headers()["content-type"], /html|xml/);
  assert.equal(answer.headers()["x-content-type-options"], "nosniff");
  assert.match(answer.headers()["content-security-policy"], /sandbox/);
});

test("the console works through a proxy, and a program may do what the pages could not", async () => {
  const page = await visit(browser, `http://proxy.test:${PROXY_PORT}/mq/#/topics/public/default/orders`);
  await page.getByRole("button", { name: /^Message TTL/ }).click();
  await page.keyboard.type("1h");
  await page.getByRole("button", { name: "Apply" }).click();
  await page.getByText("the change is applied").waitFor();
  assert.ok((await fetch(server.url + TRIM, { method: "POST", body: BODY })).ok);
  assert.equal(await messages(), 0);
  await page.getByText("Nothing is kept.").waitFor();
  assert.deepEqual(page.faults, []);
});
