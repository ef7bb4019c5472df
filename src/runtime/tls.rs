//! The cryptography beneath the clients and servers that kube does not build.

use rustls::crypto::CryptoProvider;

#[expect(deprecated, reason = "ring has no post-quantum key exchange, and is what kube uses too")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub fn install_provider() {
    // It fails only if there is one already.
    let _ = provider().install_default();
}
