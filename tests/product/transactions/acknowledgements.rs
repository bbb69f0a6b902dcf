use futures_util::StreamExt;

use super::*;

#[tokio::test]
async fn an_abort_gives_back_only_its_own_part_of_a_batch() {
    let server = server().await;
    let client = server.client().await;
    let (producer, mut consumer) = (producer(&client, "t").await, shared(&client, "t").await);
    let batch = client.transaction().begin().await.unwrap();
    let queued = futures_util::future::join_all((0..5).map(|number| batch.send(&producer, numbered(number, 0)))).await;
    assert!(queued.iter().all(Result::is_ok));
    batch.commit().await.unwrap();
    let ids =
        Vec::from_iter(soon((&mut consumer).take(5).collect::<Vec<_>>()).await.into_iter().map(|it| it.unwrap().id()));
    assert_eq!(ids[4].batch_index(), Some(4));
    let acknowledging = async |consumer: &Consumer, ids: &[geminga_client::MessageId]| {
        let transaction = client.transaction().begin().await.unwrap();
        ids.iter().for_each(|id| transaction.ack(consumer, *id).unwrap());
        transaction.hand_over().await
    };
    let (first, second) =
        (acknowledging(&consumer, &ids[..2]).await.unwrap(), acknowledging(&consumer, &ids[2..]).await.unwrap());
    client.abort_transaction(second).await.unwrap();
    client.commit_transaction(first).await.unwrap();
    assert_eq!(numbers(&mut consumer, 3).await, [2, 3, 4]);
    client.commit_transaction(acknowledging(&consumer, &ids[2..]).await.unwrap()).await.unwrap();
    assert_eq!(backlog(&server, "t").await, (0, 0));
    assert_eq!(acknowledging(&consumer, &ids[..1]).await.unwrap_err().kind(), ErrorKind::TransactionAborted);
}

#[tokio::test]
async fn work_that_timed_out_is_done_again_once() {
    for crashes in [false, true] {
        let mut server = server().await;
        let client = server.client().await;
        let (output, mut consumer) = (producer(&client, "out").await, shared(&client, "in").await);
        server.publish("in", 0..1, 0).await;
        let transaction = client.transaction().timeout(Duration::from_secs(5)).begin().await.unwrap();
        let input = next(&mut consumer).await;
        transaction.ack(&consumer, input.id()).unwrap();
        send(&transaction, &output, 1..2, 0).await;
        let abandoned = transaction.hand_over().await.unwrap();
        consumer.close().await.unwrap();
        if crashes {
            server.crash_and_restart().await;
        }
        let mut consumer = shared(&client, "in").await;
        let again = next(&mut consumer).await;
        let work = async |transaction: &Transaction| {
            transaction.ack(&consumer, again.id())?;
            transaction.send(&output, numbered(2, 0)).await
        };
        client.transact(work).await.unwrap();
        assert_eq!(client.commit_transaction(abandoned).await.unwrap_err().kind(), ErrorKind::TransactionAborted);
        eventually("the output is readable", async || server.readable("out").await == [2]).await;
        assert_eq!(backlog(&server, "in").await, (0, 0));
    }
}

#[tokio::test]
async fn acknowledgements_outlast_an_unload() {
    let server = server().await;
    let client = server.client().await;
    let mut consumer = shared(&client, "t").await;
    server.publish("t", 0..1, 0).await;
    let transaction = client.transaction().begin().await.unwrap();
    let input = next(&mut consumer).await;
    transaction.ack(&consumer, input.id()).unwrap();
    let id = transaction.hand_over().await.unwrap();
    server.admin().unload_topic("t").await.unwrap();
    server.publish("t", 1..2, 0).await;
    assert_eq!(numbers(&mut consumer, 1).await, [1]);
    client.commit_transaction(id).await.unwrap();
    assert_eq!(backlog(&server, "t").await, (1, 1));
}

#[tokio::test]
async fn each_input_is_transformed_once_while_the_server_crashes() {
    let mut server = server().await;
    ["in", "out"]
        .iter()
        .for_each(|name| drop(server.run(&format!("topics create-partitioned-topic {name} --partitions 3"))));
    let client = server.client().await;
    let (mut inputs, mut outputs) = (shared(&client, "in").await, shared(&client, "out").await);
    let output = producer(&client, "out").await;
    server.publish("in", 0..600, 0).await;
    let job = tokio::spawn(async move {
        while let Some(Ok(input)) = inputs.next().await {
            let work = async |transaction: &Transaction| {
                transaction.ack(&inputs, input.id())?;
                transaction.send(&output, input.payload().clone()).await
            };
            let _ = client.transaction().timeout(Duration::from_secs(3)).run(work).await;
        }
    });
    let mut seen = std::collections::BTreeSet::new();
    for goal in [100, 200, 300, 400, 600] {
        while seen.len() < goal {
            seen.insert(number_of(&next(&mut outputs).await));
        }
        server.crash_and_restart().await;
    }
    job.abort();
    let mut all = Vec::new();
    for index in 0..3 {
        all.extend(server.readable(&format!("out-partition-{index}")).await);
    }
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..600));
}
