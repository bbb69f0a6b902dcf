//! Callers that come through another broker, or through Pulsar's proxy.

use geminga_wire::http::Call;
use serde_json::json;

use super::*;

/// One request, whose redirect is not followed.
async fn once(method: Method, url: String, headers: &[(&str, &str)], body: String) -> u16 {
    let call = Call { method, headers, body: body.into(), timeout: Duration::from_secs(90), bytes_max: 1 << 20 };
    call.make(&TcpDialer::default(), &[url]).await.unwrap().status().as_u16()
}

#[tokio::test]
async fn every_broker_forwards_a_calls_body_and_role_to_the_owner() {
    let keys = Keys::new();
    let server = Server::cluster(&format!("--bookies 1 --brokers 3 --single-address {}", keys.flags())).await;
    let owner = keys.open_shop(&server).await;
    owner.grant(SHOP, "reader", &[Permission::Consume]).await.unwrap();
    owner.grant(SHOP, "writer", &[Permission::Produce]).await.unwrap();
    let producer = keys.client(&server, "writer").await.producer("acme/shop/t").create().await.unwrap();
    let mut ids = Vec::new();
    for number in 0..3 {
        let message = geminga_client::OutgoingMessage::new(numbered(number, 12)).property("CamelCase", "x");
        ids.push(producer.send(message).await.unwrap().await.unwrap().position());
    }
    let reader = keys.client(&server, "reader").await;
    for (number, broker) in server.nodes_of("broker").into_iter().enumerate() {
        let base = server.field(broker, "admin_url");
        let url = format!("{base}/admin/v2/persistent/acme/shop/t/subscription/s{number}");
        let body = json!({"ledgerId": ids[number].segment, "entryId": ids[number].entry}).to_string();
        for (role, status) in [("writer", 403), ("reader", 204)] {
            let login = format!("Bearer {}", keys.token(role));
            assert_eq!(once(Method::PUT, url.clone(), &[("authorization", &login)], body.clone()).await, status);
        }
        // Only a node is believed about whom it relays.
        assert_eq!(once(Method::PUT, url, &[("x-geminga-arrival", "127.0.0.1:1 tls")], body).await, 401);
        let peek =
            format!("topics peek-messages acme/shop/t -s s{number} --admin-url {base} {}", keys.token_flag("reader"));
        assert!(server.run(&peek).contains("CamelCase"));
        let mut consumer = reader.consumer("acme/shop/t", &format!("s{number}")).subscribe().await.unwrap();
        assert_eq!(number_of(&next(&mut consumer).await), number as u64);
    }
}

#[tokio::test]
async fn a_proxy_and_its_client_both_need_the_right() {
    let keys = Keys::new();
    let server =
        Server::standalone(&format!("{} --proxy-role gate,root", keys.flags().replace("root", "root,boss"))).await;
    server.run(&format!("tenants create acme --admin-roles owner {}", keys.token_flag("boss")));
    let owner = keys.admin(&server, "owner");
    owner.create_namespace("acme/shop").await.unwrap();
    owner.grant(SHOP, "web", BOTH).await.unwrap();
    owner.create_topic("acme/shop/open").await.unwrap();
    owner.grant(Scope::Topic("acme/shop/open"), "gate", BOTH).await.unwrap();
    let through = |proxy: &str, role: &str, token: Option<String>| commands::Connect {
        original_principal: Some(role.into()),
        original_auth_method: token.as_ref().map(|_| "token".into()),
        original_auth_data: token,
        ..greeting(Some(&keys.token(proxy)))
    };
    let no = Some(ServerError::Authorization);
    for (proxy, role, topic, refusal) in [
        ("gate", "web", "open", None),
        ("gate", "web", "other", no),
        ("gate", "boss", "other", no),
        ("root", "web", "other", None),
        ("root", "stranger", "open", no),
    ] {
        let mut line = Line::open(&server, through(proxy, role, None)).await.unwrap();
        assert_eq!(line.produce(&format!("acme/shop/{topic}")).await, refusal, "{proxy} for {role} on {topic}");
        let login = format!("Bearer {}", keys.token(proxy));
        let url = format!("{}/admin/v2/persistent/acme/shop/{topic}/partitions", server.admin_url());
        let status =
            once(Method::GET, url, &[("authorization", &login), ("x-original-principal", role)], "".into()).await;
        assert_eq!(status == 403, refusal.is_some(), "{proxy} for {role} on {topic}");
    }
    for (connect, refusal) in [
        (through("root", "", None), ServerError::Authorization),
        (through("root", "gate", None), ServerError::Authorization),
        (through("web", "boss", None), ServerError::Authorization),
        (through("root", "boss", Some(keys.token("web"))), ServerError::Authorization),
        (through("root", "web", Some(Keys::new().token("web"))), ServerError::Authentication),
    ] {
        assert_eq!(Line::open(&server, connect).await.err(), Some(refusal));
    }

    // The client's own token is renewed through the proxy, whose limits still hold afterwards.
    let brief = keys.token_until("web", Some(in_seconds(5)));
    let mut line = Line::open(&server, through("gate", "web", Some(brief))).await.unwrap();
    line.answer_challenge(|| keys.token("web")).await;
    assert_eq!([line.produce("acme/shop/open").await, line.produce("acme/shop/other").await], [None, no]);
}
