//! The planner's choices, against `choices.txt`. Ranks that chose differently would misread each
//! other's frames, so a line there changes only with the wire's version.

use std::fmt::Write;

use super::{Forced, in_place, planners};
use crate::algorithms::{Medium, Tuning};
use crate::call::Buffer;
use crate::protocol::collective::Kind;
use crate::protocol::signature::Signature;
use crate::reduce::{ElementType, Op};

#[test]
fn the_choices_are_those_of_this_wire_version() {
    let (mut lines, bytes) = (String::new(), vec![0u8; 1 << 25]);
    let layouts = [
        (Medium::Memory, &[0; 5][..]),
        (Medium::Memory, &[0; 2]),
        (Medium::Memory, &[0; 4]),
        (Medium::Memory, &[0; 9]),
        (Medium::Loopback, &[0; 8]),
        (Medium::Network, &[0, 1, 2, 3, 4, 5]),
        (Medium::Network, &[0, 0, 1, 1]),
    ];
    for (medium, hosts) in layouts {
        let tuning = Tuning::for_medium(medium);
        writeln!(lines, "hosts {hosts:?}, {tuning:?}").unwrap();
        let planner = planners(hosts, tuning, Forced::Auto, false).swap_remove(0);
        for kind in [Kind::AllReduce, Kind::Broadcast, Kind::AllGather, Kind::ReduceScatter] {
            let mut last = "";
            for len in (0..=25).map(|power| 1 << power) {
                let mut buffers = in_place(&bytes[..len]);
                buffers.input = Buffer::owned(bytes[..len].to_vec());
                let signature = Signature::new(kind, ElementType::U8, len as u64);
                let name =
                    planner.plan(&Signature { op: Some(Op::Sum), ..signature }, &buffers).name;
                if std::mem::replace(&mut last, name) != name {
                    writeln!(lines, "  {kind} from {len}: {name}").unwrap();
                }
            }
        }
    }
    assert!(lines == include_str!("choices.txt"), "they are now:\n{lines}");
}
