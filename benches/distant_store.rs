//! One subscription reads a backlog from an S3 store that is 50 ms away: `cargo bench --bench distant_store`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::header::{CONTENT_RANGE, ETAG, LAST_MODIFIED, RANGE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::ListenerExt;
use bytes::Bytes;
use geminga_test_support::cost::verdict;
use geminga_test_support::harness::{MIB, Server, eventually, own_host, scratch, segments_under};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::time::sleep;

const MESSAGES: u64 = 4 << 20;
const DISTANCE: Duration = Duration::from_millis(50);
/// About what S3 gives one connection.
const READ_BYTES_PER_SECOND: f64 = (80 << 20) as f64;
const TARGET_MIB_PER_SECOND: f64 = 300.0;
const READS: usize = 3;

/// Only once the backlog is offloaded, which saves time.
static IS_DISTANT: AtomicBool = AtomicBool::new(false);

type Objects = State<Arc<Mutex<BTreeMap<String, Bytes>>>>;

async fn put_object(objects: Objects, Path(name): Path<String>, content: Bytes) -> impl IntoResponse {
    objects.lock().insert(name, content);
    [(ETAG, "\"1\"")]
}

async fn get_object(objects: Objects, Path(name): Path<String>, headers: HeaderMap) -> Response {
    let Some(content) = objects.lock().get(&name).cloned() else { return StatusCode::NOT_FOUND.into_response() };
    let (first, last) = headers[RANGE].to_str().unwrap().trim_start_matches("bytes=").split_once('-').unwrap();
    let (first, last) = (first.parse::<usize>().unwrap(), last.parse::<usize>().unwrap().min(content.len() - 1));
    if IS_DISTANT.load(Ordering::Relaxed) {
        sleep(DISTANCE + Duration::from_secs_f64((last - first) as f64 / READ_BYTES_PER_SECOND)).await;
    }
    let range = format!("bytes {first}-{last}/{}", content.len());
    let headers = [(CONTENT_RANGE, &*range), (ETAG, "\"1\""), (LAST_MODIFIED, "Thu, 01 Jan 2026 00:00:00 GMT")];
    (StatusCode::PARTIAL_CONTENT, headers, content.slice(first..=last)).into_response()
}

async fn delete_object(objects: Objects, Path(name): Path<String>) -> StatusCode {
    objects.lock().remove(&name);
    StatusCode::NO_CONTENT
}

async fn list(objects: Objects, Query(query): Query<BTreeMap<String, String>>) -> String {
    let (objects, prefix) = (objects.lock(), &query["prefix"]);
    let row = |(name, content): (&String, &Bytes)| {
        Some(match name.strip_prefix(prefix)?.split_once('/') {
            Some((folder, _)) => format!("<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>"),
            None => format!(
                "<Contents><Key>{name}</Key><Size>{}</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>",
                content.len()
            ),
        })
    };
    format!(
        "<ListBucketResult>{}</ListBucketResult>",
        String::from_iter(BTreeSet::from_iter(objects.iter().filter_map(row)))
    )
}

/// Serves the bucket `cold` from memory, and returns its endpoint.
async fn start_store(host: &str) -> String {
    let listener = TcpListener::bind((host, 0)).await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let routes = Router::new()
        .route("/cold", get(list))
        .route("/cold/{*name}", get(get_object).put(put_object).delete(delete_object))
        .layer(DefaultBodyLimit::disable())
        .with_state(Arc::default());
    tokio::spawn(axum::serve(listener.tap_io(|socket| socket.set_nodelay(true).unwrap()), routes).into_future());
    endpoint
}

// The commands block this thread, and the store runs on the runtime's.
#[tokio::main]
async fn main() {
    let host = own_host();
    // Without signatures, no cloud is asked for credentials.
    let variables = [
        ("AWS_ENDPOINT", start_store(&host).await),
        ("AWS_ALLOW_HTTP", "true".into()),
        ("AWS_SKIP_SIGNATURE", "true".into()),
        ("NO_PROXY", host),
    ];
    let mut server = Server::start_in(scratch(), "standalone --offload-url s3://cold", &variables).await;
    server.run("namespaces set-retention public/default --time -1 --size -1");
    server.run(&format!("perf produce t -n {MESSAGES} -d 10m --quiet"));
    server.run("topics set-offload-deletion-lag t --lag 0");
    server.run("topics offload t --size-threshold 0");
    eventually("the bookie has dropped it", async || segments_under(&server.data()).is_empty()).await;

    IS_DISTANT.store(true, Ordering::Relaxed);
    let (mut rates, mut peak) = (Vec::new(), 0);
    for read in 0..READS {
        server.stop_and_restart().await;
        let received = &server.json(&format!("perf consume t -s {read} --idle 3s -d 10m --quiet"))["received"];
        assert_eq!(received["messages"], MESSAGES);
        rates.push(received["messagesPerSecond"].as_f64().unwrap() / 1024.0);
        peak = peak.max(server.peak_resident_bytes() / MIB);
    }
    rates.sort_by(f64::total_cmp);
    let rate = rates[READS / 2];
    let verdict = verdict(rate >= TARGET_MIB_PER_SECOND);
    println!("{verdict} a cold read from 50 ms away: {rate:.0} MiB/s in {peak} MiB; at least {TARGET_MIB_PER_SECOND}");
}
