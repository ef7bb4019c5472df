//! Lets `jsonwebtoken` check signatures with `ring`, which the TLS clients use already. Its own choices are a second
//! library in C, or the crate `rsa`, which has an open advisory.

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::{ErrorKind, Result};
use jsonwebtoken::signature::{Error, Verifier};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind};
use ring::signature::{self, RsaParameters, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm};

static PROVIDER: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
    verifier_factory: verifier,
    key_utils: KeyUtils::new_unimplemented(),
};

pub fn install_provider() {
    // This fails only if it is installed already.
    let _ = PROVIDER.install_default();
}

enum PublicKey {
    Rsa(RsaPublicKeyComponents<Vec<u8>>, &'static RsaParameters),
    Curve(Vec<u8>, &'static dyn VerificationAlgorithm),
}

struct RingVerifier(Algorithm, PublicKey);

/// No algorithm with a shared secret is accepted: anyone could then sign with the provider's public key.
fn verifier(algorithm: &Algorithm, key: &DecodingKey) -> Result<Box<dyn JwtVerifier>> {
    let rsa = |parameters| match key.kind() {
        DecodingKeyKind::RsaModulusExponent { n, e } => {
            // Some providers pad the modulus with a zero, which ring refuses.
            let [n, e] = [n, e].map(|number| number.iter().copied().skip_while(|byte| *byte == 0).collect());
            Some(PublicKey::Rsa(RsaPublicKeyComponents { n, e }, parameters))
        }
        DecodingKeyKind::SecretOrDer(_) => None,
    };
    let curve = |parameters| Some(PublicKey::Curve(key.try_get_as_bytes().ok()?.to_vec(), parameters));
    let public_key = match algorithm {
        _ if key.family() != algorithm.family() => None,
        Algorithm::RS256 => rsa(&signature::RSA_PKCS1_2048_8192_SHA256),
        Algorithm::RS384 => rsa(&signature::RSA_PKCS1_2048_8192_SHA384),
        Algorithm::RS512 => rsa(&signature::RSA_PKCS1_2048_8192_SHA512),
        Algorithm::PS256 => rsa(&signature::RSA_PSS_2048_8192_SHA256),
        Algorithm::PS384 => rsa(&signature::RSA_PSS_2048_8192_SHA384),
        Algorithm::PS512 => rsa(&signature::RSA_PSS_2048_8192_SHA512),
        Algorithm::ES256 => curve(&signature::ECDSA_P256_SHA256_FIXED),
        Algorithm::ES384 => curve(&signature::ECDSA_P384_SHA384_FIXED),
        Algorithm::EdDSA => curve(&signature::ED25519),
        _ => None,
    };
    Ok(Box::new(RingVerifier(*algorithm, public_key.ok_or(ErrorKind::InvalidAlgorithm)?)))
}

impl Verifier<Vec<u8>> for RingVerifier {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> std::result::Result<(), Error> {
        let verified = match &self.1 {
            PublicKey::Rsa(key, parameters) => key.verify(parameters, message, signature),
            PublicKey::Curve(key, parameters) => UnparsedPublicKey::new(*parameters, key).verify(message, signature),
        };
        verified.map_err(|_| Error::new())
    }
}

impl JwtVerifier for RingVerifier {
    fn algorithm(&self) -> Algorithm {
        self.0
    }
}
