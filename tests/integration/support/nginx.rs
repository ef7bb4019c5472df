//! A real nginx that ends TLS, as an ingress does.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;

use tokio::process::Child;
use yardmaster::sandbox::Tool;

use super::process::{command, ensure_tool};
use super::until;

pub struct Nginx {
    pub address: SocketAddr,
    _process: Child,
}

impl Nginx {
    /// `folder` has `tls.crt` and `tls.key`.
    pub async fn start(folder: &Path, upstream: SocketAddr) -> Self {
        let (program, pid_file) = (ensure_tool(Tool::NGINX).await, folder.join("nginx.pid"));
        // Another test may take the free port first.
        for _ in 0..5 {
            let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
            std::fs::write(folder.join("nginx.conf"), config(address, upstream)).unwrap();
            let _ = std::fs::remove_file(&pid_file);
            let mut start = command(&program);
            let mut process = start.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder).spawn().unwrap();
            tokio::select! {
                _ = process.wait() => {}
                _ = until("nginx listens", async || pid_file.exists(), |exists| *exists) => {
                    return Self { address, _process: process };
                }
            }
        }
        panic!("nginx does not start");
    }
}

/// nginx ignores `user` unless it runs as root, and then needs one that exists.
fn config(address: SocketAddr, upstream: SocketAddr) -> String {
    let folders = ["client_body", "proxy", "fastcgi", "scgi", "uwsgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    format!(
        "user root; daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
          access_log off; {}
          server {{
            listen {address} ssl; ssl_certificate tls.crt; ssl_certificate_key tls.key;
            location / {{
              proxy_pass http://{upstream};
              proxy_http_version 1.1;
              proxy_set_header Upgrade $http_upgrade;
              proxy_set_header Connection upgrade;
            }}
          }}
        }}",
        folders.join(" ")
    )
}
