//! Bad input, on the command line and on the wire.

use geminga_test_support::harness::*;
use geminga_test_support::raw::Raw;
use geminga_wire::pulsar::commands::{self, ServerError};
use geminga_wire::pulsar::{Command, MessageMetadata, Payload};

pub fn assert_refused(server: &Server, command: &str, words: &[&str]) {
    let output = server.try_run(command);
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && error.lines().count() == 1, "{command}: {error}");
    assert!(words.iter().all(|word| error.contains(word)), "{command}: {error}");
}

#[tokio::test]
async fn a_mistake_gets_one_line_that_names_it_and_changes_nothing() {
    let server = Server::standalone("").await;
    std::fs::write(server.data().join("bad.toml"), "\u{feff}port = 1\r\nsegment_sise = \"1M\"\r\n").unwrap();
    std::fs::write(server.data().join("value.toml"), "\n\nfsync = \"sometimes\"\n").unwrap();
    let (set, host, before) =
        ("namespaces set-retention public/default", &server.host, server.admin().policies(DEFAULT).await.unwrap());
    let cases: &[(&str, &[&str])] = &[
        (&format!("{set} --time 7 --size 1G"), &["7", "ambiguous"]),
        (&format!("{set} --time 7d --size 500"), &["500", "ambiguous"]),
        (&format!("{set} --time 7dogs --size 1G"), &["7dogs", "1h30m"]),
        (&format!("{set} --time 7d --size 10X"), &["10X", "10GiB"]),
        (&format!("{set} --time 0 --size 1G"), &["1 GiB", "-1"]),
        (&format!("{set} --time 7d --size 1G --sise 1"), &["--sise"]),
        ("namespaces set-retention public --time 7d --size 1G", &["\"public\"", "TENANT/NAMESPACE"]),
        ("namespaces set-retention public/none --time 7d --size 1G", &["public/none", "does not exist"]),
        ("namespaces set-persistence public/default -e 2 -w 3 -a 1", &["2/3/1", "ensemble >= write quorum"]),
        ("produce a/b -m x", &["\"a/b\"", "TENANT/NAMESPACE/TOPIC"]),
        ("standalone --data-dir new --segment-size 12", &["12", "1 KiB"]),
        ("standalone --data-dir new --fsync sometimes --unsafe-dev", &["sometimes", "everysec"]),
        ("standalone --data-dir new --fsync never", &["never", "--unsafe-dev"]),
        ("standalone --data-dir /dev/shm/geminga-test", &["in memory", "--unsafe-dev"]),
        ("standalone --data-dir new --config data/bad.toml", &["line 2", "segment_sise", "segment-size"]),
        ("standalone --data-dir new --config data/value.toml", &["line 3", "sometimes", "everysec"]),
        (&format!("standalone --data-dir new --bind {host} --port 6750"), &["6750", "in use"]),
        (&format!("local-cluster --data-dir new --bind {host} --port 6790 --http-port 8180"), &["8180", "in use"]),
        (&format!("standalone --data-dir data --bind {host} --port 0 --http-port 0"), &["locked by process"]),
        ("bookie --data-dir new", &["geminga cluster init"]),
        ("cluster init --certs data/certs", &["already holds"]),
    ];
    for (command, words) in cases {
        assert_refused(&server, command, words);
    }
    assert_eq!(server.admin().policies(DEFAULT).await.unwrap(), before);
    assert!(!server.data().with_file_name("new").exists());
}

#[tokio::test]
async fn a_flag_overrides_the_config_file() {
    let directory = scratch();
    let file = directory.path().join("geminga.toml");
    std::fs::write(&file, "cluster-name = \"east\"\nport = 1\nbookies = 2\nunsafe_dev = true\nfsync = \"never\"\n")
        .unwrap();
    let server = Server::cluster(&format!("--config {}", file.display())).await;
    assert_eq!((server.admin().clusters().await.unwrap(), server.nodes.len()), (vec!["east".to_owned()], 4));
    server.publish("t", 0..1, 12).await;
}

#[tokio::test]
async fn a_malformed_frame_closes_that_connection_only() {
    let server = Server::standalone("").await;
    let mut bystander = Raw::connect(&server).await;
    for garbage in [
        &b"\xff\xff\xff\xff"[..],
        b"\0\0\0\0",
        b"\0\0\0\x04\0\0\0\x09",
        b"\0\0\0\x06\0\0\0\x02\x08\x06",
        b"\0\0\0\x06\0\0\0\x02\xff\xff",
    ] {
        let mut raw = Raw::connect(&server).await;
        raw.outbox.push(|sink| sink.buffer().extend_from_slice(garbage));
        assert_eq!(raw.hear().await, None, "{garbage:?}");
        assert_eq!(bystander.ask(commands::Ping {}, &[]).await, Some(commands::Pong {}.into()));
    }
}

#[tokio::test]
async fn an_unsupported_command_gets_an_error_that_names_it() {
    let server = Server::standalone("").await;
    let answer = Raw::connect(&server).await.ask(Command::Other { number: 58, request_id: Some(9) }, &[]).await;
    let message = "the command END_TXN_ON_PARTITION is not supported".into();
    assert_eq!(answer, Some(commands::Error { request_id: 9, error: ServerError::NotAllowed.into(), message }.into()));
}

#[tokio::test]
async fn a_wrong_checksum_is_refused_and_a_missing_one_is_added() {
    let server = Server::standalone("").await;
    let mut raw = Raw::connect(&server).await;
    assert!(matches!(
        raw.ask(commands::Producer { topic: "t".into(), ..Default::default() }, &[]).await,
        Some(Command::ProducerSuccess(_))
    ));
    let mut payload = Payload::encode(&MessageMetadata::default(), &numbered(5, 12)).to_vec();
    payload[2] ^= 1;
    let answer = raw.ask(commands::Send::default(), &payload).await;
    assert!(matches!(answer, Some(Command::SendError(error)) if error.error() == ServerError::Checksum));
    assert!(matches!(raw.ask(commands::Send::default(), &payload[6..]).await, Some(Command::SendReceipt(_))));
    assert_eq!(server.readable("t").await, [5]);
    assert_eq!(server.admin().stats("t").await.unwrap().storage_size, payload.len() as u64);
}

#[tokio::test]
async fn a_silent_client_is_pinged_and_then_dropped() {
    let server = Server::standalone("--keep-alive 500ms").await;
    let mut raw = Raw::connect(&server).await;
    assert_eq!(raw.hear().await, Some(commands::Ping {}.into()));
    soon(async { while raw.hear().await.is_some() {} }).await;
}

#[tokio::test]
async fn a_producers_clock_decides_no_expiry() {
    let server = Server::standalone("").await;
    server.run("namespaces set-message-ttl public/default --messageTTL 1h");
    server.run("topics create-subscription t -s s");
    let mut raw = Raw::connect(&server).await;
    raw.ask(commands::Producer { topic: "t".into(), ..Default::default() }, &[]).await;
    for (number, publish_time) in [(0, 1), (1, 1 << 50)] {
        let payload = Payload::encode(&MessageMetadata { publish_time, ..Default::default() }, &numbered(number, 12));
        raw.ask(commands::Send::default(), &payload).await;
    }
    assert_eq!(numbers(&mut server.subscribe("t", "s").await, 2).await, [0, 1]);
    server.run("namespaces set-message-ttl public/default --messageTTL 100ms");
    eventually("both have expired", async || {
        server.admin().stats("t").await.unwrap().subscriptions["s"].total_msg_expired == 2
    })
    .await;
}
