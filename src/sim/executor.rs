//! Every process's tasks, polled one at a time in an order that the seed decides.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use futures::task::AtomicWaker;
use parking_lot::Mutex;

use super::halt::{self, RUNNING};

thread_local! {
    /// Tasks that have been spawned and that the executor has not yet taken. An environment is
    /// `Send`, so it cannot hold the executor's tasks, and hands new tasks over through this list.
    static SPAWNED: RefCell<Vec<(usize, LocalBoxFuture<'static, ()>)>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn spawn(node: usize, task: LocalBoxFuture<'static, ()>) {
    // A handle that a run has returned may be dropped after the run.
    if RUNNING.get().is_some() {
        SPAWNED.with_borrow_mut(|spawned| spawned.push((node, task)));
    }
}

/// Drops the tasks that have been spawned, and those that their destructors spawn.
fn discard_spawned() {
    while !SPAWNED.take().is_empty() {}
}

pub(super) type TaskId = usize;

pub(super) struct Task<'a> {
    pub node: usize,
    pub waker: Waker,
    /// When the task may run, if it is being held back.
    pub not_before: Option<Duration>,
    /// Whether the task's process exits when the task ends.
    is_main: bool,
    future: LocalBoxFuture<'a, ()>,
    bell: Arc<Bell>,
}

#[derive(Default)]
struct Queue {
    ready: Mutex<Vec<TaskId>>,
    driver: AtomicWaker,
}

struct Bell {
    task: TaskId,
    is_queued: AtomicBool,
    /// Whether a real thread has woken the task.
    is_disturbed: AtomicBool,
    queue: Arc<Queue>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        if RUNNING.get().is_none() {
            self.is_disturbed.store(true, Ordering::Relaxed);
        }
        if !self.is_queued.swap(true, Ordering::Relaxed) {
            self.queue.ready.lock().push(self.task);
            self.queue.driver.wake();
        }
    }
}

#[derive(Default)]
pub(super) struct Executor<'a> {
    tasks: Vec<Option<Task<'a>>>,
    queue: Arc<Queue>,
}

impl<'a> Executor<'a> {
    pub fn spawn(&mut self, node: usize, future: LocalBoxFuture<'a, ()>, is_main: bool) {
        let (task, queue) = (self.tasks.len(), self.queue.clone());
        let bell =
            Arc::new(Bell { task, is_queued: false.into(), is_disturbed: false.into(), queue });
        let waker = Waker::from(bell.clone());
        waker.wake_by_ref();
        self.tasks.push(Some(Task { node, waker, not_before: None, is_main, future, bell }));
    }

    /// Takes one of the tasks that have been woken.
    pub fn pick(&mut self, rng: &mut fastrand::Rng) -> Option<(TaskId, &mut Task<'a>)> {
        let mut ready = self.queue.ready.lock();
        let id =
            std::iter::from_fn(|| rng.choice(0..ready.len()).map(|index| ready.swap_remove(index)))
                .find(|&id| self.tasks[id].is_some())?;
        let task = self.tasks[id].as_mut()?;
        task.bell.is_queued.store(false, Ordering::Relaxed);
        Some((id, task))
    }

    /// Polls a task. If it was a main task and has ended, returns its process, which must now exit.
    pub fn poll(&mut self, id: TaskId) -> Option<usize> {
        let ended = self.tasks[id].take_if(|task| {
            RUNNING.set(Some(task.node));
            if task.bell.is_disturbed.load(Ordering::Relaxed) {
                halt::refuse("is woken by a real thread, which does not run in virtual time");
            }
            task.future.poll_unpin(&mut Context::from_waker(&task.waker)).is_ready()
        });
        SPAWNED.take().into_iter().for_each(|(node, task)| self.spawn(node, task, false));
        ended.filter(|task| task.is_main).map(|task| task.node)
    }

    /// Ready once a task has been woken from outside, as by one of tokio's timers.
    pub fn poll_woken(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.queue.driver.register(cx.waker());
        if self.queue.ready.lock().is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }

    pub fn wake(&self, node: usize) {
        let tasks = self.tasks.iter().flatten().filter(|task| task.node == node);
        tasks.for_each(|task| task.waker.wake_by_ref());
    }

    /// Drops a process's tasks. The main task goes last, so that no other task can touch the memory
    /// that the main task has lent.
    pub fn kill(&mut self, node: usize) {
        RUNNING.set(Some(node));
        self.tasks.iter_mut().rev().for_each(|task| drop(task.take_if(|task| task.node == node)));
        discard_spawned();
    }
}

impl Drop for Executor<'_> {
    fn drop(&mut self) {
        // After a panic, `SPAWNED` may still hold tasks. They must not reach the thread's next simulation.
        discard_spawned();
        // In the same order as `kill`.
        for task in self.tasks.drain(..).rev().flatten() {
            RUNNING.set(Some(task.node));
            drop(task);
            discard_spawned();
        }
    }
}
