//! The memory limit that a server takes by default, and the gauges of its budget.

use std::time::Duration;

use geminga_wire::memory::{LIMIT_DEFAULT, LIMIT_MIN, Memory};
use geminga_wire::{Limit, Task};
use metrics::{describe_gauge, gauge};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// The bytes on the line `name` of a file in /proc.
fn proc_bytes(text: &str, name: &str) -> Option<usize> {
    let line = text.lines().find_map(|line| line.strip_prefix(name))?;
    line.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
}

/// No more than half of the machine's memory, or of the container's: sockets and the page cache need the rest.
pub fn default_limit() -> usize {
    let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let groups = read("/proc/self/cgroup");
    let own = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("");
    let files = [&format!("{own}/memory.max"), "/memory.max", "/memory/memory.limit_in_bytes"];
    let caps = files.map(|file| read(&format!("/sys/fs/cgroup{file}")).trim().parse::<usize>().ok());
    let least = caps.into_iter().chain([proc_bytes(&read("/proc/meminfo"), "MemTotal:")]).flatten().min();
    least.map_or(LIMIT_DEFAULT, |bytes| (bytes / 2).clamp(LIMIT_MIN, LIMIT_DEFAULT))
}

/// Keeps the gauges, and the budget's own knowledge of the resident size, up to date.
pub fn keep_measuring(memory: Memory) -> Task {
    Limit::register_all();
    describe_gauge!("geminga_memory_limit_bytes", "The process's memory budget");
    describe_gauge!("geminga_memory_share_bytes", "The size of one share of the memory budget");
    describe_gauge!("geminga_memory_used_bytes", "What is charged to that share");
    gauge!("geminga_memory_limit_bytes").set(memory.whole.limit() as f64);
    let mut resident = memory.whole.charge(0);
    let mut measure = move || {
        // The kernel makes this file from memory, so the read does not block.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        resident.set(proc_bytes(&status, "VmRSS:").unwrap_or(0));
        for (share, size, used) in memory.usage() {
            gauge!("geminga_memory_share_bytes", "share" => share).set(size as f64);
            gauge!("geminga_memory_used_bytes", "share" => share).set(used as f64);
        }
    };
    measure();
    Task::spawn(async move {
        loop {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            measure();
        }
    })
}
