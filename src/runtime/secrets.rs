//! Making and comparing values that nobody may guess.

use ring::rand::{SecureRandom, SystemRandom};

use crate::api::names::{Digest, hex};

#[derive(Debug, thiserror::Error)]
#[error("the system has no source of random numbers")]
pub struct NoRandomness;

pub fn random_bytes<const N: usize>() -> Result<[u8; N], NoRandomness> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map(|()| bytes).map_err(|_| NoRandomness)
}

/// 48 hex digits, which is also long enough for a PKCE verifier.
pub fn random_token() -> Result<String, NoRandomness> {
    Ok(hex(&random_bytes::<24>()?))
}

/// Compares digests, so that the time it takes says nothing about the secret.
pub fn is_same_secret(given: &str, secret: &str) -> bool {
    Digest::of(&[given]) == Digest::of(&[secret])
}
