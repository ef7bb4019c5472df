//! The three clouds, on loopback: the services that give a pod its credentials, and a token webhook for a worker.
//!
//! Signatures are checked by this file's own code, which shares nothing with the hub's signer.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode, Uri};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jiff::{SignedDuration, Timestamp};
use parking_lot::{Mutex, MutexGuard};
use ring::{digest, hmac};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use yardmaster::sandbox::S3Server;

use super::{TestEnv, text};

pub const POD_ROLE: &str = "arn:aws:iam::123456789012:role/hub";
pub const EKS_CLUSTER: &str = "prod-asia";
pub const AKS_SERVER_ID: &str = "6dae42f8-4368-4678-94ff-3960e28e3630";
/// The group of every user that the webhook knows.
pub const GROUP: &str = "cloud";
/// Every credential that the clouds issue or accept has this in it.
pub const SECRET: &str = "s3cret";

pub struct Cloud {
    url: String,
    token_file: PathBuf,
    state: Arc<Mutex<State>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

#[derive(Default)]
pub struct State {
    /// How long new credentials last.
    pub lifetime: SignedDuration,
    /// Whether the services for credentials leave requests unanswered.
    pub hangs: bool,
    /// Whether the Pod Identity agent gives the S3 server's keys, which that server takes without a session token.
    pub gives_s3_keys: bool,
    /// The path of each request for credentials.
    pub requests: Vec<String>,
    /// The user and the credential of each token that the webhook accepted.
    pub accepted: Vec<(String, String)>,
    pod_token: String,
    /// The user and the end of each bearer token or session token.
    issued: BTreeMap<String, (String, Timestamp)>,
}

impl Cloud {
    /// Starts the clouds, and points every one of the hub's cloud endpoints at them. The pod has IRSA.
    pub async fn start(env: &mut TestEnv) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let state = Arc::new(Mutex::new(State { lifetime: SignedDuration::from_hours(1), ..State::default() }));
        let shared = state.clone();
        let answer = async move |uri: Uri, headers: HeaderMap, body: String| {
            if uri.path() == "/review" {
                return (StatusCode::OK, shared.lock().review(&body));
            }
            shared.lock().requests.push(uri.path().to_owned());
            if shared.lock().hangs {
                std::future::pending::<()>().await;
            }
            let refusal = format!("<ErrorResponse><Error><Code>AccessDenied</Code>{body}</Error></ErrorResponse>");
            let reply = shared.lock().exchange(&uri, &headers, &body);
            reply.map_or((StatusCode::FORBIDDEN, refusal), |reply| (StatusCode::OK, reply))
        };
        let server = tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        let (url, token_file) = (format!("http://{address}"), env.folder.path().join("pod-token"));
        let file = || token_file.display().to_string();
        env.hub_variables = vec![
            ("AWS_REGION", "eu-west-1".into()),
            ("AWS_ENDPOINT_URL_STS", format!("{url}/sts")),
            ("AWS_ROLE_ARN", POD_ROLE.into()),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", file()),
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("{url}/v1/credentials")),
            ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", file()),
            ("GCE_METADATA_HOST", address.to_string()),
            ("CLOUDSDK_API_ENDPOINT_OVERRIDES_IAMCREDENTIALS", url.clone()),
            ("AZURE_AUTHORITY_HOST", format!("{url}/")),
            ("AZURE_TENANT_ID", "tenant".into()),
            ("AZURE_CLIENT_ID", "azure-hub".into()),
            ("AZURE_FEDERATED_TOKEN_FILE", file()),
        ];
        let cloud = Self { url, token_file, state, _server: AbortOnDropHandle::new(server) };
        cloud.rotate_pod_token();
        cloud
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Replaces the pod's token as the kubelet does. The clouds then refuse the old one.
    pub fn rotate_pod_token(&self) {
        let (mut state, draft) = (self.state(), self.token_file.with_extension("new"));
        state.pod_token = format!("{SECRET}.pod.{}", fastrand::u64(..));
        std::fs::write(&draft, &state.pod_token).unwrap();
        std::fs::rename(draft, &self.token_file).unwrap();
    }

    /// Has the pod present a token that the clouds refuse.
    pub fn distrust_pod(&self) {
        self.state().pod_token.clear();
    }

    /// Writes the kubeconfig with which an API server reaches the webhook.
    pub fn webhook_kubeconfig(&self) -> PathBuf {
        let (path, server) = (self.token_file.with_file_name("webhook"), format!("{}/review", self.url));
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "webhook",
            "clusters": [{"name": "webhook", "cluster": {"server": server}}],
            "users": [{"name": "webhook", "user": {}}],
            "contexts": [{"name": "webhook", "context": {"cluster": "webhook", "user": "webhook"}}],
        });
        std::fs::write(&path, kubeconfig.to_string()).unwrap();
        path
    }
}

impl State {
    /// The reply to a request for credentials, or `None` to refuse it.
    fn exchange(&mut self, uri: &Uri, headers: &HeaderMap, body: &str) -> Option<String> {
        let (form, header) = (parse_form(uri.query().unwrap_or(body)), |name: &str| headers.get(name)?.to_str().ok());
        let has = |name: &str, value: &str| form.get(name).is_some_and(|found| found == value);
        match uri.path() {
            "/sts/" if has("Action", "AssumeRoleWithWebIdentity") && has("WebIdentityToken", &self.pod_token) => {
                Some(self.sts_reply("AssumeRoleWithWebIdentity", form.get("RoleArn")?))
            }
            "/sts/" if has("Action", "AssumeRole") && self.signer_of(uri, headers)? == POD_ROLE => {
                Some(self.sts_reply("AssumeRole", form.get("RoleArn")?))
            }
            "/v1/credentials" if header("authorization")? == self.pod_token => {
                let (token, end) = self.issue(POD_ROLE);
                let keys = if self.gives_s3_keys {
                    let (id, key) = S3Server::ADMIN;
                    json!({"AccessKeyId": id, "SecretAccessKey": key, "Token": "", "Expiration": end})
                } else {
                    json!({"AccessKeyId": "ID", "SecretAccessKey": key_for(&token), "Token": token, "Expiration": end})
                };
                Some(keys.to_string())
            }
            "/computeMetadata/v1/instance/service-accounts/default/token" if header("metadata-flavor")? == "Google" => {
                Some(self.oauth_reply("google-hub"))
            }
            "/tenant/oauth2/v2.0/token"
                if has("client_assertion", &self.pod_token)
                    && has("grant_type", "client_credentials")
                    && has("scope", &format!("{AKS_SERVER_ID}/.default")) =>
            {
                Some(self.oauth_reply(form.get("client_id")?))
            }
            path => {
                let account = path.strip_prefix("/v1/projects/-/serviceAccounts/")?;
                self.user_of(header("authorization")?.strip_prefix("Bearer ")?).filter(|user| user == "google-hub")?;
                let (token, end) = self.issue(account.strip_suffix(":generateAccessToken")?);
                Some(json!({"accessToken": token, "expireTime": end}).to_string())
            }
        }
    }

    fn issue(&mut self, user: &str) -> (String, Timestamp) {
        let (token, end) = (format!("{SECRET}/{}+=", self.issued.len()), Timestamp::now() + self.lifetime);
        self.issued.insert(token.clone(), (user.to_owned(), end));
        (token, end)
    }

    fn user_of(&self, token: &str) -> Option<String> {
        self.issued.get(token).filter(|(_, end)| Timestamp::now() < *end).map(|(user, _)| user.clone())
    }

    fn oauth_reply(&mut self, user: &str) -> String {
        json!({"access_token": self.issue(user).0, "expires_in": self.lifetime.as_secs()}).to_string()
    }

    fn sts_reply(&mut self, action: &str, role: &str) -> String {
        let (token, end) = self.issue(role);
        format!(
            r#"<{action}Response xmlns="https://sts.amazonaws.com/doc/2011-06-15/">
              <{action}Result>
                <AssumedRoleUser><Arn>{role}</Arn></AssumedRoleUser>
                <Credentials>
                  <AccessKeyId>IDOFTHEMOCKSESSION</AccessKeyId><SecretAccessKey>{}</SecretAccessKey>
                  <SessionToken>{token}</SessionToken><Expiration>{end}</Expiration>
                </Credentials>
              </{action}Result>
              <ResponseMetadata><RequestId>1</RequestId></ResponseMetadata>
            </{action}Response>"#,
            key_for(&token)
        )
    }

    /// Answers a TokenReview.
    fn review(&mut self, body: &str) -> String {
        let mut review: Value = serde_json::from_str(body).unwrap();
        let token = text(&review["spec"]["token"]);
        let credential = token.strip_prefix("k8s-aws-v1.").map_or(Some(token.to_owned()), session_of_eks_token);
        let found = credential.and_then(|credential| Some((self.user_of(&credential)?, credential)));
        review["status"] = match &found {
            Some((user, _)) => json!({"authenticated": true, "user": {"username": user, "groups": [GROUP]}}),
            None => json!({"authenticated": false}),
        };
        self.accepted.extend(found);
        review.to_string()
    }

    fn signer_of(&self, uri: &Uri, headers: &HeaderMap) -> Option<String> {
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let part = |name: &str| header("authorization")?.split([' ', ',']).find_map(|part| part.strip_prefix(name));
        let (names, session) = (part("SignedHeaders=")?, header("x-amz-security-token")?);
        let lines: String =
            names.split(';').map(|name| Some(format!("{name}:{}\n", header(name)?))).collect::<Option<_>>()?;
        let mut query = Vec::from_iter(uri.query()?.split('&'));
        query.sort_unstable();
        let request = format!("GET\n/sts/\n{}\n{lines}\n{names}\n{}", query.join("&"), sha256(""));
        let expected = signature(&request, header("x-amz-date")?, "eu-west-1", session);
        self.user_of(session).filter(|_| part("Signature=") == Some(&expected))
    }
}

/// The session token in an EKS token, if that is signed with the session's key and for [`EKS_CLUSTER`].
fn session_of_eks_token(token: &str) -> Option<String> {
    let url: Uri = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?.parse().ok()?;
    let (host, params) = (url.host()?, parse_form(url.query()?));
    let region = host.strip_prefix("sts.")?.strip_suffix(".amazonaws.com")?;
    let mut signed: Vec<_> = url.query()?.split('&').filter(|pair| !pair.starts_with("X-Amz-Signature=")).collect();
    signed.sort_unstable();
    let headers = format!("host:{host}\nx-k8s-aws-id:{EKS_CLUSTER}\n\nhost;x-k8s-aws-id");
    let request = format!("GET\n/\n{}\n{headers}\n{}", signed.join("&"), sha256(""));
    let session = params.get("X-Amz-Security-Token")?;
    let expected = signature(&request, params.get("X-Amz-Date")?, region, session);
    (params.get("Action")? == "GetCallerIdentity" && *params.get("X-Amz-Signature")? == expected)
        .then(|| session.clone())
}

/// Signature Version 4 of a canonical request to STS.
fn signature(request: &str, time: &str, region: &str, session: &str) -> String {
    let scope = [time.split('T').next().unwrap(), region, "sts", "aws4_request"];
    let to_sign = format!("AWS4-HMAC-SHA256\n{time}\n{}\n{}", scope.join("/"), sha256(request));
    let mac = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    hex(&scope.into_iter().chain([&*to_sign]).fold(format!("AWS4{}", key_for(session)).into_bytes(), mac))
}

fn key_for(session: &str) -> String {
    format!("{SECRET}-{}", sha256(session))
}

fn sha256(text: &str) -> String {
    hex(digest::digest(&digest::SHA256, text.as_bytes()).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn parse_form(text: &str) -> BTreeMap<String, String> {
    form_urlencoded::parse(text.as_bytes()).into_owned().collect()
}
