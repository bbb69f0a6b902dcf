use super::*;

#[tokio::test]
async fn only_its_own_role_or_a_superuser_touches_a_transaction() {
    let keys = Keys::new();
    let server = Server::standalone(&keys.flags()).await;
    let root = keys.admin(&server, "root");
    for role in ["web", "till"] {
        root.grant(Scope::Namespace("public/default"), role, BOTH).await.unwrap();
    }
    let connect = async |role| keys.client(&server, role).await;
    let (web, till, guest) = (connect("web").await, connect("till").await, connect("guest").await);
    let (own, other) =
        (web.producer("orders").create().await.unwrap(), till.producer("orders").create().await.unwrap());

    let transaction = web.transaction().begin().await.unwrap();
    transaction.send(&own, "mine").await.unwrap().await.unwrap();
    let intruder = transaction.send(&other, "not mine").await.unwrap().await;
    assert_eq!(intruder.unwrap_err().kind(), ErrorKind::TransactionAborted);
    let id = transaction.id();
    assert_eq!(till.commit_transaction(id).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(till.abort_transaction(id).await.unwrap_err().kind(), ErrorKind::NotFound);
    let stranger = keys.admin(&server, "till");
    assert_eq!(stranger.transactions().abort(id).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(stranger.transactions().list(None).await.unwrap(), []);
    assert_eq!(keys.admin(&server, "web").transactions().list(None).await.unwrap().len(), 1);
    assert_eq!(root.transactions().abort(id).await.unwrap().role.as_deref(), Some("web"));

    let ungranted = guest.transaction().begin().await.unwrap();
    assert_eq!(ungranted.send(&own, "no grant").await.unwrap_err().kind(), ErrorKind::Unauthorized);
}
