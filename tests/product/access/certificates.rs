//! Client certificates, HTTPS, and certificates that change.

use std::path::Path;

use geminga_wire::transport::tls::{ClientTls, Identity};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const NODE_NAME: &str = "node.geminga.invalid";
const NEW_YEAR_2099: &str = "4070908800";

struct Authority {
    pem: String,
    issuer: Issuer<'static, KeyPair>,
}

fn named(common_name: &str, hosts: &[&str]) -> CertificateParams {
    let mut params = CertificateParams::new(hosts.iter().map(|host| host.to_string()).collect::<Vec<_>>()).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_after = rcgen::date_time_ymd(2099, 1, 1);
    params
}

impl Authority {
    fn new(name: &str) -> Self {
        let (mut params, key) = (named(name, &[]), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self { pem: params.self_signed(&key).unwrap().pem(), issuer: Issuer::new(params, key) }
    }

    fn of_cluster(server: &Server) -> Self {
        let read = |name| std::fs::read_to_string(server.data().join("certs").join(name)).unwrap();
        let params = named(&format!("Geminga cluster {}", read("cluster-id").trim()), &[]);
        Self { pem: read("ca.pem"), issuer: Issuer::new(params, KeyPair::from_pem(&read("ca.key")).unwrap()) }
    }

    /// A certificate and its key.
    fn sign(&self, params: CertificateParams) -> [String; 2] {
        let key = KeyPair::generate().unwrap();
        [params.signed_by(&key, &self.issuer).unwrap().pem(), key.serialize_pem()]
    }

    fn dialer(&self, identity: Option<&[String; 2]>, name: Option<&'static str>) -> TcpDialer {
        let identity = identity.map(|[chain, key]| Identity { certificate: chain.as_bytes(), key: key.as_bytes() });
        let tls = ClientTls::new(Some(self.pem.as_bytes()), identity).unwrap();
        TcpDialer::with_tls(name.into_iter().fold(tls, ClientTls::expecting))
    }
}

fn replace(directory: &Path, name: &str, [chain, key]: [String; 2]) {
    std::fs::write(directory.join(format!("{name}.pem")), chain).unwrap();
    std::fs::write(directory.join(format!("{name}.key")), key).unwrap();
}

/// Whether the holder gets in by QUIC, TLS and HTTPS, as a superuser.
async fn gets_in(server: &Server, trusted: &Authority, [chain, key]: &[String; 2]) -> [bool; 3] {
    let produces = async |url: String| {
        let builder = Client::builder(&url).tls_ca(&*trusted.pem).client_certificate(&**chain, &**key);
        soon(async { builder.connect().await?.producer("t").create().await }).await.is_ok()
    };
    let admin = Admin::builder(&format!("https://{}:8180", server.host)).tls_ca(&*trusted.pem);
    let is_superuser = admin.client_certificate(&**chain, &**key).build().unwrap().tenants().await.is_ok();
    [
        produces(server.url("pulsar+quic")).await,
        produces(format!("pulsar+ssl://{}:6751", server.host)).await,
        is_superuser,
    ]
}

#[tokio::test]
async fn a_client_certificate_is_a_role_on_every_transport_and_all_certificates_reload() {
    let (keys, clients) = (Keys::new(), Authority::new("clients"));
    let flags = format!("--tls-port 6751 {} --tls-client-ca {}", keys.flags(), keys.write("clients.pem", &clients.pem));
    let server = Server::standalone(&flags).await;
    let (cluster, root) = (Authority::of_cluster(&server), clients.sign(named("root", &[])));
    assert_eq!(gets_in(&server, &cluster, &root).await, [true; 3]);
    let mut expired = named("root", &[]);
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    for other in [clients.sign(named("web", &[])), clients.sign(expired), cluster.sign(named("root", &[]))] {
        assert_eq!(gets_in(&server, &cluster, &other).await, [false; 3]);
    }
    let files = [("tls-ca", &cluster.pem), ("client-cert", &root[0]), ("client-key", &root[1])];
    let flags = files.map(|(flag, pem)| format!("--{flag} {}", keys.write(flag, pem))).join(" ");
    server.run(&format!("produce t -m x --url {} {flags}", server.url("pulsar+quic")));
    assert!(server.run(&format!("whoami --admin-url https://{}:8180 {flags}", server.host)).contains("root"));
    assert!(String::from_utf8_lossy(&server.try_run(&format!("whoami {flags}")).stderr).contains("https://"));

    let builder = Client::builder(&server.url("pulsar+quic")).tls_ca(&*cluster.pem).token(keys.token("root"));
    let earlier = builder.connect().await.unwrap().producer("t").create().await.unwrap();
    let (new_clients, new_hosts) = (Authority::new("new clients"), Authority::new("new hosts"));
    keys.write("clients.pem", &new_clients.pem);
    replace(&server.data().join("certs"), "broker", new_hosts.sign(named("broker", &[&server.host])));
    let new_root = new_clients.sign(named("root", &[]));
    eventually("the new files count", async || gets_in(&server, &new_hosts, &new_root).await == [true; 3]).await;
    assert_eq!(gets_in(&server, &new_hosts, &root).await, [false; 3]);
    assert_eq!(gets_in(&server, &cluster, &new_root).await, [false; 3]);
    earlier.send("x").await.unwrap().await.unwrap();
    let metrics = get(&format!("{}/metrics", server.admin_url()), Some(&keys.token("root"))).await.1;
    for name in ["broker", "client-ca"] {
        assert!(metrics.contains(&format!("{{certificate=\"{name}\"}} {NEW_YEAR_2099}")), "{metrics}");
    }
    assert!(!metrics.contains("{reason=\"certificate\"} 0"));
}

#[tokio::test]
async fn brokers_work_together_over_tls_alone_and_no_client_passes_for_a_node() {
    let keys = Keys::new();
    let flags = format!("--bookies 1 --brokers 2 --tls-only --tls-client-ca data/certs/ca.pem {}", keys.flags());
    let server = Server::cluster(&flags).await;
    let (cluster, token) = (Authority::of_cluster(&server), keys.token("root"));
    assert_refused(keys.admin(&server, "root").tenants().await);
    assert!(Client::connect(&server.url("pulsar")).await.is_err());

    // One of the two has to redirect each call for a partition, and to ask the other for the whole.
    let [chain, key] = cluster.sign(named("root", &[]));
    let admins = [8180, 8190].map(|port| {
        let builder = Admin::builder(&format!("https://{}:{port}", server.host)).tls_ca(&*cluster.pem);
        builder.client_certificate(&*chain, &*key).build().unwrap()
    });
    admins[0].create_partitioned_topic("t", 2).await.unwrap();
    let check = async || {
        for admin in &admins {
            admin.stats("t-partition-0").await.unwrap();
            assert_eq!(admin.explain_topic("t").await.unwrap().partitions.len(), 2);
        }
    };
    check().await;

    let relay = format!("https://{}:8180/admin/geminga/internal/persistent/public/default/t-partition-0", server.host);
    let bookie = server.nodes[1]["url"].as_str().unwrap().trim_start_matches("geminga://").to_owned();
    let is_node = async |trusted: &Authority, identity: &[String; 2]| {
        let dialer = trusted.dialer(Some(identity), Some(NODE_NAME));
        call(&dialer, "POST", &relay, Some(&token), "\"Stats\"").await.is_ok_and(|(status, _)| status == 200)
    };
    let client = [chain.clone(), key.clone()];
    assert!(is_node(&cluster, &cluster.sign(named("any", &[NODE_NAME]))).await);
    assert!(!is_node(&cluster, &client).await);
    assert_eq!(call(&cluster.dialer(Some(&client), None), "POST", &relay, None, "\"Stats\"").await.unwrap().0, 403);
    let mut stream = cluster.dialer(Some(&client), Some(NODE_NAME)).dial(&bookie).await.unwrap();
    assert!(soon(stream.read.read_u8()).await.unwrap_err().to_string().contains("BadCertificate"));

    // The nodes move to another authority, as docs/security.md says to.
    let (successor, certs) = (Authority::new("successor"), server.data().join("certs"));
    std::fs::write(certs.join("ca.pem"), cluster.pem.clone() + &successor.pem).unwrap();
    replace(&certs, "node", successor.sign(named("node", &[NODE_NAME])));
    for node in &server.nodes {
        let dialer: Box<dyn Dialer> =
            Box::new(if node["role"] == "broker" { cluster.dialer(None, None) } else { TcpDialer::default() });
        let url = node["admin_url"].as_str().unwrap().replace("http", http::scheme_of(&*dialer)) + "/metrics";
        let renewed = format!("{{certificate=\"node\"}} {NEW_YEAR_2099}");
        let metrics = async || call(&*dialer, "GET", &url, Some(&token), "").await.unwrap().1;
        eventually("the node has its new certificate", async || metrics().await.contains(&renewed)).await;
    }
    assert!(is_node(&successor, &successor.sign(named("any", &[NODE_NAME]))).await);
    check().await;
}

#[tokio::test]
async fn a_call_that_began_in_tls_follows_no_redirect_out_of_it() {
    let (authority, plain) = (Authority::new("test"), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    let [chain, key] = authority.sign(named("broker", &["127.0.0.1"]));
    let identity = Identity { certificate: chain.as_bytes(), key: key.as_bytes() };
    let tls = geminga_wire::Renewable::new(geminga_wire::transport::tls::server_config(identity, None).unwrap());
    let mut listener = geminga_wire::transport::Listener::tcp(([127, 0, 0, 1], 0).into(), Some(tls)).await.unwrap();
    let admin =
        Admin::builder(&format!("https://{}", listener.address())).tls_ca(authority.pem).token("t").build().unwrap();
    let redirect = async {
        let mut stream = listener.accept().await.unwrap();
        stream.read.read_u8().await.unwrap();
        let answer = format!(
            "HTTP/1.1 307 Go\r\nlocation: http://{}/\r\ncontent-length: 0\r\n\r\n",
            plain.local_addr().unwrap()
        );
        stream.write.write_all(answer.as_bytes()).await.unwrap();
        stream.write.flush().await.unwrap();
        stream
    };
    let (outcome, _stream) = tokio::join!(soon(admin.tenants()), redirect);
    assert!(outcome.unwrap_err().to_string().contains("is not followed"));
    assert!(futures_util::FutureExt::now_or_never(plain.accept()).is_none());
}

#[tokio::test]
async fn a_relay_carries_the_callers_certificate_to_the_owner() {
    let (keys, clients) = (Keys::new(), Authority::new("clients"));
    let flags = format!(
        "--tls-only --tls-port 6751 {} --tls-client-ca {}",
        keys.flags(),
        keys.write("clients.pem", &clients.pem)
    );
    let server = Server::cluster(&format!("--bookies 1 --brokers 2 --single-address {flags}")).await;
    let (trusted, [chain, key]) = (Authority::of_cluster(&server).pem, clients.sign(named("root", &[])));
    for (number, offset) in [0, 10].into_iter().enumerate() {
        for url in [
            format!("pulsar+ssl://{}:{}", server.host, 6751 + offset),
            format!("pulsar+quic://{}:{}", server.host, 6750 + offset),
        ] {
            let client = Client::builder(&url).tls_ca(&*trusted).client_certificate(&*chain, &*key);
            let producer = client.connect().await.unwrap().producer("t").create().await.unwrap();
            soon(producer.send("x").await.unwrap()).await.unwrap();
        }
        let admin = Admin::builder(&format!("https://{}:{}", server.host, 8180 + offset)).tls_ca(&*trusted);
        let stats = admin.client_certificate(&*chain, &*key).build().unwrap().stats("t").await.unwrap();
        assert_eq!(stats.msg_in_counter, 2 * (number as u64 + 1));
    }
}
