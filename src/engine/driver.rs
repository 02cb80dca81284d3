//! The task that drives a rank's data planes for its async calls.
//!
//! It runs on a thread of its own or on the caller's `LocalSet`. If that ends too soon, the rank's
//! actor takes over.

use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;

use super::data_plane::Duty;

/// Ends once `duties` is closed and they are done.
pub(crate) async fn drive(duties: UnboundedReceiver<Duty>) {
    duties.for_each_concurrent(None, Duty::run).await;
}
