//! Keeps a forked child from holding our sockets open, which would hide this process's death.
//!
//! Linux has no close-on-fork flag, so a fork handler in the child does the closing. That handler must
//! not take a lock.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustix::fs::FileType;
use rustix::io::DupFlags;
use rustix::net::{AddressFamily, SocketType};

/// For each descriptor that has been a socket of ours, that socket's inode. A different inode shows that
/// the descriptor has since been closed and reused. Pages that are never written take no memory.
static INODES: [AtomicU32; 1 << 20] = [const { AtomicU32::new(0) }; _];
static USED: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn close_on_fork<S: AsFd>(socket: S) -> S {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler makes only system calls that are allowed after a fork, and cannot unwind.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) });
    let number = socket.as_fd().as_raw_fd() as usize;
    if let (Some(slot), Some(inode)) = (INODES.get(number), socket_inode(socket.as_fd())) {
        slot.store(inode, Relaxed);
        USED.fetch_max(number + 1, Relaxed);
    }
    socket
}

fn socket_inode(descriptor: BorrowedFd<'_>) -> Option<u32> {
    let status = rustix::fs::fstat(descriptor).ok()?;
    (FileType::from_raw_mode(status.st_mode) == FileType::Socket).then_some(status.st_ino as u32)
}

/// Replaces each of our sockets with an unconnected socket. The descriptor must stay in use, because the
/// child's copy of its owner may yet close it.
extern "C" fn close_in_child() {
    let Ok(blank) = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None) else {
        return;
    };
    for (number, slot) in INODES[..USED.swap(0, Relaxed)].iter().enumerate() {
        let inode = slot.swap(0, Relaxed);
        // SAFETY: it is never dropped, and no other thread is left to use the number. If that is not
        // open, `fstat` fails and nothing more is done with it.
        let mut descriptor = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number as i32) });
        if inode != 0 && socket_inode(descriptor.as_fd()) == Some(inode) {
            let _ = rustix::io::dup3(&blank, &mut descriptor, DupFlags::CLOEXEC);
        }
    }
}
