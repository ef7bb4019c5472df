# The config file of `yardmaster console`. It needs `url`, `oidc.issuerUrl` and `oidc.clientId`. Every other key has its
# default here. With the chart, write these keys under `console.config`. See docs/console.md.

# The address that people open, with no path. Register it with /callback at its end as the client's redirect URI.
url: https://yardmaster.example.com

oidc:
  # Exactly as the provider names itself.
  issuerUrl: https://login.example.com
  clientId: yardmaster
  # What to ask for beside `openid`. Dex and Okta send groups only with the scope `groups`.
  scopes: [email, profile]

  # Copy the keys below from your API server's --oidc-… flags, so that a person has one name here and in kubectl.
  usernameClaim: sub
  # Default: none for the claim `email`, and otherwise the issuer's URL and `#`. Write "-" for none.
  # usernamePrefix: "oidc:"
  # Default: people are in no groups.
  # groupsClaim: groups
  # groupsPrefix: "oidc:"
  # Only accounts whose ID token has these claims and values may sign in.
  requiredClaims: {}

# How long a sign-in lasts, up to 12h. A person keeps the groups that they signed in with until then.
sessionLifetime: 1h

# Holds the files `cookie-key`, `client-secret` (unless the client is public) and `ca.crt` (unless the system's
# certificates trust the provider).
secretsFolder: /etc/yardmaster-secrets

# Where to serve the pages, /healthz and /readyz, in plain HTTP.
listen: 0.0.0.0:8080

# The hub's namespace.
namespace: yardmaster-system

# The management cluster. Default: $KUBECONFIG, ~/.kube/config, or the pod's ServiceAccount.
# kubeconfig: /etc/yardmaster/kubeconfig

log:
  format: text
  level: info
