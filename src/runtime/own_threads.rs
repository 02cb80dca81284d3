//! Finds out whether the program has only one thread, not counting the library's own. If so, no other
//! thread can break a deadlock.

/// The names of our threads that run none of the program's code, cut to the 15 bytes that Linux keeps.
const OURS: [&str; 4] =
    ["allhands-contro\n", "allhands-coordi\n", "allhands-log\n", "allhands-rank\n"];

/// Returns false if the system does not list a process's threads.
pub(crate) fn program_has_one_thread() -> bool {
    let Ok(threads) = std::fs::read_dir("/proc/self/task") else { return false };
    let name = |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("comm"));
    let names = threads.map(|thread| thread.and_then(name).unwrap_or_default());
    names.filter(|name| !OURS.contains(&&**name)).count() == 1
}
