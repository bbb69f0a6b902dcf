// The console signs people in at a real OpenID provider, which is on another site.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { after, before, test } from "node:test";
import {
  assertUsable,
  closeWithoutFaults,
  eventually,
  launchBrowser,
  ROOT,
  Server,
  signToken,
  visit,
} from "./support.js";

const [AUDIENCE, TOKEN_SECONDS] = ["urn:geminga:tests", 6];
const [server, secret] = [new Server(), randomBytes(32)];
const issuer = `http://${server.host.replace(/\d+$/, "200")}:9180`;
const said = [];
let browser, provider;

const button = (page, name) => page.getByRole("button", { name, exact: true });
const tokensBy = (grant) => said.filter((line) => line.startsWith(`token people ${grant} `));
const kept = (page) => page.evaluate(() => sessionStorage.length + localStorage.length + document.cookie.length);

async function goToProvider(hash = "") {
  const page = await visit(browser, `${server.url}/${hash}`);
  const asked = page.waitForRequest((request) => request.url().startsWith(`${issuer}/auth?`));
  await button(page, "Sign in with single sign-on").click();
  return [page, new URL((await asked).url()).searchParams];
}

async function agreeAs(page, user) {
  await page.getByPlaceholder("Enter any login").fill(user);
  await page.getByPlaceholder("and password").fill("any");
  await button(page, "Sign-in").click();
  await button(page, "Continue").click();
}

async function assertTurnedAway(page, words) {
  await page.getByRole("alert").getByText(words).waitFor();
  await button(page, "Sign in with single sign-on").waitFor();
  assert.equal(await button(page, "Sign out").count(), 0);
  assert.equal(new URL(page.url()).search, "");
}

before(async () => {
  const argv = [join(ROOT, "tests/interop/platform/issuer.mjs"), issuer, TOKEN_SECONDS, `${server.url}/console/`];
  provider = spawn(process.execPath, argv, { cwd: server.directory, stdio: ["pipe", "pipe", "ignore"] });
  createInterface(provider.stdout).on("line", (line) => said.push(line));
  provider.stdin.write("first\n");
  await eventually("the provider is ready", () => said.includes("ready"));
  writeFileSync(join(server.directory, "key"), secret, { mode: 0o600 });
  const oidc = `--oidc-issuer ${issuer} --oidc-audience ${AUDIENCE} --oidc-client-id people --oidc-groups-claim groups`;
  browser = await launchBrowser();
  await server.start(`standalone --token-secret-key key --superuser root ${oidc}`);
  server.authorization = `Bearer ${signToken(secret, "root")}`;
  await server.addNamespace("shop/checkout", ["shopkeepers"]);
  await server.addTopic("shop/checkout/orders");
});

after(() => Promise.all([provider?.kill(), browser?.close(), server.remove()]));

test("a link survives signing on, the session outlives its tokens, and signing out forgets", async () => {
  const [page, asked] = await goToProvider("#/topics/shop/checkout/orders");
  const sent = ["code_challenge_method", "audience", "resource"].map((name) => asked.get(name));
  assert.deepEqual(sent, ["S256", AUDIENCE, AUDIENCE]);
  const direct = [];
  page.on("request", (request) => request.url() === `${issuer}/token` && direct.push(request.url()));
  await agreeAs(page, "ada");
  await page.getByRole("button", { name: /^Message TTL/ }).waitFor();
  assert.equal(page.url(), `${server.url}/console/#/topics/shop/checkout/orders`);

  // The second renewal needs the refresh token that the first has brought.
  const signedOn = Date.now();
  await eventually("two tokens have expired", () => Date.now() > signedOn + 2000 * TOKEN_SECONDS + 1000);
  await server.subscribe("shop/checkout/orders", "latecomer");
  await page.getByText("latecomer").first().waitFor();
  await page.reload();
  await page.getByText("latecomer").first().waitFor();
  const renewals = tokensBy("refresh_token").length;
  assert.ok(renewals >= 2 && renewals <= (Date.now() - signedOn) / (500 * TOKEN_SECONDS) + 1, `${renewals} renewals`);
  assert.deepEqual(direct, []);

  await button(page, "Sign out").click();
  await page.getByRole("heading", { name: "Sign in" }).waitFor();
  assert.equal(await kept(page), 0);
  await assertUsable(page);
  await closeWithoutFaults([page]);
});

test("without a refresh token, the console asks for a new sign-in when the token expires", async () => {
  const [page] = await goToProvider();
  await agreeAs(page, "bob");
  await page.getByRole("link", { name: "shop/checkout" }).first().waitFor();
  await assertTurnedAway(page, /expired|sign in again/i);
  await closeWithoutFaults([page]);
});

test("a refusal at the provider is shown, and the next try succeeds", async () => {
  const [page] = await goToProvider();
  await page.getByRole("link", { name: "Cancel" }).click();
  await assertTurnedAway(page, /aborted|denied|refused/i);
  await button(page, "Sign in with single sign-on").click();
  await agreeAs(page, "ada");
  await page.getByRole("link", { name: "shop/checkout" }).first().waitFor();
  await closeWithoutFaults([page]);
});

test("a good code that comes back with a wrong state is not redeemed", async () => {
  const page = await visit(browser, server.url);
  const redeemed = tokensBy("authorization_code").length;
  const alter = (route) => route.continue({ url: route.request().url().replace("state=", "state=x") });
  await page.route((url) => url.pathname === "/auth", alter);
  await button(page, "Sign in with single sign-on").click();
  await agreeAs(page, "ada");
  await assertTurnedAway(page, /not begun in this tab/);
  assert.equal(tokensBy("authorization_code").length, redeemed);
  await closeWithoutFaults([page]);
});
