//! `geminga import`, from one Geminga into another.

use std::process::{Command, Output};

use geminga_client::Start;
use geminga_test_support::harness::{BINARY, Server, scratch};
use serde_json::{Value, json};

use crate::input::assert_refused;

const SHOP: &str = "/admin/v2/namespaces/acme/shop";
const ORDERS: &str = "/admin/v2/persistent/acme/shop/orders";
const EVENTS: &str = "/admin/v2/persistent/acme/shop/events";
const SCHEMAS: &str = "/admin/v2/schemas/acme/shop/orders";

async fn write(server: &Server, method: &str, path: &str, body: Value) {
    let (status, answer) = server.http(method, path, &body.to_string()).await;
    assert_eq!(status, 200, "{method} {path}: {answer}");
}

async fn read(server: &Server, path: &str) -> Value {
    let (status, answer) = server.http("GET", path, "").await;
    assert_eq!(status, 200, "{path}: {answer}");
    serde_json::from_str(&answer).unwrap_or_default()
}

/// No two of these are compatible.
async fn add_schema(server: &Server, field_type: &str) {
    let record = json!({"type": "record", "name": "Order", "fields": [{"name": "id", "type": field_type}]});
    write(server, "POST", &format!("{SCHEMAS}/schema"), json!({"type": "AVRO", "schema": record.to_string()})).await;
}

async fn schemas(server: &Server) -> Vec<(u64, String)> {
    let versions = serde_json::from_value::<Vec<Value>>(
        read(server, &format!("{SCHEMAS}/schemas")).await["getSchemaResponses"].take(),
    );
    versions.unwrap().iter().map(|one| (one["version"].as_u64().unwrap(), one["data"].to_string())).collect()
}

/// Its policies would refuse its own schemas and subscriptions, if they were copied first.
async fn shop() -> Server {
    let source = Server::standalone("--cluster-name old").await;
    for command in [
        "clusters create west --url http://west.invalid:8080",
        "tenants create acme --admin-roles ops",
        "namespaces create acme/shop",
        "namespaces create acme/lab",
        "topics create-partitioned-topic acme/shop/orders --partitions 2",
        "topics create acme/shop/events",
        "topics create acme/shop/__change_events",
        "topics create-subscription acme/shop/orders -s billing",
        "topics create-subscription acme/shop/orders-partition-1 -s sample",
        "topics create-subscription acme/shop/events -s audit/eu",
        "namespaces set-schema-compatibility-strategy acme/shop --compatibility ALWAYS_COMPATIBLE",
    ] {
        source.run(command);
    }
    add_schema(&source, "int").await;
    add_schema(&source, "string").await;
    for command in [
        "namespaces set-schema-compatibility-strategy acme/shop --compatibility ALWAYS_INCOMPATIBLE",
        "namespaces set-auto-topic-creation acme/shop --disable",
        "namespaces set-retention acme/shop --time 7d --size 10G",
        "namespaces set-backlog-quota acme/shop --limit 2G --policy producer_exception",
        "namespaces set-message-ttl acme/shop --messageTTL 1h",
        "namespaces set-subscription-expiration-time acme/shop --time 7d",
        "namespaces set-rollover acme/shop --segment-size 64M",
        "namespaces set-properties acme/shop --properties team=web",
        "namespaces grant-permission acme/shop --role web --actions consume",
        "topics grant-permission acme/shop/orders --role till --actions produce",
        "topics set-message-ttl acme/shop/orders --messageTTL 10m",
        "topics set-retention acme/shop/events --time 30d --size -1 --hard",
    ] {
        source.run(command);
    }
    write(&source, "POST", &format!("{SHOP}/maxSubscriptionsPerTopic"), json!(1)).await;
    write(&source, "PUT", &format!("{ORDERS}/properties"), json!({"owner": "ada"})).await;
    source.publish("acme/shop/events", 0..3, 100).await;
    source
}

fn import(source: &Server, target: &Server, flags: &str) -> Value {
    target.json(&format!("import --from-admin {} {flags}", source.admin_url()))
}

/// Each as `kind subject name`.
fn items(report: &Value, outcome: &str) -> Vec<String> {
    let chosen = report["items"].as_array().unwrap().iter().filter(|item| item["outcome"] == outcome);
    let words = |item: &Value| ["kind", "subject", "name"].map(|field| item[field].as_str().unwrap().to_owned());
    chosen.map(|item| words(item).join(" ").replace("persistent://acme/shop/", "").trim().into()).collect()
}

#[track_caller]
fn assert_lists(report: &Value, outcome: &str, starts: &[&str]) {
    let listed = items(report, outcome);
    for start in starts {
        assert!(listed.iter().any(|item| item.starts_with(start)), "{start} is not among {listed:#?}");
    }
}

#[tokio::test]
async fn an_import_copies_what_it_can_and_lists_the_rest() {
    let (source, target) = (shop().await, Server::standalone("").await);
    write(&source, "POST", &format!("{SHOP}/maxSubscriptionsPerTopic"), json!(2)).await;
    let _reader = source.client().await.reader("acme/shop/events").start(Start::Earliest).create().await.unwrap();
    write(&source, "POST", &format!("{SHOP}/maxSubscriptionsPerTopic"), json!(1)).await;

    let preview = import(&source, &target, "--dry-run");
    assert_eq!(target.admin().tenants().await.unwrap(), ["public"]);
    let report = import(&source, &target, "");
    assert_eq!((&preview["dry_run"], &preview["items"]), (&json!(true), &report["items"]));

    let tenant = target.admin().tenant("acme").await.unwrap();
    assert_eq!((tenant.admin_roles, tenant.allowed_clusters), (vec!["ops".into()], vec!["standalone".into()]));
    for (base, routes) in [
        (SHOP, "retention backlogQuotaMap messageTTL autoTopicCreation schemaCompatibilityStrategy"),
        (SHOP, "maxSubscriptionsPerTopic properties permissions"),
        (ORDERS, "partitions messageTTL schemaCompatibilityStrategy properties permissions"),
        (EVENTS, "partitions retention"),
    ] {
        for path in routes.split(' ').map(|route| format!("{base}/{route}")) {
            assert_eq!(read(&target, &path).await, read(&source, &path).await, "{path}");
        }
    }
    assert_eq!(schemas(&target).await, schemas(&source).await);
    for (topic, names) in
        [("orders-partition-0", "billing"), ("orders-partition-1", "billing sample"), ("events", "audit/eu")]
    {
        assert_eq!(target.admin().subscriptions(&format!("acme/shop/{topic}")).await.unwrap().join(" "), names);
    }
    assert_eq!(items(&report, "left_out"), ["topic __change_events"]);
    let left = [
        "cluster  west",
        "cluster acme west",
        "messages events",
        "position events audit/eu",
        "policy acme/shop rollover",
        "policy acme/shop subscriptionExpirationTime",
        "policy events hard retention",
    ];
    assert_lists(&report, "not_carried", &left);
    assert_eq!(read(&target, &format!("{SHOP}/subscriptionExpirationTime")).await, Value::Null);

    let again = import(&source, &target, "");
    assert_eq!((items(&again, "created"), items(&again, "updated")), (vec![], vec![]));
    assert_eq!(items(&again, "not_carried"), items(&report, "not_carried"));
    let last = import(&source, &target, "--with-idle-policies");
    assert_eq!(items(&last, "created"), ["policy acme/shop subscriptionExpirationTime"]);
    let words = target.run(&format!("import --from-admin {}", source.admin_url()));
    assert!(
        words.contains("Because they are copied only --with-messages:") && words.contains("Created: 0."),
        "{words}"
    );
}

#[tokio::test]
async fn a_second_import_brings_the_target_up_to_date_and_removes_nothing() {
    let (source, target) = (shop().await, Server::standalone("").await);
    import(&source, &target, "--namespace acme/shop");
    assert_eq!(target.admin().namespaces("acme").await.unwrap(), ["acme/shop"]);
    target.run("clusters create west --url http://west.invalid:8080");
    target.run("tenants update acme --admin-roles local");
    target.publish("acme/shop/orders-partition-0", 0..2, 100).await;

    write(&source, "POST", &format!("{SHOP}/maxSubscriptionsPerTopic"), json!(0)).await;
    write(&target, "POST", &format!("{SHOP}/maxSubscriptionsPerTopic"), json!(0)).await;
    source.run("topics set-schema-compatibility-strategy acme/shop/orders --compatibility ALWAYS_COMPATIBLE");
    add_schema(&source, "boolean").await;
    write(&source, "DELETE", &format!("{ORDERS}/schemaCompatibilityStrategy"), Value::Null).await;
    for command in [
        "topics update-partitioned-topic acme/shop/orders --partitions 3",
        "topics create-subscription acme/shop/orders -s late",
        "namespaces grant-permission acme/shop --role web --actions produce,consume",
        // The new retention clashes with the old quota.
        "namespaces set-backlog-quota acme/shop --limit 100M --policy producer_exception",
        "namespaces set-retention acme/shop --time 7d --size 1G",
    ] {
        source.run(command);
    }
    let report = import(&source, &target, "--tenant acme");

    let updated = ["tenant acme", "topic orders", "permission acme/shop web", "policy acme/shop retention"];
    assert_lists(&report, "updated", &updated);
    assert_lists(&report, "created", &["namespace acme/lab", "schema orders version 2", "subscription orders late"]);
    let tenant = read(&target, "/admin/v2/tenants/acme").await;
    assert_eq!(tenant, json!({"adminRoles": ["local", "ops"], "allowedClusters": ["standalone", "west"]}));
    assert_eq!(read(&target, &format!("{SHOP}/retention")).await["retentionSizeInMB"], 1024);
    assert_eq!(schemas(&target).await, schemas(&source).await);
    assert_eq!(read(&target, &format!("{ORDERS}/schemaCompatibilityStrategy")).await, Value::Null);
    let stats = target.admin().partitioned_stats("acme/shop/orders").await.unwrap();
    assert_eq!((stats.partitions.len(), stats.total.subscriptions["late"].backlog_messages), (3, 2));
}

#[tokio::test]
async fn what_clashes_or_fails_is_listed_and_the_rest_is_copied() {
    let (source, target) = (shop().await, Server::standalone("").await);
    for command in
        ["tenants create acme", "namespaces create acme/shop", "topics create-partitioned-topic acme/shop/events -p 2"]
    {
        target.run(command);
    }
    add_schema(&target, "boolean").await;

    let flags = "--namespace acme/missing,acme/shop --json";
    let output = target.try_run(&format!("import --from-admin {} {flags}", source.admin_url()));
    assert_eq!(output.status.code(), Some(1));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(items(&report, "failed"), ["namespace acme/missing"]);
    assert_lists(&report, "not_carried", &["topic events", "schema orders version 0", "schema orders version 1"]);
    assert_lists(&report, "created", &["subscription orders billing", "policy acme/shop retention"]);
    assert_eq!(schemas(&target).await.len(), 1);

    assert_refused(&target, "import --from-admin pulsar://nowhere", &["--from-admin"]);
    assert_refused(&target, &format!("import --from-admin http://{}:1", source.host), &["source", "cannot reach"]);
    let elsewhere = format!("import --from-admin {} --admin-url {}/other", source.admin_url(), target.admin_url());
    assert_refused(&target, &elsewhere, &["names no Geminga"]);
}

#[tokio::test]
async fn the_source_has_credentials_of_its_own() {
    let (target, keys) = (Server::standalone("").await, scratch());
    let [key, token_file] = ["secret.key", "root.token"].map(|name| keys.path().join(name).display().to_string());
    target.run(&format!("tokens create-secret-key --output {key}"));
    let token = target.run(&format!("tokens create --secret-key {key} --subject root"));
    std::fs::write(&token_file, &token).unwrap();
    let source = Server::standalone(&format!("--token-secret-key {key} --superuser root")).await;
    source.run(&format!("tenants create acme --token-file {token_file}"));

    let run = |flags: &str, variable: &str| -> Output {
        let line = format!("import --admin-url {} {flags}", target.admin_url());
        let output = Command::new(&*BINARY).args(line.split(' ')).env(variable, token.trim()).output().unwrap();
        assert!(!String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).contains(token.trim()));
        output
    };
    let plain = format!("--from-admin {}", source.admin_url());
    let refusal = String::from_utf8(run(&plain, "GEMINGA_TOKEN").stderr).unwrap();
    assert!(refusal.contains("the source answers 401"), "{refusal}");
    assert!(run(&format!("{plain} --dry-run"), "GEMINGA_FROM_TOKEN").status.success());
    let authority = source.data().join("certs/ca.pem");
    let encrypted = format!("{} --from-tls-ca {}", plain.replace("http:", "https:"), authority.display());
    let output = run(&format!("{encrypted} --from-token-file {token_file}"), "UNREAD");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(target.admin().tenants().await.unwrap(), ["acme", "public"]);
}
