//! What all named collectives share: their description, and their way from a message to the engine.

use futures::future::{LocalBoxFuture, ready};
use futures::{FutureExt, TryFutureExt};

use super::terms::Terms;
use crate::actors::group::actor::Group;
use crate::actors::group::calls::{NamedCall, Participants, Start, naming_members};
use crate::actors::group::reply::Reply;
use crate::actors::group::values::{check_name, invalid};
use crate::communicator::Communicator;
use crate::error::{Error, ErrorKind, Result};
use crate::member_id::MemberId;
use crate::protocol::collective::{Kind, Operator};
use crate::reduce::{self, Element, ElementType, Op};

/// What a collective is given when its turn comes.
pub(super) struct Turn<'a> {
    pub comm: &'a Communicator,
    /// The whole group, of which `comm` may be a sub-group.
    pub world: &'a Communicator,
    /// The members of `comm`, by rank.
    pub members: &'a [MemberId],
    /// The root's rank, or 0 if there is no root.
    pub root: usize,
}

type Run<R> = Box<dyn FnOnce(Turn<'_>) -> LocalBoxFuture<'static, Result<R>> + Send>;

/// The arguments of a collective on which the members must agree. They are kept as text, which is also what
/// an error shows if the members differ.
pub(super) struct Arguments {
    kind: Kind,
    text: Result<String>,
    root: Option<MemberId>,
}

impl Arguments {
    pub fn none(kind: Kind) -> Self {
        Self { kind, text: Ok(String::new()), root: None }
    }

    /// For arrays whose lengths may differ.
    pub fn arrays<T: Element>(kind: Kind) -> Self {
        Self { text: Ok(ElementType::of::<T>().to_string()), ..Self::none(kind) }
    }

    pub fn equal_arrays<T: Element>(kind: Kind, values: &[T]) -> Self {
        Self {
            text: Ok(format!("{} x {}", values.len(), ElementType::of::<T>())),
            ..Self::none(kind)
        }
    }

    /// The engine would fail the whole group for a bad operator, so the operator is checked here.
    pub fn reduction<T: Element>(kind: Kind, values: &[T], op: Op) -> Self {
        let (element, is_scan) =
            (ElementType::of::<T>(), kind.describe().operator != Operator::OverAll);
        let text = if reduce::kernel(element, op).is_none() || op == Op::Average && is_scan {
            Err(invalid(format!("{op:?} is not defined for {kind} on {element}")))
        } else {
            Ok(format!("{} x {element}, {op:?}", values.len()))
        };
        Self { text, ..Self::none(kind) }
    }

    /// `encoded` is the caller's value, whose error becomes the error of the call.
    pub fn values<V>(kind: Kind, encoded: &Result<Vec<u8>>) -> Self {
        let text = format!("type {:x}", crate::protocol::value::fingerprint::<V>());
        Self { text: encoded.as_ref().map(|_| text).map_err(Error::clone), ..Self::none(kind) }
    }

    pub fn root(self, root: MemberId) -> Self {
        Self {
            text: self.text.map(|text| format!("{text}, root {root}")),
            root: Some(root),
            ..self
        }
    }

    /// `run` must make its call on the handle before it returns, so that calls start in the sequencer's order.
    pub fn run<R, F: Future<Output = Result<R>> + 'static>(
        self,
        name: impl AsRef<str>,
        run: impl FnOnce(Turn<'_>) -> F + Send + 'static,
    ) -> Named<R> {
        let terms = Terms::new(self.kind.into(), name.as_ref());
        Named {
            terms,
            arguments: self,
            lacks_data: false,
            run: Box::new(|turn| run(turn).boxed_local()),
        }
    }
}

/// A collective whose result is an `R`.
pub(super) struct Named<R> {
    pub terms: Terms,
    arguments: Arguments,
    /// Whether the caller has passed no data. That is an error on the root.
    pub lacks_data: bool,
    run: Run<R>,
}

impl<R: 'static> Named<R> {
    pub fn submit(self, group: &mut Group) -> Reply<R> {
        let Self { terms, arguments: Arguments { kind, text, root }, lacks_data, run } = self;
        let (reply, timeout, deadline) = terms.begin(group);
        let Terms { name, span, .. } = terms;
        if let Err(error) = check_name(&name).and_then(|()| group.check_open()) {
            return reply.with(Err(error));
        }
        let mut push = |description, start: Start| {
            group.calls.push(
                name.to_string(),
                NamedCall { description, start, caller: reply.caller(), timeout, deadline },
            )
        };
        let text = match text {
            Ok(_) if lacks_data && root == Some(group.roster.own) => {
                Err(invalid("the root passed no data".to_owned()))
            }
            text => text,
        };
        // A call with a bad argument still counts, or the other members would match theirs with our next call.
        let Ok(text) = text.inspect_err(|error| reply.send(Err(error.clone()))) else {
            push(format!("{kind} with a bad argument"), Box::new(|_| ready(()).boxed_local()));
            return reply;
        };
        let (sender, name) = (reply.clone(), name.clone());
        let start = Box::new(move |Participants { world: (world, everyone), callers: (comm, members) }: Participants<'_>| {
            // Every member finds the same rank for the root, or none, so all skip the call or none does.
            let outcome = match root
                .map_or(Ok(0), |root| members.iter().position(|&it| it == root).ok_or(root))
            {
                Ok(root) => span.in_scope(|| run(Turn { comm, world, members, root })),
                Err(root) => {
                    let error = Error::new(
                        ErrorKind::RankLost,
                        format!("its root {root} is not in the fleet"),
                    );
                    ready(Err(error.with_members([root]))).boxed_local()
                }
            };
            let everyone = everyone.to_vec();
            let explain = move |error: Error| {
                let error = if error.members().is_empty() {
                    naming_members(error, &everyone)
                } else {
                    error
                };
                error.context(format_args!("the collective {name:?} failed"))
            };
            outcome.map_err(explain).map(move |outcome| sender.send(outcome)).boxed_local()
        });
        push(format!("{kind}({text})"), start);
        reply
    }
}
