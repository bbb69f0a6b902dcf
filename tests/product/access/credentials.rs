//! Tokens and passwords, and the settings that a server refuses.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use geminga_wire::clock::{Clock, SystemClock};
use geminga_wire::pulsar::commands::{AuthData, AuthResponse};

use super::*;

fn run_alone(keys: &Keys, command: &str, variables: &[(&str, &str)]) -> (bool, String) {
    let mut process = std::process::Command::new(&*BINARY);
    process.args(command.split_whitespace()).envs(variables.iter().copied()).current_dir(keys.0.path());
    let output = process.output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
async fn the_commands_make_keys_and_tokens_that_a_server_takes() {
    let keys = Keys(scratch());
    let run = |command: &str| run_alone(&keys, command, &[]);
    assert!(run("tokens create-secret-key --output secret.key").0);
    assert!(run("tokens create-key-pair --output-private-key private.key --output-public-key public.key").0);
    let secret = std::fs::read(keys.path("secret.key")).unwrap();
    assert!(!run("tokens create-secret-key --output secret.key").0);
    assert_eq!(std::fs::read(keys.path("secret.key")).unwrap(), secret);
    for name in ["secret.key", "private.key"] {
        assert_eq!(keys.path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    let public = keys.path("public.key");
    let flags =
        format!("{} --superuser a,b --token-public-key file://{} --log-level trace", keys.flags(), public.display());
    let server = Server::standalone(&flags).await;
    for (key, role) in [("--secret-key secret.key", "a"), ("--private-key private.key --expiry-time 1h", "b")] {
        let token = run(&format!("tokens create {key} --subject {role}")).1;
        let whoami = format!("whoami --admin-url {}", server.admin_url());
        let said = run_alone(&keys, &whoami, &[("GEMINGA_TOKEN", &token)]).1;
        assert_eq!(said, format!("Role {role} is a superuser.\n"));
        let flag = format!("--token-file {}", keys.write("token", &token));
        server.run(&format!("produce {role} -m hello {flag}"));
        assert!(server.run(&format!("consume {role} -n 1 {flag}")).contains("hello"));
        let builders =
            (Admin::builder("http://a").token(&token), Client::builder("pulsar://a").basic_auth("a", &token));
        let shown = format!("{builders:?} {:?} {}", builders.0.clone().build(), server.log());
        assert!(!shown.contains(token.trim().rsplit('.').next().unwrap()));
    }
    assert!(String::from_utf8_lossy(&server.try_run("tenants list").stderr).contains("authenticate with a token"));
    let proxy = commands::Connect { original_principal: Some("c".into()), ..greeting(Some(&keys.token("root"))) };
    assert_eq!(Line::open(&server, proxy).await.err(), Some(ServerError::Authorization));
}

#[test]
fn a_server_refuses_to_be_more_open_than_it_seems() {
    let keys = Keys::new();
    keys.write("short.key", "short");
    keys.write("users", "a:plain-password\n");
    // An address kept for documentation, which no machine has. So nothing listens, even if a refusal goes missing.
    let (open, alone) = ("--bind 192.0.2.1", "--data-dir secret.key/data --port 0 --http-port 0");
    for (command, reason) in [
        (format!("standalone {open} {alone}"), "--allow-unauthenticated"),
        (format!("local-cluster {open} {alone}"), "--allow-unauthenticated"),
        (format!("broker {open} --certs none"), "--allow-unauthenticated"),
        (format!("broker {open} --certs none --allow-unauthenticated"), "cluster init"),
        (format!("broker {open} --certs none {}", keys.flags()), "cluster init"),
        (format!("broker {open} --certs none {} --anonymous-role root", keys.flags()), "anonymous role is a superuser"),
        (format!("bookie {open} {alone} --certs none"), "--allow-unauthenticated"),
        (format!("metadata {open} {alone} --certs none"), "--allow-unauthenticated"),
        (format!("bookie {open} --data-dir data --certs none"), "cluster init"),
        (format!("standalone {alone} --superuser root"), "without authentication"),
        (format!("standalone {alone} --token-secret-key short.key"), "32 bytes"),
        (format!("standalone {alone} --token-public-key secret.key"), "public key"),
        (format!("standalone {alone} --token-secret-key data:plain-password"), "data:;base64,KEY"),
        (format!("standalone {alone} --basic-auth-file users"), "users, line 1"),
    ] {
        let (is_done, said) = run_alone(&keys, &command, &[]);
        assert!(!is_done && said.contains(reason) && !said.contains("plain-password"), "{command}: {said}");
    }
}

#[tokio::test]
async fn a_key_given_inline_shows_nowhere() {
    let (keys, encoded) = (Keys(scratch()), "c2VjcmV0".repeat(6));
    keys.write("secret.key", "secret".repeat(6));
    let inline = format!("data:;base64,{encoded}");
    keys.write("geminga.toml", format!("token-secret-key = {inline:?}"));
    let help = run_alone(&keys, "standalone --config geminga.toml --help", &[("GEMINGA_TOKEN_SECRET_KEY", &inline)]).1;
    assert!(help.contains("--token-secret-key") && !help.contains(&encoded), "{help}");

    let flags = format!("--bookies 1 --token-secret-key {inline} --superuser a --superuser b --metrics-role watcher");
    let server = Server::cluster(&flags).await;
    assert!(keys.admin(&server, "b").whoami().await.unwrap().superuser);
    assert!(!format!("{:?} {}", server.nodes, server.log()).contains(&encoded));
    for node in &server.nodes {
        let url = format!("{}/metrics", node["admin_url"].as_str().unwrap());
        assert_eq!((get(&url, None).await.0, get(&url, Some(&keys.token("c"))).await.0), (401, 403));
        let metrics = get(&url, Some(&keys.token("watcher"))).await.1;
        assert!(metrics.contains("geminga_auth_failures_total{reason=\"forbidden\"} 1"), "{metrics}");
        assert!(metrics.contains("geminga_certificate_expiry_timestamp_seconds{certificate=\"node\"}"), "{metrics}");
    }
}

#[tokio::test]
async fn an_expired_token_is_renewed_on_the_same_connection_or_ends_it() {
    let keys = Arc::new(Keys::new());
    let server = Server::standalone(&keys.flags()).await;
    let brief = |keys: &Keys| keys.token_until("root", Some(SystemClock.now() + 2000));
    let expired = keys.token_until("root", Some(1000));
    assert_eq!(get(&format!("{}/admin/v2/tenants", server.admin_url()), Some(&expired)).await.0, 401);

    let answer = async |token: Option<String>, can_refresh: bool| {
        let mut line = loop {
            let mut greeting = greeting(Some(&brief(&keys)));
            greeting.feature_flags.take_if(|_| !can_refresh);
            if let Ok(line) = Line::open(&server, greeting).await {
                break line;
            }
        };
        if can_refresh {
            let Some(Command::AuthChallenge(challenge)) = line.next().await else { panic!("no challenge") };
            assert_eq!(challenge.challenge.unwrap().auth_data(), b"PulsarAuthRefresh");
        }
        if let Some(token) = token {
            let is_expired = token == expired;
            let response = Some(AuthData { auth_method_name: Some("token".into()), auth_data: Some(token.into()) });
            line.outbox.send(AuthResponse { response, ..Default::default() });
            match is_expired {
                true => assert!(matches!(line.next().await, Some(Command::AuthChallenge(_)))),
                false => line.outbox.send(commands::Ping {}),
            }
        }
        match line.next().await {
            Some(Command::Error(refusal)) => {
                (refusal.error(), line.next().await) != (ServerError::Authentication, None)
            }
            answer => answer.is_some(),
        }
    };
    let with_sdk = async {
        let (calls, signer) = (Arc::new(AtomicU32::new(0)), keys.clone());
        let counted = calls.clone();
        let builder = Client::builder(&server.url("pulsar")).token_supplier(move || {
            let is_first = counted.fetch_add(1, Ordering::Relaxed) == 0;
            let token = signer.token_until("root", is_first.then(|| SystemClock.now() + 8000));
            std::future::ready(Ok::<_, String>(token))
        });
        let producer = builder.connect().await.unwrap().producer("t").create().await.unwrap();
        let address = async || keys.admin(&server, "root").stats("t").await.unwrap().publishers[0].address.clone();
        let (before, asked) = (address().await, calls.load(Ordering::Relaxed));
        eventually("a new token is asked for", async || calls.load(Ordering::Relaxed) > asked).await;
        producer.send("x").await.unwrap().await.unwrap();
        assert_eq!(address().await, before);
    };
    let goes_on = tokio::join!(
        answer(Some(keys.token("root")), true),
        answer(Some(keys.token("other")), true),
        answer(Some(expired.clone()), true),
        answer(None, true),
        answer(None, false),
        with_sdk,
    );
    assert_eq!(goes_on, (true, false, false, false, false, ()));
}

#[tokio::test]
async fn keys_and_passwords_reload_and_take_their_connections_with_them() {
    // Made by `openssl passwd -apr1`, of 123456.
    const OLD_USER: &str = "old:$apr1$saltsalt$SK4W414ULCHZYmcm5XnK2.\n";
    let keys = Keys::new();
    let users = keys.write("users", OLD_USER);
    let flags = format!("{} --superuser old,new --basic-auth-file {users} --anonymous-role guest", keys.flags());
    let server = Server::standalone(&flags).await;
    let role_of = async |user: &str, password: &str| {
        let admin = Admin::builder(&server.admin_url()).basic_auth(user, password).build().unwrap();
        admin.whoami().await.map(|caller| caller.role.unwrap())
    };
    assert_eq!(role_of("old", "123456").await.unwrap(), "old");
    assert_refused(role_of("old", "1234567").await);
    assert_refused(role_of("unknown", "123456").await);
    assert_eq!(server.admin().whoami().await.unwrap().role.unwrap(), "guest");
    assert_refused(server.client().await.producer("t").create().await);
    server.run(&format!("produce t -m x --user old --password-file {}", keys.write("password", "123456\n")));

    let basic = commands::Connect { auth_method_name: Some("basic".into()), ..greeting(Some("old:123456")) };
    let old_token = keys.token("root");
    let lines =
        [Line::open(&server, basic).await.unwrap(), Line::open(&server, greeting(Some(&old_token))).await.unwrap()];
    keys.write("users", "not a user");
    eventually("the damaged file is reported", async || server.log().contains("cannot reload")).await;
    assert_eq!(role_of("old", "123456").await.unwrap(), "old");

    keys.write("users", format!("new:{}", bcrypt::hash("with:colon", 4).unwrap()));
    keys.write("secret.key", new_secret().unwrap());
    for mut line in lines {
        assert!(matches!(line.next().await, Some(Command::AuthChallenge(_))));
    }
    assert_eq!(role_of("new", "with:colon").await.unwrap(), "new");
    assert_refused(role_of("old", "123456").await);
    assert_refused(Client::builder(&server.url("pulsar")).token(old_token).connect().await);
    keys.admin(&server, "root").tenants().await.unwrap();
}
