//! Entra's access token for AKS, in exchange for the pod's federated token.

use jiff::Timestamp;
use reqwest::Url;

use super::error::{Error, Service};
use super::http::{Http, post_form};
use super::token::Token;
use super::variables::Variables;

/// The application that stands for every AKS cluster. It is the only audience that the hub asks a token for.
pub const AKS_SERVER_ID: &str = "6dae42f8-4368-4678-94ff-3960e28e3630";

const TOKEN_FILE: &str = "AZURE_FEDERATED_TOKEN_FILE";

const ENTRA: Service = Service {
    name: "Microsoft Entra",
    advice: "give the managed identity a federated credential for the hub's ServiceAccount, and check its client id",
};

pub async fn pod_token(http: &Http, variables: &Variables) -> Result<Token, Error> {
    required(variables, TOKEN_FILE)?;
    let (url, client_id) = (token_url(variables)?, required(variables, "AZURE_CLIENT_ID")?);
    let (assertion, scope) = (variables.read_token_file(TOKEN_FILE).await?, format!("{AKS_SERVER_ID}/.default"));
    let fields = [
        ("grant_type", "client_credentials"),
        ("client_id", client_id),
        ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"),
        ("client_assertion", &assertion),
        ("scope", &scope),
    ];
    let asked_at = Timestamp::now();
    Token::from_oauth_reply(ENTRA, &http.send(ENTRA, post_form(url, &fields)).await?, asked_at)
}

fn token_url(variables: &Variables) -> Result<Url, Error> {
    let path = [required(variables, "AZURE_TENANT_ID")?, "oauth2", "v2.0", "token"];
    variables.url("AZURE_AUTHORITY_HOST", "https://login.microsoftonline.com", &path)
}

fn required<'a>(variables: &'a Variables, variable: &'static str) -> Result<&'a str, Error> {
    let fix = "label it azure.workload.identity/use=true, annotate its ServiceAccount with the client id";
    variables.get(variable).ok_or(Error::NoIdentity { cloud: "Azure", variable, fix })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_authority_is_the_public_clouds_unless_the_pod_names_another() {
        for (authority, host) in [("", "login.microsoftonline.com"), ("https://login.example.us/", "login.example.us")]
        {
            let variables = Variables::new([("AZURE_TENANT_ID", "t"), ("AZURE_AUTHORITY_HOST", authority)]);
            assert_eq!(token_url(&variables).unwrap().as_str(), format!("https://{host}/t/oauth2/v2.0/token"));
        }
    }
}
