//! What can go wrong in the sandbox, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

/// A step of the sandbox that failed. Each message is complete, cause included.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("KUBEBUILDER_ASSETS is {folder:?}, which has no {program}; correct or unset it")]
    FindAssets { folder: PathBuf, program: &'static str },

    #[error("there is no home folder to install programs in; set YARDMASTER_CACHE")]
    FindCache,

    #[error(
        "no envtest archive is built for {os} on {arch}; install micromamba, or set \
         KUBEBUILDER_ASSETS to a folder with etcd, kube-apiserver and kubectl"
    )]
    FindArchive { os: &'static str, arch: &'static str },

    #[error(
        "cannot download {url}: {cause}; check the network, or set KUBEBUILDER_ASSETS to a \
         folder with etcd, kube-apiserver and kubectl"
    )]
    Download { url: String, cause: String },

    #[error(
        "{url} has SHA-512 {found}, not {expected}, so nothing was installed; check whether a \
         proxy alters downloads"
    )]
    VerifyChecksum { url: String, expected: String, found: String },

    #[error(
        "installing with {installer} failed ({status}); try again, or set KUBEBUILDER_ASSETS to a \
         folder with etcd, kube-apiserver and kubectl. Its log ends:\n{log}"
    )]
    Install { installer: String, status: ExitStatus, log: String },

    #[error(
        "the installation in {folder:?} has no {program}; set KUBEBUILDER_ASSETS to a folder with \
         etcd, kube-apiserver and kubectl"
    )]
    VerifyInstall { folder: PathBuf, program: &'static str },

    #[error("the tests need {program} and cannot install it. Put it on PATH: {advice}. {cause}")]
    FindTool { program: &'static str, advice: &'static str, cause: String },

    #[error("cannot write {path:?}: {cause}; check its permissions and the free space")]
    Write { path: PathBuf, cause: io::Error },

    #[error("cannot run {program}: {cause}; the sandbox needs /bin/sh and room for more processes")]
    Spawn { program: String, cause: io::Error },

    #[error("{program} has stopped ({status}). Its log ends:\n{log}")]
    Exited { program: String, status: ExitStatus, log: String },

    #[error(
        "{program} was not ready after {waited:?}; check that the machine is not overloaded. Its \
         log ends:\n{log}"
    )]
    AwaitReady { program: String, waited: Duration, log: String },

    #[error("cannot listen on 127.0.0.1: {0}; check that the loopback interface is up")]
    Listen(io::Error),

    #[error("cannot make the sandbox's keys: {0}")]
    MakeKeys(String),

    #[error("cannot build a client for cluster {cluster}: {cause}")]
    BuildClient { cluster: String, cause: Box<kube::Error> },

    #[error("cannot read the manifest: {0}")]
    ReadManifest(String),

    #[error("cannot apply {object}: {cause}")]
    Apply { object: String, cause: Box<kube::Error> },

    #[error("{definition} was not served after {waited:?}: {cause}; see its status.conditions")]
    AwaitServed { definition: String, waited: Duration, cause: Box<kube::Error> },
}

impl Error {
    pub(super) fn writing(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Write { path: path.to_owned(), cause }
    }

    pub(super) fn spawning(program: &str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Spawn { program: program.to_owned(), cause }
    }

    pub(super) fn making_keys(cause: impl ToString) -> Self {
        Self::MakeKeys(cause.to_string())
    }
}
