//! The actor's context, and the way in which a message reaches its handler.
//!
//! actix's own context discards a message whose sender has dropped the future of its answer. The other
//! members would then wait in vain for a collective, so this context handles every message.

use actix::dev::{Envelope, EnvelopeProxy, MessageResponse, OneshotSender, ToEnvelope};
use actix::{Actor, ActorContext, ActorState, Handler, Message};

/// The context of a [`Group`](crate::actors::Group). The actor stops only by leaving its fleet, so the
/// context has no state.
pub struct GroupContext;

impl ActorContext for GroupContext {
    fn stop(&mut self) {}

    fn terminate(&mut self) {}

    fn state(&self) -> ActorState {
        ActorState::Running
    }
}

impl<A, M> ToEnvelope<A, M> for GroupContext
where
    A: Actor<Context = Self> + Handler<M>,
    M: Message<Result: Send> + Send + 'static,
{
    fn pack(message: M, sender: Option<OneshotSender<M::Result>>) -> Envelope<A> {
        Envelope::with_proxy(Box::new(Packed(Some((message, sender)))))
    }
}

struct Packed<M: Message>(Option<(M, Option<OneshotSender<M::Result>>)>);

impl<A: Actor + Handler<M>, M: Message> EnvelopeProxy<A> for Packed<M> {
    fn handle(&mut self, actor: &mut A, ctx: &mut A::Context) {
        if let Some((message, sender)) = self.0.take() {
            actor.handle(message, ctx).handle(ctx, sender);
        }
    }
}
