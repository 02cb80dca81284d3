//! An `Ask` of an actix actor.

use actix::{Actor, Context, Handler, Message};
use allhands::actors::{Ask, GetState, Group, Register};
use allhands::{Config, Transport};
use serde::{Deserialize, Serialize};

struct Server;

impl Actor for Server {
    type Context = Context<Self>;
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "u64")]
struct Next(u64);

impl Handler<Next> for Server {
    type Result = u64;

    fn handle(&mut self, Next(number): Next, _: &mut Context<Self>) -> u64 {
        number + 1
    }
}

pub async fn play(is_local: bool, is_server: bool, port: u16) {
    let config = Config::default().coordinator(format!("127.0.0.1:{port}")).world_size(2);
    let config = config.host_coordinator(is_server).transport(Transport::Tcp);
    let group =
        if is_local { Group::join_local(config).await } else { Group::join(config).await }.unwrap();
    if is_server {
        group.do_send(Register::new("counter", Server.start().recipient::<Next>()));
        return std::future::pending().await;
    }
    let state = group.send(GetState).await.unwrap();
    let server = state.members.iter().find(|member| member.id != state.id).unwrap().id;
    crate::measure(|end| {
        let group = group.clone();
        actix::spawn(crate::ask_until(end, move |number| {
            let answer = group.send(Ask::new(server, "counter", Next(number)));
            async { answer.await.unwrap().unwrap() }
        }))
    })
    .await;
}
