//! Keeping a value in the browser, where nobody can read or change it.
//!
//! A browser takes about 4 KB in one cookie, and proxies about 8 KB in all. The ids of 200 groups are over 7 KB. So a
//! value is compressed, encrypted whole, and then spread over several cookies. `axum-extra`'s private cookies are
//! encrypted one by one and must be text, which would encode it twice.

use std::io::Write;

use axum_extra::extract::cookie::{Cookie, CookieJar, SameSite};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use jiff::Timestamp;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce};
use ring::hkdf::{HKDF_SHA256, Salt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::runtime::secrets::random_bytes;

const MIN_SECRET_BYTES: usize = 32;
const PART_BYTES: usize = 3600;
/// With more, a proxy would refuse every later request of that browser.
const MAX_PARTS: usize = 2;

pub struct EncryptedCookies {
    key: LessSafeKey,
    is_https: bool,
}

impl EncryptedCookies {
    pub fn new(secret: &str, is_https: bool) -> Result<Self, String> {
        let material = Salt::new(HKDF_SHA256, b"yardmaster console").extract(secret.as_bytes());
        let key = material.expand(&[], &AES_256_GCM).ok().filter(|_| secret.len() >= MIN_SECRET_BYTES);
        let key = key.ok_or(format!(
            "cookie-key has under {MIN_SECRET_BYTES} characters: make one with `openssl rand -hex 32`"
        ))?;
        Ok(Self { key: LessSafeKey::new(key.into()), is_https })
    }

    /// `None` if the value is too large.
    pub fn put(&self, jar: CookieJar, name: &str, value: &impl Serialize, expires: Timestamp) -> Option<CookieJar> {
        let text = self.encrypt(name, &serde_json::to_vec(&(expires, value)).ok()?)?;
        let parts = Some(text.as_bytes().chunks(PART_BYTES)).filter(|parts| parts.len() <= MAX_PARTS)?;
        let lifetime = expires.duration_since(Timestamp::now()).unsigned_abs().try_into().ok()?;
        Some(parts.enumerate().fold(self.remove(jar, name), |jar, (index, part)| {
            let mut cookie = self.cookie(name, index, String::from_utf8_lossy(part).into_owned());
            cookie.set_max_age(Some(lifetime));
            jar.add(cookie)
        }))
    }

    pub fn get<T: DeserializeOwned>(&self, jar: &CookieJar, name: &str, now: Timestamp) -> Option<T> {
        let parts = (0..MAX_PARTS).map_while(|index| Some(jar.get(&self.full_name(name, index))?.value()));
        let mut bytes = URL_SAFE_NO_PAD.decode(String::from_iter(parts)).ok()?;
        let (nonce, encrypted) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        let compressed =
            self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), encrypted).ok()?;
        let json = std::io::read_to_string(DeflateDecoder::new(&*compressed)).ok()?;
        let (expires, value): (Timestamp, T) = serde_json::from_str(&json).ok()?;
        (now < expires).then_some(value)
    }

    /// The names of the values in `jar` that begin with `prefix`.
    pub fn names(&self, jar: &CookieJar, prefix: &str) -> Vec<String> {
        let name = |cookie: &Cookie| Some(cookie.name().split_once("yardmaster-")?.1.strip_suffix("-0")?.to_owned());
        jar.iter().filter_map(name).filter(|name| name.starts_with(prefix)).collect()
    }

    pub fn remove(&self, jar: CookieJar, name: &str) -> CookieJar {
        (0..MAX_PARTS).fold(jar, |jar, index| jar.remove(self.cookie(name, index, String::new())))
    }

    /// The name is part of what is authenticated, so that one value cannot stand in for another.
    fn encrypt(&self, name: &str, plain: &[u8]) -> Option<String> {
        let (mut encoder, nonce) = (DeflateEncoder::new(Vec::new(), Compression::best()), random_bytes().ok()?);
        let mut bytes = encoder.write_all(plain).and_then(|()| encoder.finish()).ok()?;
        self.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), &mut bytes).ok()?;
        Some(URL_SAFE_NO_PAD.encode([nonce.as_slice(), &bytes].concat()))
    }

    /// `Lax` sends the cookie when a person follows a link from a notification, but not with another site's form.
    fn cookie(&self, name: &str, index: usize, value: String) -> Cookie<'static> {
        let cookie = Cookie::build((self.full_name(name, index), value));
        cookie.path("/").http_only(true).secure(self.is_https).same_site(SameSite::Lax).build()
    }

    /// With that prefix, no site on a neighbouring domain can set the cookie.
    fn full_name(&self, name: &str, index: usize) -> String {
        format!("{}yardmaster-{name}-{index}", if self.is_https { "__Host-" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use jiff::ToSpan;

    use super::*;

    fn cookies(secret: char) -> EncryptedCookies {
        EncryptedCookies::new(&secret.to_string().repeat(32), true).unwrap()
    }

    /// As Entra ID names groups, with a prefix.
    fn groups(count: usize) -> Vec<String> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut digits = |count| String::from_iter((0..count).map(|_| random.digit(16)));
        (0..count).map(|_| format!("oidc:{}", [8, 4, 4, 4, 12].map(&mut digits).join("-"))).collect()
    }

    #[test]
    fn two_hundred_groups_fit_within_the_limits_of_browsers_and_proxies() {
        let (now, cookies) = (Timestamp::now(), cookies('a'));
        let jar = cookies.put(CookieJar::new(), "session", &groups(200), now + 1.hour()).unwrap();
        let sizes = Vec::from_iter(jar.iter().map(|cookie| cookie.encoded().to_string().len()));
        assert!(sizes.iter().all(|size| *size < 4096) && sizes.iter().sum::<usize>() < 7000, "{sizes:?}");
        assert!(jar.iter().all(|it| it.name().starts_with("__Host-") && it.secure().and(it.http_only()) == Some(true)));
        assert_eq!(cookies.get(&jar, "session", now), Some(groups(200)));

        let jar = cookies.put(jar, "session", &groups(1), now + 1.hour()).unwrap();
        assert_eq!(cookies.get(&jar, "session", now), Some(groups(1)));
        assert!(cookies.put(jar, "session", &groups(400), now + 1.hour()).is_none());
    }

    #[test]
    fn a_cookie_is_void_once_it_has_expired_or_is_changed_renamed_or_of_another_key() {
        let (now, own) = (Timestamp::now(), cookies('a'));
        let jar = own.put(CookieJar::new(), "session", &"ann", now + 1.hour()).unwrap();
        let text = jar.iter().next().unwrap().value().to_owned();
        let read = |name: &str, text: &str| {
            own.get::<String>(&CookieJar::new().add(own.cookie(name, 0, text.to_owned())), name, now)
        };
        assert_eq!(read("session", &text).as_deref(), Some("ann"));
        assert_eq!(own.get::<String>(&jar, "session", now + 1.hour()), None);
        assert_eq!(cookies('b').get::<String>(&jar, "session", now), None);
        assert_eq!(read("attempt", &text), None);
        for length in 0..text.len() {
            assert_eq!(read("session", text.get(..length).unwrap()), None);
        }
        assert!(EncryptedCookies::new("short", true).is_err());
    }
}
