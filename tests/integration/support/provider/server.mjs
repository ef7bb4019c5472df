// An OpenID Connect provider for the console's tests, at which any login name signs in.
// Usage: node server.mjs ISSUER REDIRECT_URI CLIENT_SECRET ALGORITHM. It makes a new key, and prints its address.

import { generateKeyPairSync, randomUUID } from "node:crypto";
import { createServer } from "node:http";
import Provider from "oidc-provider";

const [issuer, redirectUri, secret, algorithm] = process.argv.slice(2);

// Node.js deadlocks if it collects the generator's garbage during a later `export()`, so the generator encodes the key.
const asJwk = { privateKeyEncoding: { format: "jwk" }, publicKeyEncoding: { format: "jwk" } };
const { privateKey } =
  algorithm === "ES256"
    ? generateKeyPairSync("ec", { namedCurve: "P-256", ...asJwk })
    : generateKeyPairSync("rsa", { modulusLength: 2048, ...asJwk });

const GROUPS = {
  ann: [...Array.from({ length: 199 }, () => randomUUID()), "approvers"],
  bob: ["approvers"],
  carol: ["approvers"],
  root: ["system:masters"],
};

function claimsOf(login) {
  const email = login === "nameless" ? "" : `${login}@example.com`;
  return { sub: login, email, email_verified: login !== "unverified", groups: GROUPS[login] ?? [] };
}

const provider = new Provider(issuer, {
  clients: [
    { client_id: "console", client_secret: secret, redirect_uris: [redirectUri], id_token_signed_response_alg: algorithm },
  ],
  jwks: { keys: [{ ...privateKey, kid: randomUUID(), use: "sig" }] },
  cookies: { keys: [randomUUID()] },
  claims: { email: ["email", "email_verified"], profile: ["groups"] },
  conformIdTokenClaims: false,
  pkce: { required: () => true },
  features: { devInteractions: { enabled: false } },
  interactions: { url: (_, interaction) => `/login/${interaction.uid}` },
  findAccount: (_, login) => ({ accountId: login, claims: () => claimsOf(login) }),
});

async function logIn(request, response) {
  const login = new URL(request.url, issuer).searchParams.get("login");
  if (!login) {
    response.setHeader("content-type", "text/html");
    response.end('<form><input name="login"><button>Log in</button></form>');
    return;
  }
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId: login, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId: login }, consent: { grantId: await grant.save() } };
  await provider.interactionFinished(request, response, result);
}

const serve = provider.callback();
const server = createServer((request, response) => (request.url.startsWith("/login/") ? logIn : serve)(request, response));
server.listen(0, "127.0.0.1", () => console.log(`listening on 127.0.0.1:${server.address().port}`));
