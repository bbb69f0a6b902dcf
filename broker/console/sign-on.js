// Single sign-on: OAuth 2's authorization code flow, with PKCE.

import { call, keepTokens, redeem } from "./api.js";

const ATTEMPT = "geminga-sign-on";

const base64Url = (/** @type {Uint8Array} */ bytes) =>
  btoa(String.fromCharCode(...bytes))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");
const random = () => base64Url(crypto.getRandomValues(new Uint8Array(32)));
const ownAddress = () => new URL(".", location.href).href;

/** @type {() => Promise<SignOn | null>} */
export const describeSignOn = () => call("geminga/v1/sign-on", { authorization: null });

/** Leaves for the provider's page. */
export async function beginSignOn() {
  const provider = await describeSignOn();
  if (!provider?.authorization_endpoint) throw new Error("the broker cannot reach the identity provider");
  const [state, verifier] = [random(), random()];
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(verifier));
  const url = new URL(provider.authorization_endpoint);
  const asked = {
    response_type: "code",
    client_id: provider.client_id,
    redirect_uri: ownAddress(),
    scope: provider.scope,
    state,
    code_challenge: base64Url(new Uint8Array(digest)),
    code_challenge_method: "S256",
    audience: provider.audience,
    ...(provider.audience.includes(":") && { resource: provider.audience }),
  };
  for (const [name, value] of Object.entries(asked)) url.searchParams.set(name, value);
  sessionStorage.setItem(ATTEMPT, JSON.stringify({ state, verifier, page: location.hash }));
  location.assign(url);
}

/** Takes the provider's answer, if the address has one. It fails with the reason if that signs nobody in. */
export async function finishSignOn() {
  const answer = new URLSearchParams(location.search);
  if (!answer.has("code") && !answer.has("error")) return;
  const attempt = JSON.parse(sessionStorage.getItem(ATTEMPT) ?? "null");
  sessionStorage.removeItem(ATTEMPT);
  history.replaceState(null, "", ownAddress() + (attempt?.page ?? ""));
  // A link could otherwise sign the person in as someone else, or show words of its own.
  if (!attempt || attempt.state !== answer.get("state")) throw new Error("that sign-in was not begun in this tab");
  const code = answer.get("code");
  if (!code) throw new Error(`the provider refused: ${answer.get("error_description") ?? answer.get("error")}`);
  keepTokens(await redeem({ code, code_verifier: attempt.verifier, redirect_uri: ownAddress() }));
}
