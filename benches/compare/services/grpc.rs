//! A unary tonic call, on one connection.

use std::time::Duration;

use tonic::transport::Server;
use tonic::{Request, Response, Status};

include!(concat!(env!("OUT_DIR"), "/bench.Counter.rs"));

#[derive(Clone, Copy, prost::Message)]
pub struct Number {
    #[prost(uint64, tag = "1")]
    value: u64,
}

struct Service;

#[tonic::async_trait]
impl counter_server::Counter for Service {
    async fn next(&self, request: Request<Number>) -> Result<Response<Number>, Status> {
        Ok(Response::new(Number { value: request.get_ref().value + 1 }))
    }
}

pub async fn play(is_server: bool, port: u16) {
    if is_server {
        let router = Server::builder()
            .tcp_nodelay(true)
            .add_service(counter_server::CounterServer::new(Service));
        return tokio::spawn(router.serve(([127, 0, 0, 1], port).into())).await.unwrap().unwrap();
    }
    let client = loop {
        match counter_client::CounterClient::connect(format!("http://127.0.0.1:{port}")).await {
            Ok(client) => break client,
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    };
    crate::measure(|end| {
        let client = client.clone();
        tokio::spawn(crate::ask_until(end, move |value| {
            let mut client = client.clone();
            async move { client.next(Number { value }).await.unwrap().get_ref().value }
        }))
    })
    .await;
}
