//! An AWS region, which becomes part of a host name.

#[derive(Clone, Debug, PartialEq)]
pub struct Region(String);

impl Region {
    /// Accepts only the shape of `eu-west-1`. Other labels under `amazonaws.com`, such as `s3-eu-west-1`, lead to hosts
    /// that customers control.
    pub fn parse(text: &str) -> Option<Self> {
        let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_lowercase());
        let (place, number) = text.rsplit_once('-')?;
        let (area, rest) = place.split_once('-')?;
        let is_valid = text.len() <= 32
            && is_word(area)
            && (area.len() == 2 || area == "eusc")
            && rest.split('-').all(is_word)
            && !number.is_empty()
            && number.bytes().all(|byte| byte.is_ascii_digit());
        is_valid.then(|| Self(text.to_owned()))
    }

    /// The region in the host name of an EKS cluster.
    pub fn of_host(host: &str) -> Option<Self> {
        host.split('.').skip(1).find_map(Self::parse)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn sts_url(&self) -> String {
        let domain = match self.0.split('-').next() {
            Some("cn") => "amazonaws.com.cn",
            Some("eusc") => "amazonaws.eu",
            _ => "amazonaws.com",
        };
        format!("https://sts.{}.{domain}/", self.0)
    }
}

impl Default for Region {
    fn default() -> Self {
        Self("us-east-1".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_leads_only_to_amazons_own_sts() {
        let cases = [
            ("eu-west-1", Some("https://sts.eu-west-1.amazonaws.com/")),
            ("us-gov-west-1", Some("https://sts.us-gov-west-1.amazonaws.com/")),
            ("cn-north-1", Some("https://sts.cn-north-1.amazonaws.com.cn/")),
            ("eusc-de-east-1", Some("https://sts.eusc-de-east-1.amazonaws.eu/")),
            ("s3-eu-west-1", None),
            ("compute-1", None),
            ("eu-west-1.example.com/", None),
            ("example.com#eu-west-1", None),
            ("eu-x.s3.eu-west-1", None),
            ("", None),
        ];
        for (text, expected) in cases {
            assert_eq!(Region::parse(text).map(|region| region.sts_url()).as_deref(), expected, "{text}");
        }
    }
}
