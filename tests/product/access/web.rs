//! Who may use WebSocket and REST.

use serde_json::json;

use super::*;
use crate::web::WebSocket;

#[tokio::test]
async fn a_socket_needs_its_grant_and_its_token_for_as_long_as_it_is_open() {
    let keys = Keys::new();
    let server = Server::standalone(&keys.flags()).await;
    let owner = keys.open_shop(&server).await;
    owner.grant(SHOP, "writer", &[Permission::Produce]).await.unwrap();
    owner.grant(SHOP, "reader", &[Permission::Consume]).await.unwrap();
    let open = async |kind: &str, rest: &str, token: String| {
        WebSocket::try_open(&server.admin_url(), &format!("{kind}/persistent/acme/shop/t{rest}?token={token}"), &[])
            .await
    };
    assert_eq!(open("producer", "", "".into()).await.err(), Some(401));
    assert_eq!(open("producer", "", keys.token("reader")).await.err(), Some(403));
    assert_eq!(open("reader", "", keys.token("writer")).await.err(), Some(403));
    let in_query = format!("{}/admin/v2/tenants?token={}", server.admin_url(), keys.token("root"));
    assert_eq!(get(&in_query, None).await.0, 401);

    let mut consumer = open("consumer", "/s", keys.token("reader")).await.unwrap();
    let mut producer = open("producer", "", keys.token_until("writer", Some(in_seconds(8)))).await.unwrap();
    assert_eq!(producer.ask(json!({"payload": "aGk="})).await["result"], "ok");
    assert_eq!(consumer.receive().await["payload"], "aGk=");
    let with_options = async |path: &str, role| {
        let path = format!("{path}&token={}", keys.token(role));
        WebSocket::try_open(&server.admin_url(), &path, &[]).await.unwrap()
    };
    let mut idle = with_options("reader/persistent/acme/shop/t?messageId=earliest&pullMode=true", "reader").await;
    let dead_letters =
        "subscriptionType=Shared&maxRedeliverCount=1&negativeAckRedeliveryDelay=0&subscriptionInitialPosition=Earliest";
    let mut nacker = with_options(&format!("consumer/persistent/acme/shop/t/n?{dead_letters}"), "reader").await;
    let nack = json!({"type": "negativeAcknowledge", "messageId": nacker.receive().await["messageId"]});
    assert_eq!(nacker.ask(nack.clone()).await["redeliveryCount"], 1);
    nacker.send(nack).await;
    assert!(nacker.ending().await.1.contains("dead letters cannot be stored"));

    owner.grant(SHOP, "patient", &[Permission::Produce]).await.unwrap();
    let mut patient = with_options("producer/persistent/acme/shop/u?sendTimeoutMillis=0", "patient").await;
    owner.revoke(SHOP, "patient").await.unwrap();
    eventually("a send is refused", async || {
        let reply = patient.ask(json!({"payload": ""})).await;
        reply["errorMsg"].as_str().is_some_and(|why| why.starts_with("role"))
    })
    .await;
    assert_eq!(patient.ending().await.0, 1008);

    owner.revoke(SHOP, "reader").await.unwrap();
    for (socket, words) in [(&mut consumer, "may n"), (&mut idle, "may n"), (&mut producer, "expired")] {
        let (code, reason) = socket.ending().await;
        assert!(code == 1008 && reason.contains(words), "{code} {reason}");
    }
    assert!(!server.log().contains(&keys.token("reader")));
}
