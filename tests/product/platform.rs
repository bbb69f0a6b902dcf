//! What a server makes of the platform that starts it.

use geminga_client::Client;
use geminga_test_support::harness::*;
use tokio::net::UnixDatagram;

#[tokio::test]
async fn a_server_passes_over_service_links_and_tells_systemd_its_state() {
    let (directory, sockets) = (scratch(), tempfile::tempdir().unwrap());
    let (path, link) = (sockets.path().join("notify"), "tcp://10.0.0.1:6650".to_owned());
    let systemd = UnixDatagram::bind(&path).unwrap();
    let variables = [
        ("NOTIFY_SOCKET", path.display().to_string()),
        ("GEMINGA_PORT", link.clone()),
        ("GEMINGA_TLS_PORT", link),
        ("GEMINGA_SERVICE_HOST", "10.0.0.1".into()),
    ];
    let mut server = Server::start_in(directory, "local-cluster --bookies 1", &variables).await;
    server.stop().await;
    let (mut told, mut buffer) = (String::new(), [0; 64]);
    while let Ok(count) = soon(systemd.recv(&mut buffer)).await {
        told += str::from_utf8(&buffer[..count]).unwrap();
        if told.contains("STOPPING") {
            break;
        }
    }
    assert_eq!(told, "READY=1\nSTOPPING=1\n");
}

#[tokio::test]
async fn a_named_listener_leads_its_clients_to_every_brokers_other_address() {
    let mut server = Server::cluster("--bookies 1 --brokers 2").await;
    let mut doors = Vec::new();
    for broker in server.nodes_of("broker") {
        let door = geminga_test_support::balancer::Balancer::start(&server.host, vec![server.broker_id(broker)]).await;
        let flag = format!("--advertised-listeners=outside:pulsar://{0},only{broker}:pulsar://{0}", door.address);
        server.stop_node(broker).await;
        server.nodes[broker]["argv"].as_array_mut().unwrap().push(flag.into());
        server.start_node(broker).await;
        doors.push((broker, door));
    }
    server.until_whole().await;
    server.publish("t", 0..1, 12).await;
    let (owner, _) = server.owner_and_other("t").await;
    let (own, other) = if doors[0].0 == owner {
        (doors.remove(0).1, doors.remove(0).1)
    } else {
        (doors.remove(1).1, doors.remove(0).1)
    };
    let lookup = "/lookup/v2/topic/persistent/public/default/t?listenerName=";
    assert!(
        server.http("GET", &format!("{lookup}outside"), "").await.1.contains(&format!("\"pulsar://{}\"", own.address))
    );
    assert_eq!(server.http("GET", &format!("{lookup}inside"), "").await.0, 412);

    let url = format!("pulsar://{}", other.address);
    let client = async |name: &str| Client::builder(&url).listener_name(name).connect().await.unwrap();
    let refusal = client("inside").await.producer("t").create().await.unwrap_err();
    assert!(refusal.to_string().contains("no listener named"), "{refusal}");
    let owners_alone = format!("only{owner}");
    client(&owners_alone).await.producer("t").create().await.unwrap();
    let producer = client("outside").await.producer("t").name("outsider").create().await.unwrap();
    producer.send("x").await.unwrap().await.unwrap();
    drop(own);
    let has_left = async || server.admin().stats("t").await.unwrap().publishers.is_empty();
    eventually("the producer has gone with the owner's door", has_left).await;
}
