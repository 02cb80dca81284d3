//! Buffers too long for 32 bits. They need about 7 GiB: `cargo test -- --ignored huge`.

use crate::support::{Fabric, run};

const LEN: usize = (1 << 31) + 8;

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (seed..seed + 251).map(|x| x as u8).collect();
    let mut bytes = period.repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

fn has_pattern(seed: usize, bytes: &[u8]) -> bool {
    let period = pattern(seed, 251);
    bytes.chunks(251).all(|chunk| period.starts_with(chunk))
}

#[test]
#[ignore = "needs gigabytes"]
fn more_than_2_gib_is_broadcast_and_gathered_whole() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        run(fabric, 2, |comm| {
            let mut buffer = pattern(comm.rank(), LEN);
            comm.broadcast(&mut buffer, 1).unwrap();
            assert!(has_pattern(1, &buffer));
            drop(buffer);

            let part = pattern(comm.rank(), LEN / 2);
            if let Some(all) = comm.gather(&part, 0).unwrap() {
                assert_eq!(all.len(), LEN);
                assert!(has_pattern(0, &all[..LEN / 2]) && has_pattern(1, &all[LEN / 2..]));
            }
            let all = comm.all_gather_v(&part).unwrap();
            assert_eq!(all.values().len(), LEN);
            assert!(has_pattern(0, all.part(0)) && has_pattern(1, all.part(1)));
        });
    }
}
