//! Headless Chromium, driven through its DevTools pipe.

use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::Mutex;
use yardmaster::sandbox::Tool;

use super::process::ensure_tool;
use super::{text, until, with_timeout};

/// Chromium reads commands from descriptor 3 and answers on 4. It can resolve no name, and so reaches only loopback.
const LAUNCH: &str = r#"
exec "$1" --headless --no-sandbox --disable-gpu --disable-dev-shm-usage --disable-background-networking \
  --no-proxy-server --host-resolver-rules="MAP * ~NOTFOUND, EXCLUDE 127.0.0.1" --remote-debugging-pipe \
  --user-data-dir="$2" 3<&0 4>&1 </dev/null >/dev/null 2>&1
"#;

pub const PHONE: u32 = 390;
pub const DESKTOP: u32 = 1280;

pub struct Browser {
    pipe: Mutex<(Child, BufReader<ChildStdout>, u64)>,
    session: Option<String>,
    _profile: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let (profile, mut shell) = (TempDir::new().unwrap(), Command::new("sh"));
        let chromium = match std::env::var_os("CHROME") {
            Some(path) => path.into(),
            None => ensure_tool(Tool::CHROMIUM).await,
        };
        shell
            .args(["-c", LAUNCH, "browser"])
            .arg(chromium)
            .arg(profile.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = shell.kill_on_drop(true).spawn().unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        let mut browser = Self { pipe: Mutex::new((child, replies, 0)), session: None, _profile: profile };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"})).await["targetId"].take();
        let attached = browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true})).await;
        browser.session = Some(text(&attached["sessionId"]).to_owned());
        browser.call("Emulation.setFocusEmulationEnabled", json!({"enabled": true})).await;
        browser
    }

    /// Calls a method of the DevTools protocol, and returns its result.
    pub async fn call(&self, method: &str, params: Value) -> Value {
        const ABSENT: &str = "Chromium does not run: install it, or set CHROME to its path";
        let (child, replies, count) = &mut *self.pipe.lock().await;
        *count += 1;
        let mut request = json!({"id": count, "method": method, "params": params});
        self.session.iter().for_each(|session| request["sessionId"] = json!(session));
        child.stdin.as_mut().unwrap().write_all(format!("{request}\0").as_bytes()).await.expect(ABSENT);
        loop {
            let mut bytes = Vec::new();
            with_timeout(method, replies.read_until(0, &mut bytes)).await.unwrap();
            let mut reply: Value = serde_json::from_slice(bytes.split_last().expect(ABSENT).1).unwrap();
            if reply["id"] == *count {
                return reply["result"].take();
            }
        }
    }

    /// Opens the page, and waits until its script has run.
    pub async fn open(&self, address: &str) {
        self.call("Page.navigate", json!({"url": address})).await;
        self.until(&format!("location.href == {address:?} && document.readyState"), "complete").await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true, "awaitPromise": true}))
            .await["result"]["value"]
            .take()
    }

    /// Waits until the expression's value, as text, contains `part`.
    pub async fn until(&self, expression: &str, part: &str) {
        let expression = format!("String({expression})");
        until(
            &format!("{expression} holds {part}"),
            async || self.evaluate(&expression).await,
            |it| text(it).contains(part),
        )
        .await;
    }

    pub async fn until_text(&self, selector: &str, part: &str) {
        self.until(&format!("document.querySelector({selector:?})?.textContent"), part).await;
    }

    /// Clicks the first element that `selector` finds and whose text contains `caption`, and waits for the next page.
    pub async fn click(&self, selector: &str, caption: &str) {
        let find =
            format!("[...document.querySelectorAll({selector:?})].find(it => it.textContent.includes({caption:?}))");
        self.until(&format!("{find} ? '<found>' : document.body?.innerText"), "<found>").await;
        self.evaluate(&format!("window.wasLeft = true; {find}.click()")).await;
        self.until("!window.wasLeft && document.readyState", "complete").await;
    }

    pub async fn fill(&self, field: &str, value: &str) {
        let selector = format!("[name={field:?}]");
        self.until(&format!("document.querySelector({selector:?}).value = {value:?}"), value).await;
    }

    /// Gives the reason in the open dialog, and sends it.
    pub async fn submit(&self, reason: &str) {
        self.fill("reason", reason).await;
        self.click("#submit", "").await;
    }

    pub async fn set_width(&self, width: u32) {
        let metrics = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", metrics).await;
    }

    /// Asserts that nothing is pushed out of the window or out of its card.
    pub async fn assert_fits(&self) {
        let too_wide = "[...document.querySelectorAll('html, .card')].filter(it => it.scrollWidth > it.clientWidth)";
        assert_eq!(self.evaluate(&format!("{too_wide}.map(it => it.innerText)")).await, json!([]));
    }

    pub async fn press(&self, key: &str) {
        let (typed, code) = match key {
            "Enter" => ("\r", 13),
            "ArrowDown" => ("", 40),
            letter => (letter, 0),
        };
        for kind in ["keyDown", "keyUp"] {
            self.call(
                "Input.dispatchKeyEvent",
                json!({"type": kind, "key": key, "text": typed, "windowsVirtualKeyCode": code}),
            )
            .await;
        }
    }
}
