//! Serving the release board, and asking it or the console for a page without a browser.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::TestEnv;
use super::cli::RunningCommand;

pub struct Board {
    /// As the command prints it: with the token, and a `/` at the end.
    pub url: String,
    _command: RunningCommand,
}

impl Board {
    /// Starts `yardmaster ui`.
    pub async fn serve(env: &TestEnv) -> Self {
        let mut command = RunningCommand::start(&mut env.cli_command("ui --listen 127.0.0.1:0"));
        let url =
            command.until_line("http://").await.split(' ').find(|word| word.starts_with("http")).unwrap().to_owned();
        Self { url, _command: command }
    }

    pub async fn get(&self, path: &str) -> Reply {
        request("GET", &format!("{}{path}", self.url), &[], "").await
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Reply {
    pub fn header(&self, name: &str) -> &str {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap_or_default()
    }

    /// The value of the dialog's hidden field.
    pub fn field(&self, name: &str) -> &str {
        let after = self.body.split_once(&format!("name=\"{name}\" value=\""));
        after.unwrap_or_else(|| panic!("no field {name} in {self:?}")).1.split('"').next().unwrap()
    }
}

/// `headers` may replace `Host`.
pub async fn request(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Reply {
    let (address, path) = url.strip_prefix("http://").unwrap().split_once('/').unwrap();
    let host = headers.iter().all(|(name, _)| *name != "Host").then_some(("Host", address));
    let headers =
        String::from_iter(headers.iter().copied().chain(host).map(|(name, value)| format!("{name}: {value}\r\n")));
    let (mut stream, mut reply) = (TcpStream::connect(address).await.unwrap(), String::new());
    let request = format!("{method} /{path} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(request.as_bytes()).await.unwrap();
    stream.read_to_string(&mut reply).await.unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    Reply { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head: head.to_owned(), body: body.to_owned() }
}
