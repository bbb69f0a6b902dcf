//! Finds the nodes of a local cluster, and does things to them.

use std::path::PathBuf;

use geminga_client::{Admin, Client};
use geminga_wire::http::{self, Method};
use geminga_wire::transport::TcpDialer;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::balancer::Balancer;
use crate::harness::{Server, eventually};

impl Server {
    /// A cluster whose default namespace keeps everything, at 3/3/2.
    pub async fn replicated(flags: &str) -> Self {
        let server = Self::cluster(flags).await;
        server.run("namespaces set-persistence public/default -e 3 -w 3 -a 2");
        server.run("namespaces set-retention public/default --time -1 --size -1");
        server
    }

    pub fn nodes_of(&self, role: &str) -> Vec<usize> {
        (0..self.nodes.len()).filter(|node| self.nodes[*node]["role"] == role).collect()
    }

    pub fn field(&self, node: usize, name: &str) -> &str {
        self.nodes[node][name].as_str().unwrap()
    }

    pub fn directory_of(&self, node: usize) -> PathBuf {
        self.field(node, "data_dir").into()
    }

    pub fn broker_id(&self, broker: usize) -> String {
        self.field(broker, "url").trim_start_matches("pulsar://").into()
    }

    pub fn admin_of(&self, broker: usize) -> Admin {
        Admin::new(self.field(broker, "admin_url")).unwrap()
    }

    /// The value of one of a node's flags.
    pub fn flag(&mut self, node: usize, flag: &str) -> &mut Value {
        let argv = self.nodes[node]["argv"].as_array_mut().unwrap();
        argv.iter_mut().skip_while(|word| *word != flag).nth(1).unwrap()
    }

    /// A client that is given this broker alone.
    pub async fn client_of(&mut self, broker: usize, scheme: &str) -> Client {
        let port = self.flag(broker, if scheme == "pulsar+ssl" { "--tls-port" } else { "--port" }).clone();
        let url = format!("{scheme}://{}:{}", self.host, port.as_str().unwrap());
        let authority = std::fs::read(self.data().join("certs/ca.pem")).unwrap();
        Client::builder(&url).tls_ca(authority).connect().await.unwrap()
    }

    /// Before the brokers' `url` or `admin_url`.
    pub async fn balancer(&self, field: &str) -> Balancer {
        let address = |node| self.field(node, field).split_once("://").unwrap().1.into();
        Balancer::start(&self.host, self.nodes_of("broker").into_iter().map(address).collect()).await
    }

    /// The broker that owns a topic, and another. All must be running.
    pub async fn owner_and_other(&self, topic: &str) -> (usize, usize) {
        let (brokers, mut found) = (self.nodes_of("broker"), Value::Null);
        let url = format!("{}/lookup/v2/topic/persistent/public/default/{topic}", self.admin_url());
        eventually("the topic has an owner", async || {
            let timeout = std::time::Duration::from_secs(30);
            let answer = http::request(&TcpDialer::default(), Method::GET, &url, "".into(), timeout).await;
            answer.map(|body| found = serde_json::from_slice(&body).unwrap()).is_ok()
        })
        .await;
        let (owner, others): (Vec<_>, Vec<_>) =
            brokers.iter().partition(|node| self.nodes[**node]["url"] == found["brokerUrl"]);
        (owner[0], others[0])
    }

    /// Waits until every broker sees all brokers, and all bookies as writable.
    pub async fn until_whole(&self) {
        let (brokers, bookies) = (self.nodes_of("broker"), self.nodes_of("bookie").len());
        let writable = format!("geminga_writable_bookies{{cluster=\"standalone\"}} {bookies}\n");
        for broker in &brokers {
            let (admin, url) = (self.admin_of(*broker), format!("{}/metrics", self.field(*broker, "admin_url")));
            eventually("the cluster is whole", async || {
                let timeout = std::time::Duration::from_secs(30);
                let metrics = http::request(&TcpDialer::default(), Method::GET, &url, "".into(), timeout).await;
                metrics.is_ok_and(|metrics| String::from_utf8_lossy(&metrics).contains(&writable))
                    && admin.broker_statuses().await.is_ok_and(|all| all.len() == brokers.len())
                    && admin.check_health().await.is_ok()
            })
            .await;
        }
    }

    fn signal(&self, node: usize, signal: Signal) {
        kill_process(Pid::from_raw(self.nodes[node]["pid"].as_i64().unwrap() as i32).unwrap(), signal).unwrap();
    }

    pub fn freeze(&self, node: usize) {
        self.signal(node, Signal::STOP);
    }

    pub fn thaw(&self, node: usize) {
        self.signal(node, Signal::CONT);
    }

    /// SIGTERM. The node has ended once this returns.
    pub async fn stop_node(&mut self, node: usize) {
        self.end_node(node, Signal::TERM).await;
    }
}
