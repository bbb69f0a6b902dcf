//! Servers with authentication on.

mod certificates;
mod credentials;
mod grants;
mod plaintext;
mod provider;
mod proxies;
mod renewal;
mod sign_on;
mod table;
mod transactions;
mod web;

use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use geminga_broker::KeySource;
use geminga_broker::tokens::{Signer, new_secret};
use geminga_client::admin::{Permission, Scope};
use geminga_client::{Admin, Client, ErrorKind};
use geminga_test_support::harness::*;
use geminga_wire::clock::{Clock, SystemClock};
use geminga_wire::cluster::key_files::create_private;
use geminga_wire::http::{self, HttpError, Method};
use geminga_wire::pulsar::commands::{self, ServerError};
use geminga_wire::pulsar::{self, Command};
use geminga_wire::transport::{Dialer, TcpDialer};
use geminga_wire::{FrameReader, Outbox, Task};
use tempfile::TempDir;

const BOTH: &[Permission] = &[Permission::Produce, Permission::Consume];
const SHOP: Scope<'static> = Scope::Namespace("acme/shop");

/// A directory for keys, with a secret one in it.
struct Keys(TempDir);

impl Keys {
    fn new() -> Self {
        let keys = Self(scratch());
        keys.write("secret.key", new_secret().unwrap());
        keys
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        create_private(&self.path("draft"), content.as_ref()).unwrap();
        std::fs::rename(self.path("draft"), self.path(name)).unwrap();
        self.path(name).display().to_string()
    }

    fn flags(&self) -> String {
        format!("--token-secret-key {} --superuser root", self.path("secret.key").display())
    }

    fn token_until(&self, role: &str, expires_at: Option<u64>) -> String {
        Signer::with_secret(&KeySource::File(self.path("secret.key"))).unwrap().sign(role, expires_at).unwrap()
    }

    fn token(&self, role: &str) -> String {
        self.token_until(role, None)
    }

    /// For a command.
    fn token_flag(&self, role: &str) -> String {
        format!("--token-file {}", self.write(&format!("{role}.token"), self.token(role) + "\n"))
    }

    fn admin(&self, server: &Server, role: &str) -> Admin {
        Admin::builder(&server.admin_url()).token(self.token(role)).build().unwrap()
    }

    async fn client(&self, server: &Server, role: &str) -> Client {
        Client::builder(&server.url("pulsar")).token(self.token(role)).connect().await.unwrap()
    }

    /// Makes the namespace `acme/shop`, whose tenant's admin is `owner`.
    async fn open_shop(&self, server: &Server) -> Admin {
        server.run(&format!("tenants create acme --admin-roles owner {}", self.token_flag("root")));
        let owner = self.admin(server, "owner");
        owner.create_namespace("acme/shop").await.unwrap();
        owner
    }
}

fn in_seconds(seconds: u64) -> u64 {
    SystemClock.now() + seconds * 1000
}

#[track_caller]
fn assert_refused<T>(outcome: geminga_client::Result<T>) {
    assert_eq!(outcome.err().map(|error| error.kind()), Some(ErrorKind::Unauthorized));
}

/// The status and the body.
async fn call(
    dialer: &dyn Dialer,
    method: &str,
    url: &str,
    token: Option<&str>,
    body: &str,
) -> Result<(u16, String), HttpError> {
    let (method, login) =
        (Method::from_bytes(method.as_bytes()).unwrap(), token.map(|token| format!("Bearer {token}")));
    let headers: Vec<_> =
        login.iter().map(|login| ("authorization", login.as_str())).chain([("content-type", http::JSON)]).collect();
    let (urls, body) = (vec![url.into()], body.to_owned().into());
    let answer = soon(http::exchange_with(dialer, method, urls, &headers, body, Duration::MAX)).await?;
    Ok((answer.status().as_u16(), String::from_utf8_lossy(answer.body()).into()))
}

async fn get(url: &str, token: Option<&str>) -> (u16, String) {
    call(&TcpDialer::default(), "GET", url, token, "").await.unwrap()
}

/// A client that the test plays, command by command.
struct Line {
    frames: FrameReader,
    outbox: Outbox,
    _writer: Task,
}

fn greeting(token: Option<&str>) -> commands::Connect {
    commands::Connect {
        auth_method_name: token.map(|_| "token".into()),
        auth_data: token.map(|token| Bytes::from(token.to_owned())),
        feature_flags: Some(commands::FeatureFlags { supports_auth_refresh: Some(true), ..Default::default() }),
        ..Default::default()
    }
}

impl Line {
    async fn dial(server: &Server) -> Self {
        let stream = TcpDialer::default().dial(&format!("{}:6750", server.host)).await.unwrap();
        let outbox = Outbox::default();
        let writer = outbox.clone();
        let _writer = Task::spawn(async move { drop(writer.write_to(stream.write).await) });
        Self { frames: FrameReader::new(stream.read, 1 << 20), outbox, _writer }
    }

    async fn open(server: &Server, greeting: commands::Connect) -> Result<Self, ServerError> {
        let mut line = Self::dial(server).await;
        line.outbox.send(greeting);
        match line.next().await {
            Some(Command::Connected(_)) => Ok(line),
            Some(Command::Error(refusal)) => {
                assert_eq!(line.next().await, None);
                Err(refusal.error())
            }
            other => panic!("{other:?}"),
        }
    }

    /// Why a producer is refused, if it is.
    async fn produce(&mut self, topic: &str) -> Option<ServerError> {
        let producer_id = fastrand::u64(..);
        self.outbox.send(commands::Producer { topic: topic.into(), producer_id, ..Default::default() });
        match self.next().await {
            Some(Command::ProducerSuccess(_)) => None,
            Some(Command::Error(refusal)) => Some(refusal.error()),
            other => panic!("{other:?}"),
        }
    }

    /// Waits for a challenge, and answers it.
    async fn answer_challenge(&mut self, token: impl FnOnce() -> String) {
        assert!(matches!(self.next().await, Some(Command::AuthChallenge(_))));
        let response = commands::AuthData { auth_method_name: Some("token".into()), auth_data: Some(token().into()) };
        self.outbox.send(commands::AuthResponse { response: Some(response), ..Default::default() });
    }

    /// `None` once the broker has hung up.
    async fn next(&mut self) -> Option<Command> {
        loop {
            match pulsar::decode(soon(self.frames.next()).await.ok()?).unwrap().0 {
                Command::Ping(_) => self.outbox.send(commands::Pong {}),
                command => return Some(command),
            }
        }
    }
}
