//! A process that is measured, and its figures from Linux's `/proc`.

use std::fs;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::error::Result;
use super::wait::poll_until;
use crate::sandbox::Process;

/// The unit of the times in `/proc`, whatever the kernel's own clock.
const TICK: Duration = Duration::from_millis(10);

pub struct MeasuredProcess(Mutex<Process>);

impl MeasuredProcess {
    pub fn new(process: Process) -> Self {
        Self(Mutex::new(process))
    }

    /// Fails, quoting the log, if the process has exited.
    pub fn check_running(&self) -> Result<()> {
        Ok(self.0.lock().check_running()?)
    }

    /// Awaits `work`, but fails if the process exits first.
    pub async fn while_running<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let end = async {
            loop {
                self.check_running()?;
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! { result = work => result, result = end => result }
    }

    pub fn log(&self) -> String {
        self.0.lock().log()
    }

    /// The first value of this field in the log.
    pub fn logged(&self, field: &str) -> Option<String> {
        let text_in = |line: Value| Some(line.get(field)?.as_str()?.to_owned());
        self.log().lines().flat_map(serde_json::from_str).find_map(text_in)
    }

    /// The address that the process logs once it listens.
    pub async fn until_listening(&self) -> Result<String> {
        let address = async || {
            self.check_running()?;
            Ok(self.logged("address"))
        };
        poll_until("the program to listen", Duration::from_millis(5), address).await
    }

    /// Does nothing if the process has exited, since another process may have its id by then.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let mut process = self.0.lock();
        if let Some(id) = Pid::from_raw(process.id().try_into()?).filter(|_| process.check_running().is_ok()) {
            kill_process(id, signal)?;
        }
        Ok(())
    }

    /// The CPU time of all threads, in user space and in the kernel.
    pub fn cpu_time(&self) -> Result<Duration> {
        let stat = self.read_proc_file("stat")?;
        let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
        Ok(TICK * fields.skip(11).take(2).map(str::parse::<u32>).sum::<std::result::Result<u32, _>>()?)
    }

    /// Waits for `time`, and returns the percentage of one core that the process used meanwhile.
    pub async fn percent_busy_for(&self, time: Duration) -> Result<f64> {
        let before = self.cpu_time()?;
        tokio::time::sleep(time).await;
        Ok(100.0 * (self.cpu_time()? - before).div_duration_f64(time))
    }

    pub fn resident_mib(&self) -> Result<f64> {
        self.status_field_mib("VmRSS:")
    }

    /// The resident memory without the pages of the program and its libraries.
    pub fn anonymous_mib(&self) -> Result<f64> {
        self.status_field_mib("RssAnon:")
    }

    pub fn peak_mib(&self) -> Result<f64> {
        self.status_field_mib("VmHWM:")
    }

    pub fn sockets(&self) -> Result<usize> {
        let files = fs::read_dir(self.proc_path("fd"))?.flatten().flat_map(|file| fs::read_link(file.path()));
        Ok(files.filter(|target| target.to_string_lossy().starts_with("socket:")).count())
    }

    fn status_field_mib(&self, field: &str) -> Result<f64> {
        let status = self.read_proc_file("status")?;
        let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
        Ok(kib.ok_or("the program has ended")?.parse::<f64>()? / 1024.0)
    }

    fn read_proc_file(&self, file: &str) -> Result<String> {
        let path = self.proc_path(file);
        Ok(fs::read_to_string(&path).map_err(|error| format!("cannot read {path}: {error}; this needs Linux"))?)
    }

    fn proc_path(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.0.lock().id())
    }
}
