//! Seeded damage to frames and requests. Each gets a reply that says what is wrong, or is a valid one after all.

use tokio::io::AsyncWriteExt;

use super::*;
use crate::fuzz::seeds;

/// One of its values is replaced or taken out, and its text may be damaged too.
fn damaged(random: &mut fastrand::Rng, sound: &Value) -> String {
    let odd = [
        json!(null),
        json!(-1),
        json!(1e300),
        json!(u64::MAX),
        json!(true),
        json!(""),
        json!("=é\0"),
        json!("AAAA"),
        json!("CP//////////ARD//////////wE="),
        json!("CAEQASD/////BzD/////Bw=="),
        json!([[]]),
        json!({"a": null}),
        json!("9".repeat(5000)),
        json!("{\"type\":\"AVRO\",\"schema\":\"e30=\"}"),
    ];
    let (mut whole, replacement) = (sound.clone(), random.choice(odd).unwrap());
    let mut place = &mut whole;
    while place.is_object() || place.is_array() {
        place = match place {
            Value::Object(fields) => random.choice(fields.values_mut()).unwrap(),
            other => &mut other[0],
        };
        if random.u8(..4) == 0 {
            break;
        }
    }
    *place = replacement;
    let mut letters = Vec::from_iter(whole.to_string().chars());
    let at = random.usize(..letters.len());
    match random.u8(..6) {
        0 => letters.truncate(at),
        1 => letters[at] = random.choice("{}[]\",:\\é0".chars().collect::<Vec<_>>()).unwrap(),
        2 => drop(letters.splice(at..at, ['['; 1000])),
        _ => {}
    }
    letters.into_iter().collect()
}

#[tokio::test]
async fn a_producer_answers_every_frame_and_stores_just_those_that_it_accepts() {
    let server = Server::standalone("").await;
    server.subscribe("t", "s").await;
    let (mut producer, mut accepted) = (WebSocket::open(&server, "producer", "").await, 0);
    let frame = json!({"payload": "aGk=", "key": "k", "properties": {"a": "b"}, "context": "c", "deliverAt": 1,
        "deliverAfterMs": 0, "eventTime": "2030-01-02T03:04:05Z", "replicationClusters": ["x"]});
    let request = json!({"producerName": "p", "schemaVersion": -1, "valueSchema": "", "keySchema": "", "messages": [
        {"payload": "hi", "key": "k", "properties": {"a": "b"}, "eventTime": 1, "sequenceId": 1, "deliverAfterMs": 1}]});
    for mut random in seeds(400).map(fastrand::Rng::with_seed) {
        let text = damaged(&mut random, &frame);
        producer.0.send(Message::text(&text)).await.unwrap();
        let reply = producer.receive().await;
        accepted += u64::from(reply["result"] == "ok");
        assert!(
            reply["result"] == "ok" || reply["errorMsg"].as_str().is_some_and(|it| it.len() > 10),
            "{text}: {reply}"
        );

        let text = damaged(&mut random, &request);
        let (status, answer) = server.http("POST", &format!("/topics/{TOPIC}"), &text).await;
        accepted += answer.matches("\"errorCode\":0").count() as u64;
        assert!(status < 500 && answer.len() > 10, "{text}: {status} {answer}");
    }
    assert!(accepted > 20);
    assert_eq!(backlog(&server).await, accepted);
}

#[tokio::test]
async fn a_consumer_is_told_why_it_is_closed_and_no_damaged_frame_acknowledges_anything() {
    let server = Server::standalone("").await;
    server.subscribe("t", "s").await;
    server.publish("t", 0..3, 12).await;
    let frame = json!({"type": "negativeAcknowledge", "messageId": "CAEQAQ==", "permitMessages": 1});
    for mut random in seeds(150).map(fastrand::Rng::with_seed) {
        let mut consumer = WebSocket::open(&server, "consumer", "/s?subscriptionType=Shared&pullMode=true").await;
        if random.u8(..3) > 0 {
            consumer.0.send(Message::text(damaged(&mut random, &frame))).await.unwrap();
        } else {
            // A whole frame of the WebSocket protocol itself, with any first byte.
            let (first, length) = (random.u8(..) | 0x80, random.u8(..100));
            let mut bytes = vec![0; 6 + usize::from(length)];
            random.fill(&mut bytes);
            bytes[..2].copy_from_slice(&[if first == 0x88 { 0x81 } else { first }, length | 0x80]);
            consumer.0.get_mut().write_all(&bytes).await.unwrap();
        }
        consumer.send(json!({"type": "isEndOfTopic"})).await;
        match consumer.hear().await {
            Ok(answer) => assert_eq!(answer, json!({"endOfTopic": false})),
            Err((code, reason)) => assert!([1002, 1003, 1007].contains(&code) && reason.len() > 10, "{code} {reason}"),
        }
    }
    assert_eq!(backlog(&server).await, 3);
}
