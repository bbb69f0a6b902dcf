// Offers single sign-on, and asks for a token, or a user and a password.

import { call, credentials, reasonOf } from "./api.js";
import { choices, h, notice, patch } from "./dom.js";
import { sentence } from "./format.js";
import { beginSignOn, describeSignOn } from "./sign-on.js";

/** @param {FormData} data */
function authorizationIn(data) {
  const token = data.get("token")?.toString().trim();
  if (token !== undefined) {
    if (!/^[!-~]+$/.test(token)) throw new Error("that is not a token");
    return `Bearer ${token}`;
  }
  const bytes = new TextEncoder().encode(`${data.get("user")}:${data.get("password")}`);
  return `Basic ${btoa(String.fromCharCode(...bytes))}`;
}

/** Stands in for the form where the network could read what is entered. */
function wayToHttps() {
  const link = h("a", { href: location.href.replace(/^http:/, "https:") }, "Open it over HTTPS");
  const words = notice("warn", "This page came over plain HTTP, so the network could read your credentials.");
  return h("div", "card stack sign-in", h("h1", {}, "Sign in"), words, link);
}

/**
 * @param {string} reason Why earlier credentials stopped working, if they did.
 * @param {() => void} onSignedIn
 */
export function signInForm(reason, onSignedIn) {
  if (!isSecureContext) return wayToHttps();
  const [methods, fields, problem] = [h("div"), h("div", "stack"), h("div", { role: "alert" })];
  /** @type {(label: string, name: string, type: string, autocomplete: string) => HTMLElement} */
  const field = (label, name, type, autocomplete) =>
    h("label", "field", label, h("input", { name, type, autocomplete, required: true }));
  const complain = (/** @type {string} */ words) => patch(problem, words && notice("bad", `${sentence(words)}.`));

  /** @param {string} method */
  function use(method) {
    patch(methods, choices("Sign in with", { token: "Token", password: "User and password" }, method, use));
    const login = [
      field("User", "user", "text", "username"),
      field("Password", "password", "password", "current-password"),
    ];
    fields.replaceChildren(...(method === "token" ? [field("Token", "token", "password", "off")] : login));
  }

  const heading = h("h1", {}, "Sign in");
  const form = h(
    "form",
    "card stack sign-in",
    heading,
    methods,
    fields,
    problem,
    h("button", { type: "submit", class: "primary" }, "Sign in"),
    h("small", {}, "Your credentials stay in this tab until you close it or sign out."),
  );
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    try {
      const authorization = authorizationIn(new FormData(form));
      await call("geminga/v1/whoami", { authorization });
      credentials.set(authorization);
      onSignedIn();
    } catch (error) {
      complain(reasonOf(error));
    }
  });
  const onclick = () => beginSignOn().catch((error) => complain(reasonOf(error)));
  const single = h("button", { type: "button", class: "primary", onclick }, "Sign in with single sign-on");
  describeSignOn().then(
    (provider) => provider && heading.after(single),
    (error) => complain(reasonOf(error)),
  );
  use("token");
  complain(reason);
  return form;
}
