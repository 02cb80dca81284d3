//! The one error type.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::member_id::MemberId;

/// A result whose error is, unless stated, an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for code that reacts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is malformed, out of range or at odds with another.
    Config,
    /// A rank passed an argument that no call could honour.
    InvalidInput,
    /// The group did not form, or it refused this rank.
    Join,
    /// A rank died or fell silent.
    RankLost,
    /// A rank left the group without making this call.
    RankLeft,
    /// The link between two live ranks broke.
    LinkLost,
    /// The coordinator died or fell silent.
    CoordinatorLost,
    /// A rank aborted or panicked.
    Aborted,
    /// Ranks made different calls at the same point.
    Mismatch,
    /// A live rank did not make its call within the call timeout.
    Timeout,
    /// This communicator cannot make such a call.
    Unsupported,
    /// The program cancelled this receive. The group goes on.
    Cancelled,
    /// The member has no running actor under the name that a request was sent to.
    NoRecipient,
    /// A queue of a [`Group`](crate::actors::Group) is full, so the request was not sent.
    Overloaded,
}

/// The kinds of error that recovery can cure. An error of any other kind would only happen again in
/// the new group.
pub const RECOVERABLE_KINDS: [ErrorKind; 6] = [
    ErrorKind::RankLost,
    ErrorKind::RankLeft,
    ErrorKind::LinkLost,
    ErrorKind::CoordinatorLost,
    ErrorKind::Aborted,
    ErrorKind::Timeout,
];

/// A failure, with the ranks at fault.
///
/// The text names the call that failed, the step it had reached and the cause. The cause alone,
/// which is the same on every rank, is the [`source`](std::error::Error::source).
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    ranks: Vec<usize>,
    members: Vec<MemberId>,
    text: String,
    cause: Option<Error>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self::blaming(kind, [], text)
    }

    pub(crate) fn blaming(
        kind: ErrorKind,
        ranks: impl IntoIterator<Item = usize>,
        text: impl Into<String>,
    ) -> Self {
        let mut ranks: Vec<usize> = ranks.into_iter().collect();
        ranks.sort_unstable();
        ranks.dedup();
        Self(Arc::new(Details { kind, ranks, members: Vec::new(), text: text.into(), cause: None }))
    }

    pub(crate) fn with_members(mut self, members: impl IntoIterator<Item = MemberId>) -> Self {
        Arc::make_mut(&mut self.0).members = members.into_iter().collect();
        self
    }

    /// The error for a reply that never came. Only a panic in one of our threads can cause that.
    pub(crate) fn unanswered(_: futures::channel::oneshot::Canceled) -> Self {
        Self::new(ErrorKind::Aborted, "a thread of the communicator stopped before it answered")
    }

    /// The error for a call that `rank` makes after it has closed its group or dropped its handles.
    pub(crate) fn closed(rank: usize) -> Self {
        Self::blaming(
            ErrorKind::RankLeft,
            [rank],
            format!("rank {rank} has closed this communicator"),
        )
    }

    pub(crate) fn no_thread(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Join, format!("cannot start a thread: {error}"))
    }

    /// Makes an error whose text begins with `context`, and whose source is the first cause of this
    /// error.
    pub(crate) fn context(&self, context: impl fmt::Display) -> Self {
        Self(Arc::new(Details {
            kind: self.kind(),
            ranks: self.ranks().to_vec(),
            members: self.members().to_vec(),
            text: format!("{context}: {self}"),
            cause: Some(self.0.cause.as_ref().unwrap_or(self).clone()),
        }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether [`recover`](crate::Communicator::recover) can help: a rank, a link or the coordinator
    /// was lost, or a rank left, aborted or came too late.
    ///
    /// Recovery cannot help with a bug, such as a [`Mismatch`](ErrorKind::Mismatch), which the next
    /// group would meet again. So a loop that recovers must return the other errors, or the loop
    /// may never end.
    pub fn is_recoverable(&self) -> bool {
        RECOVERABLE_KINDS.contains(&self.kind())
    }

    /// The ranks at fault, ascending and in the world's numbering, even in a sub-group.
    ///
    /// For a mismatch, these are the ranks outside the largest set of ranks that agree. If there is
    /// a tie, they are all the ranks that disagree. For a join that timed out, they are the missing
    /// ranks. The list is empty when no rank is to blame.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    /// The members at fault, if this error comes from a [`Group`](crate::actors::Group). Unlike ranks,
    /// their ids keep their meaning after the group has changed. For a request, this is the member that it
    /// was sent to.
    pub fn members(&self) -> &[MemberId] {
        &self.0.members
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

/// One readable line, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.as_ref().map(|cause| cause as _)
    }
}

/// The most characters kept of a text that someone else wrote.
const MAX_TEXT_CHARS: usize = 4096;

/// Makes someone else's text safe to print. The result has a bounded length, and cannot start a new
/// log line or control a terminal. Applying this function to its own result changes nothing.
pub(crate) fn printable(text: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut escaped = text.chars().flat_map(|c| {
        let escape = steers(c).then(|| c.escape_default());
        let plain = escape.is_none().then_some(c);
        escape.into_iter().flatten().chain(plain)
    });
    let mut kept: String = escaped.by_ref().take(MAX_TEXT_CHARS).collect();
    if escaped.next().is_some() {
        kept.push('…');
    }
    kept
}

/// The message of a caught panic.
pub(crate) fn panic_text(payload: &(dyn Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// "rank 2" or "ranks 0, 3, 5", shortened when there are many.
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    name_all("rank", ranks)
}

/// Lists `items` after their `noun`, in the manner of [`name_ranks`].
pub(crate) fn name_all(noun: &str, items: &[impl ToString]) -> String {
    const SHOWN: usize = 16;
    let shown: Vec<String> = items.iter().take(SHOWN).map(ToString::to_string).collect();
    let shown = shown.join(", ");
    match items.len() {
        1 => format!("{noun} {shown}"),
        count if count <= SHOWN => format!("{noun}s {shown}"),
        count => format!("{noun}s {shown} and {} more", count - SHOWN),
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn context_keeps_the_first_cause_as_the_source() {
        let cause = Error::blaming(ErrorKind::RankLost, [2], "rank 2 was lost");
        let error = cause.context("barrier #3 failed").context("sketching");
        assert_eq!(error.to_string(), "sketching: barrier #3 failed: rank 2 was lost");
        assert_eq!(error.source().unwrap().to_string(), "rank 2 was lost");
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[2][..]));
    }

    #[test]
    fn foreign_text_stays_on_one_bounded_line() {
        assert_eq!(printable("disk \"é\"\n\x1b[2Jfull"), "disk \"é\"\\n\\u{1b}[2Jfull");
        let cut = printable(&"\n".repeat(10_000));
        assert_eq!(cut.chars().count(), MAX_TEXT_CHARS + 1);
        assert_eq!(printable(&cut), cut);
    }
}
