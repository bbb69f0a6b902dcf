//! What a server costs in CPU and memory.

use std::time::Duration;

use crate::harness::Server;

fn number_after(report: &str, label: &str) -> u64 {
    report.split(label).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

impl Server {
    fn read_proc(&self, file: &str) -> Vec<String> {
        let pids = self.nodes.iter().filter_map(|node| node["pid"].as_u64()).chain([self.process.id().into()]);
        pids.map(|pid| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap()).collect()
    }

    /// User and system time of all its processes, which Linux counts in hundredths of a second.
    pub fn cpu_time(&self) -> Duration {
        let ticks = |stat: &String| {
            stat.rsplit(") ")
                .next()
                .unwrap()
                .split(' ')
                .skip(11)
                .take(2)
                .map(|field| field.parse::<u64>().unwrap())
                .sum::<u64>()
        };
        Duration::from_millis(10 * self.read_proc("stat").iter().map(ticks).sum::<u64>())
    }

    /// To files and to sockets.
    pub fn bytes_written(&self) -> u64 {
        self.total("io", "wchar:")
    }

    pub fn peak_resident_bytes(&self) -> u64 {
        self.total("status", "VmHWM:") << 10
    }

    pub fn resident_bytes(&self) -> u64 {
        self.total("status", "VmRSS:") << 10
    }

    fn total(&self, file: &str, label: &str) -> u64 {
        self.read_proc(file).iter().map(|report| number_after(report, label)).sum()
    }
}

/// Begins the line on which a benchmark reports a target.
pub fn verdict(is_met: bool) -> &'static str {
    if is_met { "met   " } else { "MISSED" }
}
