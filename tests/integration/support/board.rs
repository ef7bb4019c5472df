//! Serving the release board.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::TestEnv;
use super::cli::RunningCommand;

/// Starts `yardmaster ui`, and returns it with the address that it listens on.
pub async fn serve_board(env: &TestEnv) -> (RunningCommand, String) {
    let mut board = RunningCommand::start(&mut env.cli_command("ui --listen 127.0.0.1:0"));
    let address = board.until_line("http://").await.split('/').nth(2).unwrap().to_owned();
    (board, address)
}

/// The whole reply to a request such as `GET /`, with its headers.
pub async fn ask_board(address: &str, request: &str, host: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(address).await.unwrap(), String::new());
    stream.write_all(format!("{request} HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes()).await.unwrap();
    stream.read_to_string(&mut reply).await.map(|_| reply).unwrap()
}
