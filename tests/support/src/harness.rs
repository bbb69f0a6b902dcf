//! Runs the real binary. Each server has a loopback address of its own, so tests share no port.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt};
use geminga_client::admin::Scope;
use geminga_client::{Admin, Client, Consumer, ErrorKind, InitialPosition, Message, MessageId, Start};
use geminga_wire::http::{self, HttpError, Method};
use geminga_wire::transport::TcpDialer;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::paths;

/// `GEMINGA` names another one, such as an optimised build.
pub static BINARY: LazyLock<String> =
    LazyLock::new(|| std::env::var("GEMINGA").unwrap_or_else(|_| paths::binary().display().to_string()));
pub const DEFAULT: Scope<'static> = Scope::Namespace("public/default");
pub const MIB: u64 = 1 << 20;
const AUDIT_LOG: &[u8] = b"persistent://__geminga/system/audit";
/// Far beyond any promised deadline: a test that reaches it has failed, however busy the machine.
const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition().await {
        assert!(Instant::now() < deadline, "it never came true that {what}");
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("it took too long")
}

pub async fn next(stream: &mut (impl Stream<Item = geminga_client::Result<Message>> + Unpin)) -> Message {
    soon(stream.next()).await.unwrap().unwrap()
}

/// The numbers of the next `count` messages.
pub async fn numbers(
    stream: &mut (impl Stream<Item = geminga_client::Result<Message>> + Unpin),
    count: usize,
) -> Vec<u64> {
    soon(stream.take(count).map(|message| number_of(&message.unwrap())).collect()).await
}

/// A payload of `size` bytes that repeats its number, and so can be found on disk.
pub fn numbered(number: u64, size: usize) -> Vec<u8> {
    let mut payload = format!("<{number:010}>").repeat(size / 12 + 1).into_bytes();
    payload.truncate(size.max(12));
    payload
}

pub fn number_of(message: &Message) -> u64 {
    std::str::from_utf8(&message.payload()[1..11]).unwrap().parse().unwrap()
}

/// Not the system's temporary directory, which may be in memory.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(paths::temporary_directory()).unwrap()
}

/// A loopback address that nothing else uses.
pub fn own_host() -> String {
    static GIVEN: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    format!("127.{}.{low}.{}", high.max(1), GIVEN.fetch_add(1, Ordering::Relaxed))
}

pub fn files_under(path: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

pub fn files_with(path: &Path, bytes: impl AsRef<[u8]>) -> Vec<PathBuf> {
    let has_them =
        |file: &PathBuf| memchr::memmem::find(&std::fs::read(file).unwrap_or_default(), bytes.as_ref()).is_some();
    files_under(path).into_iter().filter(has_them).collect()
}

/// Takes the files out of the page cache.
pub fn forget_pages(directory: &Path) {
    for file in files_under(directory).iter().filter_map(|path| std::fs::File::open(path).ok()) {
        rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    }
}

/// The segment files of topics. The audit log's say so in their labels, and are left out.
pub fn segments_under(path: &Path) -> Vec<PathBuf> {
    let is_of_topic = |file: &PathBuf| {
        let mut front = Vec::new();
        let _ = std::fs::File::open(file).and_then(|file| file.take(16 << 10).read_to_end(&mut front));
        !front.windows(AUDIT_LOG.len()).any(|bytes| bytes == AUDIT_LOG)
    };
    let files = files_under(path).into_iter().filter(|file| file.extension().is_some_and(|end| end == "segment"));
    files.filter(is_of_topic).collect()
}

pub struct Server {
    pub host: String,
    arguments: Vec<String>,
    /// For its next start.
    pub variables: Vec<(&'static str, String)>,
    pub process: Child,
    /// The nodes of a local cluster, as `cluster.json` has them.
    pub nodes: Vec<Value>,
    restarted: Vec<Child>,
    directory: TempDir,
}

impl Server {
    pub async fn standalone(flags: &str) -> Self {
        Self::start(&format!("standalone {flags}")).await
    }

    pub async fn cluster(flags: &str) -> Self {
        Self::start(&format!("local-cluster {flags}")).await
    }

    async fn start(command: &str) -> Self {
        Self::start_in(scratch(), command, &[]).await
    }

    /// On what `directory` holds under `data`, with these variables besides the test's own.
    pub async fn start_in(directory: TempDir, command: &str, variables: &[(&'static str, String)]) -> Self {
        let (host, variables) = (own_host(), variables.to_vec());
        let command = format!("{command} --data-dir data --bind {host} --port 6750 --http-port 8180");
        let arguments = command.split_whitespace().map(String::from).collect::<Vec<_>>();
        let process = spawn(directory.path(), &BINARY, &arguments, &variables);
        let mut server =
            Self { host, arguments, variables, process, nodes: Vec::new(), restarted: Vec::new(), directory };
        server.wait_until_ready().await;
        server
    }

    async fn wait_until_ready(&mut self) {
        let (list, is_cluster) = (self.data().join("cluster.json"), self.arguments[0] == "local-cluster");
        eventually("the server is ready", async || {
            assert_eq!(self.process.try_wait().unwrap(), None, "the server has ended");
            let answers =
                async || self.admin().tenants().await.err().is_none_or(|error| error.kind() == ErrorKind::Unauthorized);
            (!is_cluster || list.exists()) && answers().await
        })
        .await;
        if is_cluster {
            self.nodes = serde_json::from_slice::<Value>(&std::fs::read(list).unwrap()).unwrap()["nodes"]
                .as_array()
                .unwrap()
                .clone();
        }
    }

    pub fn data(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}:6750", self.host)
    }

    pub fn admin_url(&self) -> String {
        format!("http://{}:8180", self.host)
    }

    pub fn admin(&self) -> Admin {
        Admin::new(&self.admin_url()).unwrap()
    }

    pub async fn client(&self) -> Client {
        Client::connect(&self.url("pulsar")).await.unwrap()
    }

    /// The status, with 200 for any success, and the body or the reason.
    pub async fn http(&self, method: &str, path: &str, body: &str) -> (u16, String) {
        let (method, url) = (Method::from_bytes(method.as_bytes()).unwrap(), self.admin_url() + path);
        match http::request(&TcpDialer::default(), method, &url, body.to_owned().into(), PATIENCE).await {
            Ok(body) => (200, String::from_utf8(body.into()).unwrap()),
            Err(HttpError::Status { status, reason }) => (status, reason),
            Err(error) => panic!("{error}"),
        }
    }

    /// The value of one series, which must be exported.
    pub async fn metric(&self, series: &str) -> f64 {
        let page = self.http("GET", "/metrics", "").await.1;
        page.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok()).expect(series)
    }

    /// A `geminga` command against this server.
    pub fn command(&self, command: &str) -> Command {
        let mut process = Command::new(&*BINARY);
        process
            .args(command.split_whitespace())
            .env("GEMINGA_ADMIN_URL", self.admin_url())
            .env("GEMINGA_URL", self.url("pulsar"));
        process.current_dir(self.directory.path()).stdin(Stdio::null());
        process
    }

    pub fn try_run(&self, command: &str) -> Output {
        self.command(command).output().unwrap()
    }

    pub fn run(&self, command: &str) -> String {
        let output = self.try_run(command);
        assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn json(&self, command: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{command} --json"))).unwrap()
    }

    /// Publishes numbered messages, an entry each, and waits for their receipts.
    pub async fn publish(&self, topic: &str, numbers: std::ops::Range<u64>, size: usize) -> Vec<MessageId> {
        let producer = self.client().await.producer(topic).name("test").batch_bytes(0).create().await.unwrap();
        let mut receipts = Vec::new();
        for number in numbers {
            receipts.push(producer.send(numbered(number, size)).await.unwrap());
        }
        let ids = soon(futures_util::future::try_join_all(receipts)).await.unwrap();
        producer.close().await.unwrap();
        ids
    }

    /// An Exclusive consumer. A new subscription starts at the earliest message.
    pub async fn subscribe(&self, topic: &str, subscription: &str) -> Consumer {
        self.client()
            .await
            .consumer(topic, subscription)
            .initial_position(InitialPosition::Earliest)
            .subscribe()
            .await
            .unwrap()
    }

    /// The numbers of all messages that a new reader gets.
    pub async fn readable(&self, topic: &str) -> Vec<u64> {
        let mut reader = self.client().await.reader(topic).start(Start::Earliest).create().await.unwrap();
        let (mut last, mut numbers) = (reader.last_message_id().await.unwrap(), Vec::new());
        while last.is_some() {
            let message = next(&mut reader).await;
            numbers.push(number_of(&message));
            last = last.filter(|last| *last != message.id());
        }
        reader.close().await.unwrap();
        numbers
    }

    /// The disk space that all bookies' files take.
    pub fn bookie_bytes(&self) -> u64 {
        let files = files_under(&self.data())
            .into_iter()
            .filter(|file| file.parent().unwrap().file_name().unwrap().to_string_lossy().starts_with("bookie"));
        files.filter_map(|file| file.metadata().ok()).map(|status| status.blocks() * 512).sum()
    }

    /// What the server and its nodes have logged.
    pub fn log(&self) -> String {
        let files = files_under(&self.data().join("logs")).into_iter().chain([self.directory.path().join("log")]);
        files.map(|file| std::fs::read_to_string(file).unwrap_or_default()).collect()
    }

    /// `kill -9`, which has taken effect once this returns.
    pub async fn kill_node(&mut self, index: usize) {
        self.end_node(index, Signal::KILL).await;
    }

    pub async fn end_node(&mut self, index: usize, signal: Signal) {
        let Some(pid) = self.nodes[index]["pid"].take().as_i64() else { return };
        kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
        let is_gone = || {
            let threads = std::fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count);
            threads == 0
                || (threads == 1
                    && std::fs::read_to_string(format!("/proc/{pid}/stat"))
                        .map_or(true, |status| status.contains(") Z")))
        };
        eventually("the node is dead", async || is_gone()).await;
    }

    pub async fn start_node(&mut self, index: usize) {
        let argv: Vec<String> = serde_json::from_value(self.nodes[index]["argv"].clone()).unwrap();
        let child = spawn(self.directory.path(), &argv[0], &argv[1..], &self.variables);
        self.nodes[index]["pid"] = child.id().into();
        self.restarted.push(child);
        let url = format!("{}/metrics", self.nodes[index]["admin_url"].as_str().unwrap());
        eventually("the node is back", async || {
            http::request(&TcpDialer::default(), Method::GET, &url, "".into(), PATIENCE).await.is_ok()
        })
        .await;
    }

    /// `kill -9` of every process, and a new start on the same data.
    pub async fn crash_and_restart(&mut self) {
        self.crash().await;
        self.start_again().await;
    }

    /// It answers nothing from now on.
    pub fn freeze_standalone(&self) {
        kill_process(Pid::from_child(&self.process), Signal::STOP).unwrap();
    }

    pub async fn crash(&mut self) {
        for index in 0..self.nodes.len() {
            self.kill_node(index).await;
        }
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// Starts a stopped server that must refuse to, and returns its error.
    pub async fn refused_start(&mut self) -> String {
        self.process = spawn(self.directory.path(), &BINARY, &self.arguments, &self.variables);
        eventually("the start is refused", async || self.process.try_wait().unwrap().is_some()).await;
        assert_eq!(self.process.wait().unwrap().code(), Some(1));
        self.log().lines().rfind(|line| line.starts_with("error: ")).unwrap().into()
    }

    /// SIGTERM, a clean exit, and a new start on the same data.
    pub async fn stop_and_restart(&mut self) {
        self.stop().await;
        self.start_again().await;
    }

    pub async fn stop(&mut self) {
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
        eventually("the server has stopped", async || self.process.try_wait().unwrap().is_some()).await;
        self.nodes.clear();
        assert!(self.process.wait().unwrap().success());
    }

    /// Starts a stopped server on the same data and address, with other flags.
    pub async fn start_with(&mut self, flags: &str) {
        let place = self.arguments.iter().position(|argument| argument == "--data-dir").unwrap();
        self.arguments.splice(1..place, flags.split_whitespace().map(String::from));
        self.start_again().await;
    }

    pub async fn start_again(&mut self) {
        let _ = std::fs::remove_file(self.data().join("cluster.json"));
        self.process = spawn(self.directory.path(), &BINARY, &self.arguments, &self.variables);
        self.wait_until_ready().await;
    }
}

fn spawn(directory: &Path, program: &str, arguments: &[String], variables: &[(&str, String)]) -> Child {
    let log = std::fs::File::options().create(true).append(true).open(directory.join("log")).unwrap();
    Command::new(program)
        .args(arguments)
        .envs(variables.iter().cloned())
        .current_dir(directory)
        .stdin(Stdio::null())
        .stdout(log.try_clone().unwrap())
        .stderr(log)
        .spawn()
        .unwrap()
}

impl Drop for Server {
    fn drop(&mut self) {
        for pid in self.nodes.iter().filter_map(|node| Pid::from_raw(node["pid"].as_i64()? as i32)) {
            let _ = kill_process(pid, Signal::KILL);
        }
        // A cluster that never got ready has nodes that only it knows.
        if self.arguments[0] == "local-cluster" && matches!(self.process.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
        } else {
            let _ = self.process.kill();
        }
        for child in self.restarted.iter_mut().chain([&mut self.process]) {
            let _ = child.wait();
        }
        let log = self.log();
        if std::thread::panicking() {
            eprintln!(
                "{}",
                log.lines().rev().take(40).collect::<Vec<_>>().into_iter().rev().collect::<Vec<_>>().join("\n")
            );
        } else {
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}
