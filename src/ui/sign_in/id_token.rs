//! Checking that an ID token is the provider's, and is meant for this sign-in.

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Validation};
use serde::Deserialize;
use serde_json::Value;

use super::config::Oidc;
use super::identity::Claims;
use super::signatures::install_provider;
use crate::runtime::secrets::is_same_secret;

/// `keys` are the provider's. One of a kind that is unknown here is left out, and spoils no other.
pub fn verified_claims(token: &str, keys: &[Value], oidc: &Oidc, nonce: &str) -> Result<Claims, String> {
    install_provider();
    let header = jsonwebtoken::decode_header(token).map_err(|_| "the provider's ID token is not a signed JWT")?;
    let mut validation = Validation::new(header.alg);
    validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
    validation.set_issuer(&[&oidc.issuer_url]);
    validation.set_audience(&[&oidc.client_id]);
    validation.validate_nbf = true;

    let may_have_signed = |key: &Jwk| {
        key.common.public_key_use != Some(PublicKeyUse::Encryption)
            && (header.kid.is_none() || header.kid == key.common.key_id)
    };
    let keys = keys.iter().filter_map(|key| Jwk::deserialize(key).ok()).filter(may_have_signed);
    let mut outcomes = keys
        .filter_map(|key| Some(jsonwebtoken::decode::<Claims>(token, &DecodingKey::from_jwk(&key).ok()?, &validation)));
    let is_another_key = |kind: &ErrorKind| matches!(kind, ErrorKind::InvalidSignature | ErrorKind::InvalidAlgorithm);
    let signed = outcomes.find(|outcome| !outcome.as_ref().is_err_and(|error| is_another_key(error.kind())));
    let claims = signed.ok_or("none of the provider's public keys has signed its ID token")?.map_err(explain)?.claims;

    if !claims.get("nonce").and_then(Value::as_str).is_some_and(|its| is_same_secret(its, nonce)) {
        return Err("the ID token is for another sign-in".to_owned());
    } else if claims.get("azp").is_some_and(|party| *party != *oidc.client_id) {
        return Err("the ID token was issued to another client".to_owned());
    }
    Ok(claims)
}

fn explain(error: jsonwebtoken::errors::Error) -> String {
    match error.kind() {
        ErrorKind::ExpiredSignature | ErrorKind::ImmatureSignature => {
            "the ID token is not valid at this time: check the clocks of the console and the provider".to_owned()
        }
        ErrorKind::InvalidIssuer => "the ID token has another issuer: check oidc.issuerUrl".to_owned(),
        ErrorKind::InvalidAudience => "the ID token is for another client: check oidc.clientId".to_owned(),
        _ => format!("the ID token is not valid: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::URL_SAFE_NO_PAD;
    use ring::signature::{Ed25519KeyPair, KeyPair};
    use serde_json::json;

    use super::*;

    fn key_pair(seed: u8) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap()
    }

    /// `header` and `claims` edit those of a good token.
    fn verify(header: Value, claims: Value, sign: impl Fn(&[u8]) -> Vec<u8>) -> Result<Claims, String> {
        let now = jiff::Timestamp::now().as_second();
        let good = json!({"iss": "https://id.test", "aud": "ym", "sub": "7", "exp": now + 600, "nonce": "n"});
        let parts = [(json!({"alg": "EdDSA"}), header), (good, claims)].map(|(mut part, edit)| {
            json_patch::merge(&mut part, &edit);
            URL_SAFE_NO_PAD.encode(part.to_string())
        });
        let message = parts.join(".");
        let public = |seed| URL_SAFE_NO_PAD.encode(key_pair(seed).public_key());
        let keys = [
            json!({"kty": "unknown"}),
            json!({"kty": "oct", "k": public(1)}),
            json!({"kty": "OKP", "crv": "Ed25519", "kid": "old", "x": public(2)}),
            json!({"kty": "OKP", "crv": "Ed25519", "kid": "new", "x": public(1)}),
            json!({"kty": "OKP", "crv": "Ed25519", "use": "enc", "x": public(3)}),
        ];
        let oidc = Oidc { issuer_url: "https://id.test".into(), client_id: "ym".into(), ..Oidc::default() };
        verified_claims(&format!("{message}.{}", URL_SAFE_NO_PAD.encode(sign(message.as_bytes()))), &keys, &oidc, "n")
    }

    fn signed_by(seed: u8) -> impl Fn(&[u8]) -> Vec<u8> {
        move |message| key_pair(seed).sign(message).as_ref().to_vec()
    }

    #[test]
    fn a_token_counts_only_if_one_of_the_providers_signing_keys_made_it() {
        for (header, seed, is_valid) in [
            (json!({}), 1, true),
            (json!({"kid": "old"}), 2, true),
            (json!({"kid": "old"}), 1, false),
            (json!({}), 3, false),
            (json!({}), 4, false),
        ] {
            assert_eq!(verify(header.clone(), json!({}), signed_by(seed)).is_ok(), is_valid, "{header} {seed}");
        }
        assert!(verify(json!({"alg": "none"}), json!({}), |_| Vec::new()).is_err());
        let public_as_secret = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, key_pair(1).public_key().as_ref());
        let sign = |message: &[u8]| ring::hmac::sign(&public_as_secret, message).as_ref().to_vec();
        assert!(verify(json!({"alg": "HS256"}), json!({}), sign).is_err());
    }

    #[test]
    fn a_token_for_another_time_client_or_sign_in_is_refused() {
        let cases = [
            (json!({"exp": 1}), "clocks"),
            (json!({"nbf": 99_999_999_999_i64}), "clocks"),
            (json!({"exp": null}), "not valid"),
            (json!({"iss": "https://id.test/"}), "another issuer"),
            (json!({"aud": "other"}), "another client"),
            (json!({"aud": null}), "not valid"),
            (json!({"aud": ["ym", "other"], "azp": "other"}), "another client"),
            (json!({"nonce": "m"}), "another sign-in"),
            (json!({"nonce": null}), "another sign-in"),
        ];
        for (claims, expected) in cases {
            let why = verify(json!({}), claims.clone(), signed_by(1)).unwrap_err();
            assert!(why.contains(expected), "{claims}: {why}");
        }
    }
}
