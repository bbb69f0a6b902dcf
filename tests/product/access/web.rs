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
    owner.revoke(SHOP, "reader").await.unwrap();
    for (socket, words) in [(&mut consumer, "may n"), (&mut producer, "expired")] {
        let (code, reason) = socket.ending().await;
        assert!(code == 1008 && reason.contains(words), "{code} {reason}");
    }
    assert!(!server.log().contains(&keys.token("reader")));
}
