//! What a topic has taken on when it is unloaded.

use geminga_client::Start;
use geminga_client::admin::TopicAction;
use geminga_test_support::harness::*;
use geminga_test_support::raw::Raw;
use geminga_wire::pulsar::{Command, commands};

async fn backlog(server: &Server) -> u64 {
    server.admin().stats("t").await.unwrap().subscriptions["s"].msg_backlog
}

async fn unload(server: &Server, is_whole_namespace: bool) {
    match is_whole_namespace {
        true => server.admin().unload_namespace("public/default").await.unwrap(),
        // It is refused while the bundle has no owner.
        false => eventually("it is unloaded", async || server.admin().unload_topic("t").await.is_ok()).await,
    }
}

#[tokio::test]
async fn acknowledgements_that_wait_for_headers_outlast_an_unload() {
    let server = Server::standalone("").await;
    server.admin().create_subscription("t", "s", Start::Earliest).await.unwrap();
    let ids = server.publish("t", 0..10_000, 0).await;
    for (round, is_whole_namespace) in [false, true].into_iter().enumerate() {
        unload(&server, false).await;
        let mut raw = Raw::connect(&server).await;
        assert!(matches!(raw.subscribe(1, "t", "s").await, Some(Command::Success(_))));
        for id in ids[round..].iter().step_by(1000) {
            raw.tell(
                commands::Ack { consumer_id: 1, message_id: vec![id.position().into()], ..Default::default() },
                &[],
            );
        }
        // The answer shows that the broker has read them all.
        assert!(matches!(raw.ask(commands::Ping {}, &[]).await, Some(Command::Pong(_))));
        unload(&server, is_whole_namespace).await;
        assert_eq!(backlog(&server).await, [9990, 9980][round]);
    }
}

#[tokio::test]
async fn a_skip_beside_unloads_is_made_just_if_it_succeeds() {
    let server = Server::standalone("").await;
    server.admin().create_subscription("t", "s", Start::Earliest).await.unwrap();
    server.publish("t", 0..5000, 0).await;
    let (admin, skip) = (server.admin(), TopicAction::Skip { subscription: "s".into(), entries: 1 });
    let mut skipped = 0;
    for round in 0..60 {
        let skips = futures_util::future::join_all((0..8).map(|_| admin.act_on_topic("t", &skip)));
        let (outcomes, ()) = tokio::join!(skips, unload(&server, round % 2 == 0));
        skipped += outcomes.iter().flatten().count() as u64;
    }
    assert!(skipped > 0);
    assert_eq!(backlog(&server).await, 5000 - skipped);
}
