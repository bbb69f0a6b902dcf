//! Tokens from an OpenID Connect provider.

use std::process::Stdio;

use geminga_client::OAuth2;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::json;

use super::provider::{AUDIENCE, Key, Provider, SECRET};
use super::*;

async fn whoami(server: &Server, token: &str) -> (u16, String) {
    get(&format!("{}/admin/geminga/v1/whoami", server.admin_url()), Some(token)).await
}

fn admin_with(server: &Server, token: String) -> Admin {
    Admin::builder(&server.admin_url()).token(token).build().unwrap()
}

#[tokio::test]
async fn only_a_listed_issuers_token_for_this_audience_counts() {
    let (provider, second, stranger, keys) =
        (Provider::start().await, Provider::start().await, Provider::start().await, Keys::new());
    let server =
        Server::standalone(&format!("{} --oidc-issuer {}/ {}", provider.flags(), second.url(), keys.flags())).await;
    for token in [provider.token("root", 600), second.token("root", 600), keys.token("root")] {
        assert_eq!(whoami(&server, &token).await.0, 200);
    }
    let claims = provider.records().claims("root", 600);
    let symmetric = |id: &str, secret: &[u8]| {
        let header = Header { kid: Some(id.into()), ..Header::new(Algorithm::HS256) };
        jsonwebtoken::encode(&header, &claims, &EncodingKey::from_secret(secret).unwrap()).unwrap()
    };
    let (published, others_key) = (provider.records().key.published().to_string(), second.records().key.clone());
    let unsigned = format!("eyJhbGciOiJub25lIn0.{}.", provider.token("root", 600).split('.').nth(1).unwrap());
    for (token, words) in [
        (stranger.token("root", 600), "not from an --oidc-issuer"),
        (provider.token_with(json!({"iss": null})), "not from an --oidc-issuer"),
        (provider.token_with(json!({"aud": "other"})), "audience"),
        (provider.token_with(json!({"aud": null})), "audience"),
        (provider.token_with(json!({"exp": 1000})), "expired"),
        (provider.token_with(json!({"exp": null})), "exp"),
        (provider.token_with(json!({"nbf": 1u64 << 40})), "not valid yet"),
        (provider.token_with(json!({"sub": null})), "sub"),
        (others_key.sign(&claims), "a key that its issuer lists"),
        (symmetric("first", published.as_bytes()), "algorithm"),
        (symmetric("shared", b"shared"), "a key that its issuer lists"),
        (unsigned, "token"),
    ] {
        let (status, reason) = whoami(&server, &token).await;
        assert!(status == 401 && reason.contains(words), "{words}: {status} {reason}");
        assert_eq!(Line::open(&server, greeting(Some(&token))).await.err(), Some(ServerError::Authentication));
    }
    assert_eq!(stranger.records().key_fetches, 0);
}

#[test]
fn settings_that_would_let_others_in_are_refused() {
    for (flags, words) in [
        ("--oidc-issuer https://id.test", "--oidc-audience"),
        ("--oidc-issuer http://id.test --oidc-audience mq", "https://"),
        ("--oidc-audience mq", "--oidc-issuer"),
        ("--oidc-issuer https://id.test --oidc-audience mq --anonymous-role a --proxy-role a", "--proxy-role"),
    ] {
        let (directory, mut command) = (scratch(), std::process::Command::new(&*BINARY));
        let output = command.arg("standalone").args(flags.split(' ')).current_dir(&directory).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
}

#[tokio::test]
async fn a_new_key_works_at_once_and_unknown_ones_cause_no_flood() {
    let provider = Provider::start().await;
    let server = Server::standalone(&provider.flags()).await;
    let old = provider.token("root", 600);
    let mut line = Line::open(&server, greeting(Some(&old))).await.unwrap();
    let before = provider.records().key_fetches;
    let claims = provider.records().claims("root", 600);
    provider.records().key = Key::new("second");
    let new = provider.token("root", 600);
    eventually("the new key works", async || whoami(&server, &new).await.0 == 200).await;
    let began = std::time::Instant::now();
    assert_eq!(whoami(&server, &old).await.0, 401);
    line.answer_challenge(|| old.clone()).await;
    line.answer_challenge(|| new.clone()).await;
    assert_eq!(line.produce("t").await, None);

    provider.records().is_down = true;
    for number in 0..100 {
        assert_ne!(whoami(&server, &Key::new(&number.to_string()).sign(&claims)).await.0, 200);
    }
    assert!(provider.records().key_fetches <= before + 2 + began.elapsed().as_secs() as usize / 30);
    assert_eq!(whoami(&server, &new).await.0, 200);
}

#[tokio::test]
async fn a_broker_starts_while_its_issuer_is_down_and_has_callers_try_again() {
    let provider = Provider::start().await;
    provider.records().is_down = true;
    let (server, token) = (Server::standalone(&provider.flags()).await, provider.token("root", 600));
    assert_eq!(whoami(&server, &token).await.0, 503);
    assert_eq!(Line::open(&server, greeting(Some(&token))).await.err(), Some(ServerError::ServiceNotReady));
    provider.records().is_down = false;
    eventually("the keys are fetched", async || whoami(&server, &token).await.0 == 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_caller_has_the_rights_of_its_groups_for_as_long_as_it_is_in_them() {
    let provider = Provider::start().await;
    let flags = format!("{} --oidc-role-claim email --oidc-groups-claim realm.groups", provider.flags());
    let server = Server::standalone(&flags).await;
    let token = |groups: &[&str], seconds| {
        provider.token_with(json!({"email": "ada@x", "realm": {"groups": groups}, "exp": in_seconds(seconds) / 1000}))
    };
    let root = admin_with(&server, token(&["staff", "root"], 600));
    let flag = |groups| {
        std::fs::write(server.data().join("token"), token(groups, 600)).unwrap();
        "--token-file data/token"
    };
    server.run(&format!("tenants create acme --admin-roles owners {}", flag(&["root"])));
    admin_with(&server, token(&["owners"], 600)).create_namespace("acme/shop").await.unwrap();
    root.grant(SHOP, "writers", &[Permission::Produce]).await.unwrap();
    root.grant(SHOP, "readers", &[Permission::Consume]).await.unwrap();
    let both = admin_with(&server, token(&["readers", "writers"], 600)).whoami().await.unwrap();
    assert_eq!((both.role.unwrap(), &both.grants["acme/shop"][..]), ("ada@x".into(), BOTH));

    // The group makes the pause a superuser's, which the same person cannot lift without it.
    server.run(&format!("deletion pause acme/shop {}", flag(&["root"])));
    assert!(!server.try_run(&format!("deletion resume acme/shop {}", flag(&["owners"]))).status.success());
    server.run(&format!("deletion resume acme/shop {}", flag(&["root"])));

    let mut line = Line::open(&server, greeting(Some(&token(&["readers"], 600)))).await.unwrap();
    assert_eq!(line.produce("acme/shop/t").await, Some(ServerError::Authorization));
    let renew = |line: &Line, groups| {
        let response = commands::AuthData { auth_method_name: None, auth_data: Some(token(groups, 600).into()) };
        line.outbox.send(commands::AuthResponse { response: Some(response), ..Default::default() });
    };
    renew(&line, &["readers", "writers"]);
    assert_eq!(line.produce("acme/shop/t").await, None);
    renew(&line, &["readers"]);
    assert_eq!(line.next().await, None);
}

#[tokio::test]
async fn a_relayed_connection_outlasts_its_tokens_until_no_good_one_comes() {
    let provider = Provider::start().await;
    let server = Server::cluster(&format!("--bookies 1 --brokers 2 --single-address {}", provider.flags())).await;
    let first = provider.token("root", 10);
    let relayed =
        commands::Connect { proxy_to_broker_url: Some(format!("{}:6760", server.host)), ..greeting(Some(&first)) };
    let mut line = Line::open(&server, relayed).await.unwrap();
    line.answer_challenge(|| first.clone()).await;
    line.answer_challenge(|| provider.token("root", 4)).await;
    let mut challenges = 0;
    let last_word = loop {
        match line.next().await {
            Some(Command::AuthChallenge(_)) => challenges += 1,
            other => break other,
        }
        let response = commands::AuthData { auth_method_name: None, auth_data: Some(first.clone().into()) };
        line.outbox.send(commands::AuthResponse { response: Some(response), ..Default::default() });
    };
    assert!(matches!(last_word, Some(Command::Error(error)) if error.error() == ServerError::Authentication));
    assert!((2..=10).contains(&challenges) && line.next().await.is_none(), "{challenges}");
}

#[tokio::test]
async fn the_sdk_and_commands_fetch_and_renew_their_own_tokens() {
    let provider = Provider::start().await;
    let server = Server::standalone(&provider.flags()).await;
    let account = |secret| OAuth2::new(provider.url(), "root", secret).audience(AUDIENCE);
    assert_refused(Client::builder(&server.url("pulsar")).oauth2(account("wrong")).connect().await);

    std::fs::write(server.data().join("secret"), format!("\u{feff}{SECRET}\r\n")).unwrap();
    let flags = format!("--oauth2-issuer {} --oauth2-audience {AUDIENCE} --oauth2-client-id root", provider.url());
    let mut command = tokio::process::Command::from(
        server.command(&format!("whoami {flags} --oauth2-client-secret-file data/secret")),
    );
    assert!(String::from_utf8_lossy(&command.output().await.unwrap().stdout).contains("root is a superuser"));

    let admin = Admin::builder(&server.admin_url()).oauth2(account(SECRET)).build().unwrap();
    admin.tenants().await.unwrap();
    provider.records().lifetime = 4;
    let client = Client::builder(&server.url("pulsar")).oauth2(account(SECRET)).connect().await.unwrap();
    let producer = client.producer("t").create().await.unwrap();
    let connected = async || admin.stats("t").await.unwrap().publishers.remove(0).address;
    let (at_first, grants) = (connected().await, provider.records().grants.len());
    eventually("it has had two more tokens", async || {
        producer.send("x").await.unwrap().await.unwrap();
        provider.records().grants.len() >= grants + 2
    })
    .await;
    assert_eq!(connected().await, at_first);
}

#[tokio::test]
async fn a_person_signs_in_once_and_later_commands_renew_the_token() {
    let provider = Provider::start().await;
    let server = Server::standalone(&format!("{} --oidc-client-id people", provider.flags())).await;
    let command = |line: &str| {
        let mut command = tokio::process::Command::from(server.command(line));
        command.env("GEMINGA_CONTEXTS", server.data().join("home/contexts.toml")).kill_on_drop(true);
        command
    };
    let succeeds = async |line: &str| soon(command(line).output()).await.unwrap().status.success();
    assert!(!succeeds("tenants list").await);
    provider.records().lifetime = 8;
    let mut login = command("login").stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut lines = tokio::io::AsyncBufReadExt::lines(tokio::io::BufReader::new(login.stderr.take().unwrap()));
    let advice = soon(lines.next_line()).await.unwrap().unwrap();
    assert!(advice.contains("https://id.test/device") && advice.contains("WXYZ"), "{advice}");
    provider.records().is_confirmed = true;
    assert!(soon(login.wait()).await.unwrap().success());
    let mode = std::fs::metadata(server.data().join("home/logins.toml")).unwrap().permissions();
    assert_eq!(std::os::unix::fs::PermissionsExt::mode(&mode) & 0o777, 0o600);

    eventually("the token has been renewed twice", async || {
        assert_eq!(tokio::join!(succeeds("tenants list"), succeeds("produce t -m x")), (true, true));
        provider.records().grants.len() >= 3
    })
    .await;
    let elsewhere = Server::standalone(&provider.flags()).await;
    assert!(!succeeds(&format!("tenants list --admin-url {}", elsewhere.admin_url())).await);
    assert!(succeeds("logout").await && !succeeds("tenants list").await);
}
