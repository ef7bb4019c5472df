//! The programs that only tests run. Each is installed when a test first asks for it.

use std::path::{Path, PathBuf};

use super::environment::{cache_folder, find_on_path, path_variable};
use super::install::install_once;
use super::{conda, debian};
use crate::sandbox::Error;

#[derive(Clone, Copy)]
pub struct Tool {
    program: &'static str,
    conda: Option<&'static str>,
    /// Candidate packages. The first that exists holds the program.
    debian: &'static [&'static str],
    advice: &'static str,
}

impl Tool {
    pub const HELM: Self = Self {
        program: "helm",
        conda: Some("kubernetes-helm"),
        debian: &[],
        advice: "`brew install helm`, or a release from the Helm project",
    };

    pub const PROMETHEUS: Self = Self {
        program: "prometheus",
        conda: Some("prometheus"),
        debian: &["prometheus"],
        advice: "`brew install prometheus`, or a release from the Prometheus project",
    };

    /// conda-forge's Prometheus package lacks promtool. Debian has a separate package for it since Debian 13.
    pub const PROMTOOL: Self =
        Self { program: "promtool", conda: None, debian: &["promtool", "prometheus"], ..Self::PROMETHEUS };

    /// The version of the language that Argo CD runs.
    pub const LUA: Self = Self {
        program: "lua",
        conda: Some("lua=5.1"),
        debian: &[],
        advice: "`brew install lua`, or `apt-get install lua5.1`",
    };

    pub const SEAWEEDFS: Self = Self {
        program: "weed",
        conda: Some("seaweedfs=4.18"),
        debian: &[],
        advice: "`brew install seaweedfs`, or a release from the SeaweedFS project",
    };

    pub const CHROMIUM: Self = Self {
        program: "chromium",
        conda: None,
        debian: &["chromium"],
        advice: "your system's Chromium, or Chrome with the variable CHROME set to its path",
    };

    /// It runs the OpenID Connect provider, and has `npm` beside it.
    pub const NODE: Self = Self {
        program: "node",
        conda: Some("nodejs"),
        debian: &[],
        advice: "`brew install node`, or `apt-get install npm`",
    };

    pub const NGINX: Self = Self {
        program: "nginx",
        conda: Some("nginx"),
        debian: &[],
        advice: "`brew install nginx`, or `apt-get install nginx-light`",
    };

    /// The oldest version that the chart's `kubeVersion` allows.
    pub(super) const OLDEST_API_SERVER: Self = Self {
        program: "kube-apiserver",
        conda: Some("kubernetes-server=1.30.3"),
        debian: &[],
        advice: "micromamba, which has Kubernetes 1.30",
    };

    /// Looks on `PATH`, then in the cache, and failing that installs into the cache.
    pub async fn ensure(self) -> Result<PathBuf, Error> {
        if let Some(program) = find_on_path(&[self.program]) {
            return Ok(program);
        }
        self.ensure_cached().await
    }

    /// Ignores `PATH`, for callers that need the pinned version.
    pub(super) async fn ensure_cached(self) -> Result<PathBuf, Error> {
        let cache = cache_folder(path_variable).ok_or(Error::FindCache)?;
        self.ensure_in(&cache, conda::find(), debian::find()).await
    }

    async fn ensure_in(self, cache: &Path, conda: Option<PathBuf>, apt: Option<PathBuf>) -> Result<PathBuf, Error> {
        let Self { program, advice, .. } = self;
        let missing = |cause| Error::FindTool { program, advice, cause };
        let install = async |target| match (conda.zip(self.conda), apt.filter(|_| !self.debian.is_empty())) {
            // Debian's Prometheus is newer than conda-forge's, and is built for more machines.
            (_, Some(apt)) => debian::install(&apt, program, self.debian, target).await,
            (Some((conda, package)), None) => conda::install(&conda, program, &[package], target).await,
            (None, None) if self.conda.is_some() => Err(missing("With micromamba on PATH they could.".to_owned())),
            (None, None) => Err(missing("With apt-get on PATH they could.".to_owned())),
        };
        match install_once(cache, program, &[program], install).await {
            Ok(folder) => Ok(folder.join(program)),
            // The messages of these two errors give advice on etcd and kube-apiserver, which would mislead here.
            Err(Error::Install { installer, status, log }) => {
                Err(missing(format!("{installer} failed ({status}). Its log ends:\n{log}")))
            }
            Err(Error::VerifyInstall { folder, .. }) => Err(missing(format!("It did not appear in {folder:?}."))),
            Err(other) => Err(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_error_for_a_tool_that_cannot_be_installed_says_how_to_get_it() {
        let cache = tempfile::tempdir().unwrap();
        let cases = [
            (Tool::HELM, None, Some("false"), "With micromamba on PATH"),
            (Tool::PROMTOOL, Some("false"), None, "With apt-get on PATH"),
            (Tool::PROMTOOL, None, Some("false"), "false failed"),
            (Tool::LUA, Some("true"), None, "did not appear"),
        ];
        for (tool, conda, apt, cause) in cases {
            let outcome = tool.ensure_in(cache.path(), conda.map(Into::into), apt.map(Into::into)).await;
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains(tool.advice) && message.contains(cause), "{message}");
        }
    }
}
