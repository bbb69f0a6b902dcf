//! Calls between nodes have odd arguments, and their frames are damaged in both directions. No end may panic or hang.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use geminga_bookie::records::{Ensemble, SegmentRecord, SegmentState, segment_key};
use geminga_bookie::store::Append;
use geminga_bookie::{BookieClient, BookieProtocol, Entry, Fence, Origin, ReadRange, SegmentKey};
use geminga_metadata::{Engine, Metadata, MetadataProtocol, Operation, Txn};
use geminga_wire::clock::SystemClock;
use geminga_wire::cluster::{FRAME_BYTES_MAX, Protocol, RpcClient, Service, serve};
use geminga_wire::transport::{Dialer, ReadHalf, Stream, WriteHalf};
use geminga_wire::{FrameReader, Task};
use tokio::io::AsyncWriteExt;

use super::choices::Choices;
use crate::world::{Port, simulate, start_bookie, stream_of};

const KEY: SegmentKey = SegmentKey { log: 1, segment: 2 };

/// Decides the damage to the next request, and to the next response. Empty means none.
type Plans = Arc<[Mutex<Vec<u8>>; 2]>;

struct DamagingDialer(Port, Plans);

async fn relay(from: ReadHalf, mut to: WriteHalf, plan: &Mutex<Vec<u8>>) -> Option<()> {
    let mut frames = FrameReader::new(from, FRAME_BYTES_MAX);
    loop {
        let (mut frame, plan) = (frames.next().await.ok()?.to_vec(), std::mem::take(&mut *plan.lock().unwrap()));
        if !plan.is_empty() {
            Choices::new(&plan).garble(&mut frame);
        }
        to.write_all(&[&(frame.len() as u32).to_be_bytes()[..], &frame].concat()).await.ok()?;
    }
}

impl Dialer for DamagingDialer {
    fn dial<'a>(&'a self, _: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        let ((near, far), server, plans) = (tokio::io::duplex(1 << 20), stream_of(self.0.connect()), self.1.clone());
        let client = stream_of(far);
        tokio::spawn(async move {
            tokio::select! {
                _ = relay(client.read, server.write, &plans[0]) => {}
                _ = relay(server.read, client.write, &plans[1]) => {}
            }
        });
        Box::pin(async { Ok(stream_of(near)) })
    }
}

fn reach<P: Protocol>(service: Arc<dyn Service<P>>, plans: &Plans) -> (Task, Arc<RpcClient<P>>) {
    let (port, listener) = Port::open();
    (Task::spawn(serve(listener, service)), Arc::new(RpcClient::new(Arc::new(DamagingDialer(port, plans.clone())), "")))
}

async fn call_bookie(bookie: &BookieClient, choose: &mut Choices<'_>) {
    let key = if choose.one_in(10) { SegmentKey { log: choose.number(), segment: choose.number() } } else { KEY };
    let (first, last, bytes_max) = (choose.number(), choose.number(), choose.number() as u32);
    let range = ReadRange { first, last, bytes_max, heads_only: choose.one_in(2) };
    let origin = choose.pick(&[Origin::Writer, Origin::Recovery, Origin::Repair]);
    match choose.below(16) {
        0 | 1 => drop(bookie.create(key, Origin::Writer).await),
        2..=5 => drop(bookie.read(key, range, choose.one_in(8)).await),
        6 => drop(bookie.verify(key, range).await),
        7 => drop(bookie.trim(key, Fence { first_live: first, ..Fence::default() }).await),
        8 => drop((bookie.adopted(vec![key]).await, bookie.status().await, bookie.usage().await)),
        9 if choose.one_in(4) => drop((bookie.discard(key).await, bookie.delete(key).await)),
        _ => {
            let entry = |_| {
                let (id, head, body) = (choose.number(), choose.bytes(2), vec![7; choose.pick(&[0, 9, 9, 40_000])]);
                let sound = Entry::new(id, head.into(), body.into());
                Entry { sum: sound.sum ^ u32::from(choose.one_in(8)), ..sound }
            };
            let entries = (0..bytes_max % 4).map(entry).collect();
            drop(bookie.append(Append { key, entries, committed: last, origin }).await);
        }
    }
}

async fn call_metadata(metadata: &Metadata, choose: &mut Choices<'_>) {
    let (key, number) = (choose.pick(&["", "/", "/a", "/a/b", "\u{10ffff}"]).to_owned(), choose.number());
    match choose.below(8) {
        0 => drop(metadata.get(&key).await),
        1 => drop(metadata.list(&key, choose.pick(&["", "/a", "z"]), number as u32).await),
        2 => drop(metadata.watch(&key, number).next().await),
        3 => drop(metadata.grant(Duration::from_millis(number)).await),
        4 => drop((metadata.renew(number).await, metadata.revoke(number).await)),
        _ => {
            let put =
                Operation::Put { key: key.clone(), value: choose.bytes(3), lease: choose.one_in(4).then_some(number) };
            let operation = choose.pick(&[put, Operation::DeletePrefix { prefix: key.clone() }]);
            let txn = if choose.one_in(3) { Txn::default().guard(key, number) } else { Txn::default() };
            drop(metadata.commit(txn.with(operation)).await);
        }
    }
}

pub fn run(input: &[u8]) {
    let choose = &mut Choices::new(input);
    simulate(async {
        // The bookie has a store of its own, so that nothing deletes its records.
        let (own, plans) = (Metadata::served_by(Arc::new(Engine::in_memory())), Plans::default());
        let ensembles = vec![Ensemble { first_entry: 0, bookies: vec!["b".into()] }];
        let record = SegmentRecord { state: SegmentState::Open.into(), ensembles, ..SegmentRecord::default() };
        own.commit(Txn::default().put(segment_key(KEY), &record)).await.unwrap();
        let (_server, bookie) = reach::<BookieProtocol>(start_bookie(&own, Arc::new(SystemClock)).await, &plans);
        let (_server, store) = reach::<MetadataProtocol>(Arc::new(Engine::in_memory()), &plans);
        let (bookie, metadata) = (BookieClient::new("b", bookie), Metadata::served_by(store));
        bookie.create(KEY, Origin::Writer).await.unwrap();

        while !choose.is_empty() {
            for plan in plans.iter() {
                *plan.lock().unwrap() =
                    if choose.one_in(4) { (0..6).map(|_| choose.byte()).collect() } else { Vec::new() };
            }
            let is_for_bookie = !choose.one_in(3);
            let call = async {
                if is_for_bookie { call_bookie(&bookie, choose).await } else { call_metadata(&metadata, choose).await }
            };
            // A call whose number was damaged gets no answer.
            let _ = tokio::time::timeout(Duration::from_millis(500), call).await;
        }
        plans.iter().for_each(|plan| plan.lock().unwrap().clear());
        assert!(!bookie.status().await.expect("the bookie still answers").has_failed);
        metadata.commit(Txn::default().put("/last", &())).await.expect("the store still works");
    });
}
