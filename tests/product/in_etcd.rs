//! A cluster whose metadata is in etcd.

use geminga_wire::cluster::certificates::Certificates;

use crate::etcd::Etcd;
use crate::harness::*;
use crate::input::assert_refused;

#[tokio::test]
async fn nodes_log_in_over_tls_compact_history_and_show_the_password_nowhere() {
    let (mut etcd, secrets) = (Etcd::single("--bcrypt-cost 4").await, scratch());
    etcd.require_login().await;
    Certificates::create(secrets.path(), std::slice::from_ref(&etcd.host)).unwrap();
    std::fs::write(secrets.path().join("password"), "sesame\n").unwrap();
    let at = secrets.path().display();
    etcd.kill(0);
    etcd.flags += &format!(" --cert-file {at}/broker.pem --key-file {at}/broker.key --trusted-ca-file {at}/ca.pem");
    etcd.restart(0).await;

    let tls =
        format!("--metadata {} --etcd-ca {at}/ca.pem --etcd-cert {at}/node.pem --etcd-key {at}/node.key", etcd.url());
    let login = format!("{tls} --etcd-user app --etcd-password-file {at}/password");
    let server = Server::cluster(&format!("{login} --bookies 1 --etcd-history 1s --log-level trace")).await;
    server.publish("t", 0..10, 100).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..10));
    assert_eq!(server.json(&format!("metadata inspect /bookies/live/ {login}"))[0]["leased"], true);
    // Later releases let only root compact.
    eventually("the history is seen to", async || {
        etcd.metric(0, "etcd_debugging_mvcc_compact_revision").await > Some(1.0)
            || server.log().contains("set --etcd-history off")
    })
    .await;

    let wrong = login.replace("/password", "/cluster-id");
    assert_refused(
        &server,
        &format!("bookie --data-dir new --certs data/certs --port 0 {wrong}"),
        &["authentication failed"],
    );
    let shown = server.log() + &std::fs::read_to_string(server.data().join("cluster.json")).unwrap();
    assert!(shown.contains("--etcd-user") && !shown.contains("sesame"));
}
