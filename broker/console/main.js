// Finds out who is looking, and shows the page that the address names.

import { call, credentials, Refusal, reasonOf, seesAll } from "./api.js";
import { auditPage } from "./audit.js";
import { empty, h, patch } from "./dom.js";
import { erasuresPage, receiptPage } from "./erasures.js";
import { legalHoldsPage } from "./legal-holds.js";
import { failure } from "./live.js";
import { messagesPage } from "./messages.js";
import { clusterPage, namespacePage, overviewPage } from "./pages.js";
import { followPauses } from "./paused.js";
import { signInForm } from "./sign-in.js";
import { finishSignOn } from "./sign-on.js";
import { tenantPage, tenantsPage } from "./tenants.js";
import { topicPage } from "./topic.js";
import { deletedPage } from "./undo.js";

const RETRY_DELAY = 3000;

const part = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const [main, sections, identity] = [part("page"), part("sections"), part("identity")];
let current = new AbortController();

function leavePage() {
  current.abort();
  current = new AbortController();
  return current.signal;
}

function pathParts() {
  try {
    return (location.hash.split("?")[0] ?? "").split("/").slice(1).map(decodeURIComponent);
  } catch {
    return ["unknown"];
  }
}

/**
 * @param {Visit} visit
 * @returns {{ title: string, beside?: Child, above?: Child, body: Child }}
 */
function pageFor(visit) {
  const [section, ...names] = pathParts();
  const name = names.join("/");
  // A link must not be able to steer a call to another route.
  const isSound = name.split("/").every((part) => !["", ".", ".."].includes(part));
  if (!section) return overviewPage(visit);
  if (section === "cluster") return clusterPage(visit);
  if (section === "deleted") return deletedPage(visit);
  if (section === "legal-holds") return legalHoldsPage(visit);
  if (section === "erasures" && !name) return erasuresPage(visit);
  if (section === "erasures" && /^[0-9a-f]{16}$/.test(name)) return receiptPage(visit, name);
  if (section === "audit") return auditPage(visit);
  if (section === "tenants" && !name) return tenantsPage(visit);
  if (section === "tenants" && !name.includes("/") && isSound) return tenantPage(visit, name);
  if (section === "namespaces" && names.length === 2 && isSound) return namespacePage(visit, name);
  if (section === "topics" && names.length === 3 && isSound) return topicPage(visit, name);
  if (section === "messages" && names.length === 3 && isSound) return messagesPage(visit, name);
  const home = h("a", { href: "#/" }, "Go to the overview");
  return { title: "Not found", body: h("div", "card", empty("The console has no such page", home)) };
}

/** @param {Identity} who */
function drawHeader(who) {
  /** @type {(section: string, title: string) => Child} */
  const link = (section, title) =>
    h("a", { href: `#/${section}`, "aria-current": (pathParts()[0] ?? "") === section && "page" }, title);
  patch(
    sections,
    link("", "Overview"),
    seesAll(who) && link("cluster", "Cluster"),
    (seesAll(who) || who.admin_of.length > 0) && [
      link("tenants", "Tenants"),
      link("deleted", "Deleted"),
      link("erasures", "Erasures"),
    ],
    (seesAll(who) || who.legal_holds) && link("legal-holds", "Legal holds"),
    seesAll(who) && link("audit", "Audit log"),
  );
  const signOut = () => {
    credentials.forget();
    show();
  };
  const action = credentials.get()
    ? h("button", { type: "button", onclick: signOut }, "Sign out")
    : h("button", { type: "button", onclick: () => askToSignIn("") }, "Sign in");
  const open = h("span", "muted roomy", "Authentication is off");
  const cluster = h("bdi", { class: "badge plain", title: "The cluster" }, who.cluster);
  patch(identity, cluster, who.authentication ? [h("bdi", "muted", who.role), action] : open);
}

/** @param {string} reason */
function askToSignIn(reason) {
  leavePage();
  credentials.forget();
  patch(sections, h("a", { href: "#/", onclick: show }, "Overview"));
  patch(identity);
  document.title = "Sign in · Geminga";
  main.replaceChildren(signInForm(reason, show));
  main.querySelector("input")?.focus();
}

async function show() {
  const signal = leavePage();
  try {
    /** @type {Identity} */
    const who = await call("geminga/v1/whoami", { signal });
    await followPauses(signal);
    if (signal.aborted) return;
    const { title, beside, above, body } = pageFor({ who, signal });
    const heading = h("h1", {}, h("bdi", {}, title));
    document.title = `${heading.textContent} · Geminga`;
    drawHeader(who);
    main.replaceChildren(h("div", "stack", h("div", "heading", above, h("div", "title", heading, beside)), body));
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  } catch (error) {
    if (signal.aborted) return;
    if (error instanceof Refusal && error.status === 401) return askToSignIn(credentials.get() ? reasonOf(error) : "");
    main.replaceChildren(h("div", "card", failure(error)));
    setTimeout(() => signal.aborted || show(), RETRY_DELAY);
  }
}

addEventListener("hashchange", show);
addEventListener("signed-out", show);
// An answer that nobody here asked for signs nobody out.
finishSignOn().then(show, (error) => (credentials.get() ? show() : askToSignIn(reasonOf(error))));
