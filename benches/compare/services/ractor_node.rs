//! A call of a remote ractor actor.

use std::net::Ipv4Addr;
use std::time::Duration;

use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort, pg};
use ractor_cluster::{NodeServer, RactorClusterMessage, client_connect};
use tokio::time::sleep;

#[derive(RactorClusterMessage)]
enum Request {
    #[rpc]
    Next(u64, RpcReplyPort<u64>),
}

struct Server;

impl Actor for Server {
    type Msg = Request;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, own: ActorRef<Request>, (): ()) -> Result<(), ActorProcessingErr> {
        pg::join("counter".to_owned(), vec![own.get_cell()]);
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<Request>,
        request: Request,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let Request::Next(number, reply) = request;
        Ok(reply.send(number + 1)?)
    }
}

pub async fn play(is_server: bool, port: u16) {
    let (own_port, name) = if is_server { (port, "server") } else { (0, "client") };
    let node =
        NodeServer::new(own_port, "cookie".into(), name.into(), "localhost".into(), None, None);
    let (node, _) =
        Actor::spawn(None, node.with_listen_addr(Ipv4Addr::LOCALHOST.into()), ()).await.unwrap();
    if is_server {
        let _server = Actor::spawn(None, Server, ()).await.unwrap();
        return std::future::pending().await;
    }
    while client_connect(&node, ("127.0.0.1", port)).await.is_err() {
        sleep(Duration::from_millis(10)).await;
    }
    let server: ActorRef<Request> = loop {
        match pg::get_members(&"counter".to_owned()).pop() {
            Some(server) => break server.into(),
            None => sleep(Duration::from_millis(10)).await,
        }
    };
    crate::measure(|end| {
        let server = server.clone();
        tokio::spawn(crate::ask_until(end, move |number| {
            let server = server.clone();
            async move {
                server.call(|reply| Request::Next(number, reply), None).await.unwrap().unwrap()
            }
        }))
    })
    .await;
}
