//! `yardmaster ui`.

use std::fs::OpenOptions;
use std::io::{IsTerminal, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use tokio::net::TcpListener;

use super::cluster_access::ClusterArgs;
use super::error::Error;
use super::terminal::{print, print_stderr};
use crate::api::ReleaseEvent;
use crate::operations::lookup;
use crate::runtime::client::Client;
use crate::runtime::config::{Listen, Name};
use crate::runtime::secrets::random_token;
use crate::runtime::shutdown;
use crate::ui::{Login, Site, serve};

/// Open the console's pages in your browser, served from this machine with your own credentials.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster ui -n shop")]
pub struct Args {
    /// A loopback address to serve on
    #[arg(long, default_value = "127.0.0.1:8470", value_name = "ADDRESS")]
    listen: Listen,
    /// Only this namespace [default: all]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<Name>,
    /// All namespaces, which is the default
    #[arg(short = 'A', long, conflicts_with = "namespace", hide = true)]
    all_namespaces: bool,
    /// Only print the address, as it does without a terminal
    #[arg(long)]
    no_open: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        let (address, namespace) = (self.listen.0, self.namespace.map(|name| name.0).unwrap_or_default());
        if !address.ip().is_loopback() {
            return Err(format!(
                "the board acts with your credentials, so it is served on loopback only: use 127.0.0.1:{}, or \
                 `yardmaster console` to share it",
                address.port()
            )
            .into());
        }
        let (client, stop) = (self.cluster.client().await?, shutdown::on_signal()?);
        client.objects::<ReleaseEvent>(&namespace).has_any().await.map_err(|error| {
            let hint =
                if error.code() == Some(403) && namespace.is_empty() { " of all namespaces, so pass -n" } else { "" };
            lookup::failed_to(format!("list the releases{hint}"))(error)
        })?;
        let board = LocalBoard::listen(address, &client, namespace, self.cluster.hub_namespace.0).await?;
        print(&format!("The board is at {} until Ctrl-C.\n", board.url))?;
        let opened = (!self.no_open && std::io::stdout().is_terminal()).then(|| ForwardingPage::open(&board.url));
        if let Some(Err(error)) = &opened {
            print_stderr(&format!("note: no browser was opened: {error}"));
        }
        stop.run_until_cancelled(board.serve()).await.unwrap_or(Ok(()))
    }
}

/// The pages, for the one user whose credentials the client has.
pub struct LocalBoard {
    /// With the token.
    pub url: String,
    listener: TcpListener,
    site: Site,
}

impl LocalBoard {
    pub async fn listen(
        address: SocketAddr,
        client: &Client,
        namespace: String,
        hub_namespace: String,
    ) -> Result<Self, Error> {
        let user = client.user_name().await.map_err(lookup::failed_to("find out your user name"))?;
        let listener = TcpListener::bind(address).await;
        let listener =
            listener.map_err(|error| format!("cannot listen on {address}: {error}; pass another --listen"))?;
        let token = random_token()?;
        let url = format!("http://{}/{token}/", listener.local_addr()?);
        let site =
            Site { login: Login::Token { token, user }, watcher: lookup::watcher(client)?, namespace, hub_namespace };
        Ok(Self { url, listener, site })
    }

    pub async fn serve(self) -> Result<(), Error> {
        Ok(serve(self.listener, self.site, Default::default()).await?)
    }
}

/// A file that only this user can read, and that sends a browser on. Every user of the machine can see a browser's
/// arguments, so the token must not be among them.
struct ForwardingPage(PathBuf);

impl ForwardingPage {
    fn open(url: &str) -> Result<Self, Error> {
        let page = Self(std::env::temp_dir().join(format!("yardmaster-{}.html", random_token()?)));
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&page.0)?;
        writeln!(file, r#"<!doctype html><meta http-equiv="refresh" content="0;url={url}">"#)?;
        open::that_detached(&page.0)?;
        Ok(page)
    }
}

impl Drop for ForwardingPage {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}
