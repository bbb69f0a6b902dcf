// A real OpenID provider: node issuer.mjs URL SECONDS [REDIRECT_URI]. Its access tokens are JWTs that last SECONDS.
// Each line of input names the keys to publish, of which the first signs. A key is kept in the file KID.pem.
// It prints "ready" after each such line, "keys" when they are fetched, and "token CLIENT GRANT EXPIRY" for each token.

import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { createInterface } from "node:readline";
import Provider from "../../console/node_modules/oidc-provider/lib/index.js";

const [issuer, seconds, redirect = "http://127.0.0.1/unused"] = process.argv.slice(2);
const APPLICATIONS = ["python", "go", "java", "sdk"];
const GROUPS = { staff: APPLICATIONS, apps: APPLICATIONS, shopkeepers: ["ada", "bob"] };
const groupsOf = (name) => Object.keys(GROUPS).filter((group) => GROUPS[group].includes(name));
const keys = new Map();

function keyNamed(kid) {
  if (!keys.has(kid)) {
    const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
    writeFileSync(`${kid}.pem`, privateKey.export({ type: "pkcs8", format: "pem" }), { mode: 0o600 });
    keys.set(kid, { ...privateKey.export({ format: "jwk" }), kid, alg: "RS256", use: "sig" });
  }
  return keys.get(kid);
}

const application = (name) => ({
  client_id: name,
  client_secret: `secret of ${name}`,
  token_endpoint_auth_method: "client_secret_post",
  grant_types: ["client_credentials"],
  response_types: [],
});

const people = {
  client_id: "people",
  token_endpoint_auth_method: "none",
  grant_types: ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:device_code"],
  redirect_uris: [redirect],
};

const configuration = (kids) => ({
  clients: [...[...APPLICATIONS, "stranger"].map(application), people],
  jwks: { keys: kids.map(keyNamed) },
  ttl: { AccessToken: Number(seconds), ClientCredentials: Number(seconds) },
  // Otherwise a token would be accepted here for 15 s after its end.
  clockTolerance: 0,
  extraTokenClaims: (_, token) => ({ groups: groupsOf(token.accountId ?? token.clientId) }),
  // Some providers give a browser a refresh token unasked, and others do not. Ada's is of the first kind.
  issueRefreshToken: (_, _client, source) =>
    source.scopes.has("offline_access") || (source.kind === "AuthorizationCode" && source.accountId === "ada"),
  features: {
    clientCredentials: { enabled: true },
    deviceFlow: { enabled: true },
    resourceIndicators: {
      // Pulsar's clients say `audience` where the standard says `resource`.
      defaultResource: ({ oidc }) => (oidc.params.grant_type === "client_credentials" ? oidc.body.audience : undefined),
      getResourceServerInfo: (_, audience) => ({
        audience,
        scope: "",
        accessTokenFormat: "jwt",
        jwt: { sign: { alg: "RS256", kid: kids[0] } },
      }),
    },
  },
});

async function report(context, next) {
  await next();
  const { oidc, body } = context;
  if (oidc?.route === "jwks") console.log("keys");
  if (!body?.access_token) return;
  console.log("token", oidc.client.clientId, oidc.params.grant_type, Math.floor(Date.now() / 1000) + body.expires_in);
}

let answer;
const server = createServer((request, response) => answer(request, response));
for await (const line of createInterface(process.stdin)) {
  const provider = new Provider(issuer, configuration(line.split(" ")));
  provider.use(report);
  provider.on("grant.error", (_, error) => console.error(error.message, error.error_detail ?? error.error_description));
  answer = provider.callback();
  const { port, hostname } = new URL(issuer);
  if (!server.listening) await once(server.listen(port, hostname), "listening");
  console.log("ready");
}
process.exit();
