use geminga_client::admin::HoldScope;

use super::*;

#[tokio::test]
async fn the_audit_log_has_every_change_through_a_crash_and_merges_a_policys_deletions() {
    let mut server = Server::standalone("").await;
    server.run(KEEP_ALL);
    server.run("namespaces set-undo-window public/default --time 1h");
    server.publish("t", 0..10, 100).await;
    for command in [
        "topics grant-permission t --role web --actions consume",
        "topics truncate t",
        "legal-holds place h --topic t --reason why",
        "legal-holds release h",
        "topics restore t --to copy",
        "topics delete t",
        "topics undelete t",
        "topics set-retention t --time 0 --size 0",
    ] {
        server.run(command);
    }
    for round in 1..4 {
        server.publish("t", 10 * round..10 * round + 10, 100).await;
        eventually("they are hidden", async || server.admin().stats("t").await.unwrap().storage_size == 0).await;
    }
    server.crash_and_restart().await;
    let records = server.json("audit list --scope public/default/t");
    let mut actions = column(&records, "action");
    // The hour may have changed in between.
    actions.dedup();
    let expected = "grant_changed messages_deleted hold_placed hold_released topic_restored topic_deleted topic_undeleted \
                    policy_changed messages_deleted";
    assert_eq!(actions.join(" "), expected);
    let merged = &records.as_array().unwrap()[8..];
    assert!(
        merged.len() <= 2 && merged.iter().map(|it| it["messages"].as_u64().unwrap()).sum::<u64>() == 30,
        "{records}"
    );
    for filter in ["--role nobody", "--to 1h", "--scope public/default/t2"] {
        assert_eq!(server.json(&format!("audit list {filter}")), serde_json::json!([]));
    }
    server.subscribe("copy", "s").await.unsubscribe().await.unwrap();
    let last =
        server.json("audit list --since 1h --scope public/default/copy").as_array().unwrap().last().cloned().unwrap();
    assert_eq!((&last["action"], &last["messages"]), (&"subscription_deleted".into(), &10.into()));
    assert!(server.run("audit verify").contains("are intact"));
    assert!(server.run("audit get-retention").contains("365d"));
    for command in
        ["topics truncate __geminga/system/audit", "namespaces set-retention __geminga/system --time 0 --size 0"]
    {
        assert_refused(&server, command, &["__geminga"]);
    }
    server.run("topics recover __geminga/system/audit --accept-loss");
}

#[tokio::test]
async fn an_export_keeps_text_as_text_and_shows_any_change() {
    let server = Server::standalone("").await;
    let (admin, reason) = (server.admin(), "said \"no\",\nand left");
    admin.legal_holds().place("h", HoldScope::Tenant("public".into()), reason).await.unwrap();
    for command in [
        "tenants create =cmd",
        "namespaces create =cmd/x",
        "namespaces set-message-ttl =cmd/x --messageTTL 1h",
        KEEP_ALL,
    ] {
        server.run(command);
    }
    let csv = server.run("audit list --format csv");
    let rows: Vec<_> = csv::Reader::from_reader(csv.as_bytes()).into_records().map(Result::unwrap).collect();
    assert!(
        rows.iter().any(|row| row[5] == format!("h: {reason}")) && rows.iter().any(|row| &row[3] == "'=cmd/x"),
        "{csv}"
    );
    assert!(!rows.iter().flatten().any(|cell| cell.starts_with('=')), "{csv}");

    let (lines, file) = (server.run("audit list --format jsonl"), server.data().join("export"));
    std::fs::write(&file, format!("\u{feff}{}", lines.replace('\n', "\r\n"))).unwrap();
    server.run("audit verify --file data/export");
    let without_one = Vec::from_iter(lines.lines().filter(|line| !line.contains("hold_placed"))).join("\n");
    for (text, fault) in
        [(lines.replace("and left", "and went"), "record 2 was changed"), (without_one, "record 2 is missing")]
    {
        std::fs::write(&file, text).unwrap();
        let output = server.try_run("audit verify --file data/export");
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stdout).contains(fault), "{output:?}");
    }
}

#[tokio::test]
async fn verify_finds_a_record_that_was_changed_on_the_disk() {
    let mut server = Server::standalone("").await;
    server.run("legal-holds place h --tenant public --reason incriminating");
    server.run("audit verify");
    server.stop().await;
    for file in files_under(&server.data().join("bookie")) {
        let mut bytes = std::fs::read(&file).unwrap();
        let is_segment = file.extension().is_some_and(|end| end == "segment");
        if let Some(at) = bytes.windows(13).position(|at| at == b"incriminating").filter(|_| is_segment) {
            bytes[at] = b'I';
            std::fs::write(&file, bytes).unwrap();
        }
    }
    server.start_again().await;
    assert!(!server.try_run("audit verify").status.success());
}
