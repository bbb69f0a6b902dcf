//! Runs a real etcd on a loopback address of its own.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use geminga_wire::http::{self, Method};
use geminga_wire::transport::TcpDialer;
use rustix::process::{Pid, Signal, kill_process};

use crate::paths;

const PATIENCE: Duration = Duration::from_secs(90);

// Each of these shells waits for the end of its input, which comes however the test ends.
const RUN_MEMBER: &str = r#"trap '' INT TERM HUP; "$@" >&2 & echo $!; read -r _; kill -9 $!; wait"#;
const REMOVE_DIRECTORY: &str = r#"trap '' INT TERM HUP; read -r _; rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#;

fn program() -> PathBuf {
    let installed = paths::temporary_directory().with_file_name("etcd/bin");
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).chain([installed]).map(|bin| bin.join("etcd")).find(|etcd| etcd.is_file());
    found.expect("this test needs etcd: run `tests/run`, which fetches it, or put etcd 3.4 or later on the PATH")
}

struct Shell(Child);

impl Shell {
    fn run(script: &str, configure: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", script, "sh"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        Self(configure(&mut shell).spawn().unwrap())
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// Members are numbered from 0. All stop when it is dropped, or when the process ends.
pub struct Etcd {
    pub host: String,
    /// For the members that start from now on.
    pub flags: String,
    members: Vec<Option<(Pid, Shell)>>,
    directory: PathBuf,
    _janitor: Shell,
}

impl Etcd {
    /// Three members, with half the usual election timeout.
    pub async fn cluster() -> Self {
        Self::start(3, "--election-timeout 500 --heartbeat-interval 50").await
    }

    /// One member, with more of etcd's own flags.
    pub async fn single(flags: &str) -> Self {
        Self::start(1, &format!("--election-timeout 100 --heartbeat-interval 20 {flags}")).await
    }

    /// With `--cert-file` among the flags, clients need TLS.
    pub async fn start(members: usize, flags: &str) -> Self {
        // In memory where there is room for etcd's logs of 128 MB, since a slow sync would start an election.
        let has_room = rustix::fs::statvfs("/dev/shm").is_ok_and(|disk| disk.f_bavail * disk.f_frsize > 4 << 30);
        Self::start_in(if has_room { "/dev/shm".into() } else { paths::temporary_directory() }, members, flags).await
    }

    /// Three members with etcd's own settings, which sync to a disk.
    pub async fn as_deployed() -> Self {
        Self::start_in(paths::temporary_directory(), 3, "").await
    }

    async fn start_in(parent: PathBuf, members: usize, flags: &str) -> Self {
        let mut etcd = Self::prepare(parent, members, flags);
        (0..members).for_each(|member| etcd.spawn(member));
        for member in 0..members {
            etcd.wait_until_healthy(member).await;
        }
        etcd
    }

    fn prepare(parent: PathBuf, members: usize, flags: &str) -> Self {
        static STARTED: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let host = format!("127.{}.{low}.{}", high.max(1), STARTED.fetch_add(1, Ordering::Relaxed));
        let directory = tempfile::Builder::new().prefix("geminga-etcd").tempdir_in(parent).unwrap().keep();
        Self {
            host,
            flags: flags.into(),
            members: (0..members).map(|_| None).collect(),
            _janitor: Shell::run(REMOVE_DIRECTORY, |shell| shell.arg(&directory)),
            directory,
        }
    }

    /// Where the member serves clients.
    pub fn address(&self, member: usize) -> String {
        format!("{}:{}", self.host, 2400 + member)
    }

    /// For `--metadata`.
    pub fn url(&self) -> String {
        format!("etcd://{}", (0..self.members.len()).map(|member| self.address(member)).collect::<Vec<_>>().join(","))
    }

    fn spawn(&mut self, member: usize) {
        let peer = |member| format!("http://{}:{}", self.host, 2410 + member);
        let all: Vec<_> = (0..self.members.len()).map(|member| format!("{member}={}", peer(member))).collect();
        let scheme = if self.flags.contains("--cert-file") { "https" } else { "http" };
        let (client, peer) = (format!("{scheme}://{}", self.address(member)), peer(member));
        let flags = format!(
            "--name {member} --data-dir {member} --initial-cluster {} --listen-metrics-urls {} \
             --listen-client-urls {client} --advertise-client-urls {client} \
             --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --pre-vote {}",
            all.join(","),
            self.status_url(member),
            self.flags
        );
        let log = std::fs::File::options().create(true).append(true).open(self.log_path(member)).unwrap();
        let mut shell = Shell::run(RUN_MEMBER, |shell| {
            // etcd 3.4 starts on Arm only when told to.
            let shell = shell.env("ETCD_UNSUPPORTED_ARCH", "arm64").current_dir(&self.directory).stderr(log);
            shell.arg(program()).args(flags.split_whitespace())
        });
        let pid = BufReader::new(shell.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        self.members[member] = Some((Pid::from_raw(pid.parse().unwrap()).unwrap(), shell));
    }

    fn log_path(&self, member: usize) -> PathBuf {
        self.directory.join(format!("{member}.log"))
    }

    fn status_url(&self, member: usize) -> String {
        format!("http://{}:{}", self.host, 2420 + member)
    }

    async fn status(&self, member: usize, path: &str) -> Option<String> {
        let url = self.status_url(member) + path;
        let body = http::request(&TcpDialer::default(), Method::GET, &url, "".into(), Duration::from_secs(1)).await;
        Some(String::from_utf8_lossy(&body.ok()?).into())
    }

    /// One of the member's Prometheus figures, if it answers.
    pub async fn metric(&self, member: usize, name: &str) -> Option<f64> {
        let metrics = self.status(member, "/metrics").await?;
        metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }

    /// A call to the first member through etcd's JSON gateway, such as `auth/enable`.
    pub async fn call(&self, path: &str, json: &str) -> String {
        let url = format!("http://{}/v3/{path}", self.address(0));
        let body = http::request(&TcpDialer::default(), Method::POST, &url, json.to_owned().into(), PATIENCE).await;
        String::from_utf8_lossy(&body.unwrap()).into()
    }

    /// Turns authentication on. The user `app`, with the password `sesame`, may use the default prefix.
    pub async fn require_login(&self) {
        for (path, json) in [
            ("user/add", r#"{"name": "root", "password": "top"}"#),
            ("role/add", r#"{"name": "root"}"#),
            ("user/grant", r#"{"user": "root", "role": "root"}"#),
            ("user/add", r#"{"name": "app", "password": "sesame"}"#),
            ("role/add", r#"{"name": "app"}"#),
            // From "/geminga/" to "/geminga0".
            (
                "role/grant",
                r#"{"name": "app", "perm": {"permType": 2, "key": "L2dlbWluZ2Ev", "range_end": "L2dlbWluZ2Ew"}}"#,
            ),
            ("user/grant", r#"{"user": "app", "role": "app"}"#),
            ("enable", "{}"),
        ] {
            self.call(&format!("auth/{path}"), json).await;
        }
    }

    async fn wait_until_healthy(&self, member: usize) {
        let deadline = Instant::now() + PATIENCE;
        while self.status(member, "/health").await.is_none() {
            let log = || std::fs::read_to_string(self.log_path(member)).unwrap_or_default();
            assert!(Instant::now() < deadline, "etcd did not start:\n{}", log());
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }

    /// Waits until there is one.
    pub async fn leader(&self) -> usize {
        let deadline = Instant::now() + PATIENCE;
        loop {
            for member in 0..self.members.len() {
                if self.metric(member, "etcd_server_is_leader").await == Some(1.0) {
                    return member;
                }
            }
            assert!(Instant::now() < deadline, "etcd elects no leader");
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }

    /// `kill -9`, which has taken effect once this returns.
    pub fn kill(&mut self, member: usize) {
        self.members[member] = None;
    }

    /// Starts a killed member on its old data, and waits until it serves.
    pub async fn restart(&mut self, member: usize) {
        self.spawn(member);
        self.wait_until_healthy(member).await;
    }

    /// SIGSTOP, which has taken effect once this returns.
    pub fn freeze(&self, member: usize) {
        let pid = self.pid(member);
        kill_process(pid, Signal::STOP).unwrap();
        let threads = || std::fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero())).unwrap().flatten();
        let states = || threads().flat_map(|thread| std::fs::read_to_string(thread.path().join("stat")));
        while !states().all(|state| state.contains(") T ") || state.contains(") Z ")) {
            std::thread::yield_now();
        }
    }

    pub fn thaw(&self, member: usize) {
        kill_process(self.pid(member), Signal::CONT).unwrap();
    }

    fn pid(&self, member: usize) -> Pid {
        self.members[member].as_ref().expect("the member was killed").0
    }
}
