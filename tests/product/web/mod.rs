//! WebSocket and REST, in what Geminga adds to Pulsar's behaviour. tests/interop/web compares the two.

mod malformed;
mod rest;
mod sockets;

use futures_util::{SinkExt, StreamExt};
use geminga_test_support::harness::*;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};

const TOPIC: &str = "persistent/public/default/t";

pub struct WebSocket(WebSocketStream<TcpStream>);

impl WebSocket {
    /// `path` follows `/ws/v2/`. An error is the status of the refusal.
    pub async fn try_open(admin_url: &str, path: &str, headers: &[(&'static str, &str)]) -> Result<Self, u16> {
        let address = admin_url.trim_start_matches("http://");
        let mut request = format!("ws://{address}/ws/v2/{path}").into_client_request().unwrap();
        for (name, value) in headers {
            request.headers_mut().insert(*name, value.parse().unwrap());
        }
        match soon(tokio_tungstenite::client_async(request, TcpStream::connect(address).await.unwrap())).await {
            Ok((stream, _)) => Ok(Self(stream)),
            Err(Error::Http(refusal)) => Err(refusal.status().as_u16()),
            Err(error) => panic!("{error}"),
        }
    }

    async fn open(server: &Server, kind: &str, rest: &str) -> Self {
        Self::try_open(&server.admin_url(), &format!("{kind}/{TOPIC}{rest}"), &[]).await.unwrap()
    }

    pub async fn send(&mut self, frame: Value) {
        self.0.send(Message::text(frame.to_string())).await.unwrap();
    }

    /// The next frame, or the code and reason with which the broker closes.
    async fn hear(&mut self) -> Result<Value, (u16, String)> {
        loop {
            match soon(self.0.next()).await.expect("it ended without a word").unwrap() {
                Message::Text(text) => return Ok(serde_json::from_str(&text).unwrap()),
                Message::Close(frame) => {
                    return Err(frame.map_or((1005, String::new()), |it| (it.code.into(), it.reason.to_string())));
                }
                _ => {}
            }
        }
    }

    pub async fn receive(&mut self) -> Value {
        self.hear().await.unwrap()
    }

    pub async fn ending(&mut self) -> (u16, String) {
        self.hear().await.unwrap_err()
    }

    pub async fn ask(&mut self, frame: Value) -> Value {
        self.send(frame).await;
        self.receive().await
    }

    async fn ack(&mut self, delivery: &Value) {
        self.send(json!({"messageId": delivery["messageId"]})).await;
    }
}

fn encoded(bytes: &[u8]) -> String {
    base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes)
}

fn number_in(delivery: &Value) -> u64 {
    let payload = base64::Engine::decode(&base64::prelude::BASE64_STANDARD, delivery["payload"].as_str().unwrap());
    str::from_utf8(&payload.unwrap()[1..11]).unwrap().parse().unwrap()
}

async fn backlog(server: &Server) -> u64 {
    server.admin().stats("t").await.unwrap().subscriptions["s"].msg_backlog
}
