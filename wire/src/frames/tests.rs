use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

use super::*;

#[tokio::test]
async fn frames_survive_any_split_of_the_stream() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let frames: Vec<Vec<u8>> = (0..50).map(|n| vec![n; random.usize(..1 << 18) >> random.u32(..18)]).collect();
        let (mut near, far) = tokio::io::duplex(random.usize(100..100_000));
        let sent = frames.clone();
        tokio::spawn(async move {
            for frame in sent {
                near.write_u32(frame.len() as u32).await.unwrap();
                near.write_all(&frame).await.unwrap();
            }
        });
        let mut reader = FrameReader::new(Box::new(far), 1 << 18);
        let shares = FrameShares::of(1 << random.u32(10..26));
        if seed % 2 == 0 {
            reader = reader.within(&shares);
        }
        for frame in frames {
            assert_eq!(reader.next().await.unwrap(), frame);
        }
        assert!(matches!(reader.next().await, Err(FrameError::Closed)));
    }
}

/// A connection on which `sent` bytes of a frame of `size` have come, and its far end.
async fn half_sent(shares: &FrameShares, size: usize, sent: usize) -> (FrameReader, tokio::io::DuplexStream) {
    let (mut near, far) = tokio::io::duplex(4 << 20);
    near.write_u32(size as u32).await.unwrap();
    near.write_all(&vec![0; sent]).await.unwrap();
    (FrameReader::new(Box::new(far), 1 << 20).within(shares), near)
}

#[tokio::test(start_paused = true)]
async fn half_sent_frames_hold_up_no_proven_sender_and_give_way_to_a_new_one() {
    let (shares, size) = (FrameShares::of(16 << 20), 1 << 20);
    let (mut proven, mut sender) = half_sent(&shares, size, size).await;
    proven.next().await.unwrap();
    let mut stalled = Vec::new();
    for _ in 0..30 {
        let (mut reader, near) = half_sent(&shares, size, size / 2).await;
        stalled.push((tokio::spawn(async move { reader.next().await }), near));
    }
    tokio::time::sleep(Duration::from_millis(1)).await;
    let began = Instant::now();
    sender.write_u32(size as u32).await.unwrap();
    sender.write_all(&vec![0; size]).await.unwrap();
    proven.next().await.unwrap();
    assert_eq!(began.elapsed(), Duration::ZERO);
    assert!(shares.line_for(size).all.used() <= 6 << 20);

    half_sent(&shares, size, size).await.0.next().await.unwrap();
    assert!(began.elapsed() < Duration::from_secs(10));
    assert!(matches!(stalled.swap_remove(0).0.await.unwrap(), Err(FrameError::SlowSender)));
}

#[tokio::test(start_paused = true)]
async fn a_slow_frame_that_nobody_waits_for_takes_its_time_and_leaves_no_charge() {
    let (shares, size) = (FrameShares::of(16 << 20), 1 << 20);
    let (mut reader, mut near) = half_sent(&shares, size, size - 10_000).await;
    assert!(tokio::time::timeout(Duration::from_secs(50), reader.next()).await.is_err() && !reader.settle());
    near.write_all(&[0; 10_000]).await.unwrap();
    assert_eq!(reader.next().await.unwrap().len(), size);
    assert!(reader.settle() && shares.line_for(size).all.used() == 0);
}

#[tokio::test]
async fn an_oversized_frame_is_refused_before_it_is_read() {
    let mut reader = FrameReader::new(Box::new(&b"GET / HTTP/1.1"[..]), 1 << 20);
    assert!(matches!(reader.next().await, Err(FrameError::TooLarge { .. })));
}
