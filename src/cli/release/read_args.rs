//! The flags that `release list`, `describe` and `diff` share.

use crate::cli::bucket_access::BucketArgs;
use crate::cli::output::OutputArgs;

#[derive(clap::Args)]
pub struct ReadArgs {
    /// Read the archive instead of the hub
    #[arg(long)]
    pub archived: bool,
    #[command(flatten)]
    pub format: OutputArgs,
    #[command(flatten)]
    pub bucket: BucketArgs,
}
