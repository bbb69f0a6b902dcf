//! A plain TCP load balancer, which gives each connection to the next server that accepts it.

use geminga_wire::Task;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

pub struct Balancer {
    pub address: String,
    _task: Task,
}

impl Balancer {
    pub async fn start(host: &str, servers: Vec<String>) -> Self {
        let listener = TcpListener::bind((host, 0)).await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let _task = Task::spawn(async move {
            let (mut turns, mut connections) = (servers.iter().cycle(), JoinSet::new());
            while let Ok((mut client, _)) = listener.accept().await {
                for address in turns.by_ref().take(servers.len()) {
                    let Ok(mut server) = TcpStream::connect(address).await else { continue };
                    [&client, &server].into_iter().for_each(|socket| drop(socket.set_nodelay(true)));
                    connections.spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
                    break;
                }
            }
        });
        Self { address, _task }
    }
}
