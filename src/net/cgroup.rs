//! The limit that Linux's control groups put on this process's use of the processor.

use std::path::Path;

/// How many cores the process may keep busy, if there is a limit. `membership` is the text of
/// `/proc/self/cgroup`, and `root` is where the hierarchies are mounted.
///
/// The standard library gives only the lesser of this limit and the thread's affinity. We could widen
/// the affinity before we ask, but some sandboxes kill a process that makes that system call.
pub(super) fn quota(membership: &str, root: &Path) -> Option<u32> {
    let quota_in_hierarchy = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        // Version 2 has one hierarchy, for which no controller is named.
        if !controllers.split(',').any(|name| ["", "cpu"].contains(&name)) {
            return None;
        }
        // Each ancestor's limit applies too. A container may have its own group mounted as the root.
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| quota_of(&root.join(controllers).join(group))).min()
    };
    membership.lines().filter_map(quota_in_hierarchy).min()
}

fn quota_of(group: &Path) -> Option<u32> {
    let read = |name| std::fs::read_to_string(group.join(name)).ok();
    let version_1 = || Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?);
    let text = read("cpu.max").or_else(version_1)?;
    // A group with no limit has `max` or `-1` for its quota, and neither parses.
    let mut micros = text.split_whitespace().map(|word| word.parse::<u64>().ok());
    let cores = micros.next()??.checked_div(micros.next()??)?;
    u32::try_from(cores.max(1)).ok()
}

#[cfg(test)]
#[test]
fn the_tightest_limit_of_a_group_and_its_ancestors_counts() {
    let root = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("jobs/cpu.max", "450000 100000\n"),
        ("jobs/free/cpu.max", "max 100000\n"),
        ("jobs/tight/cpu.max", "50000 100000\n"),
        ("cpu,cpuacct/cpu.cfs_quota_us", "300000\n"),
        ("cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
        ("cpu/cpu.cfs_quota_us", "-1\n"),
        ("cpu/cpu.cfs_period_us", "100000\n"),
    ] {
        let path = root.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    for (membership, cores) in [
        ("0::/\n", None),
        ("0::/jobs/free\n", Some(4)),
        ("0::/jobs/tight\n", Some(1)),
        ("5:cpuset:/jobs\n4:cpu,cpuacct:/docker/1f\n0::/\n", Some(3)),
        ("4:cpu:/\n", None),
    ] {
        assert_eq!(quota(membership, root.path()), cores, "{membership}");
    }
}
