//! Every collective, checked against its formula. `tests/xgboost` runs this on the stock server too.

use std::fmt::Debug;

use allhands::blocking::Communicator;
use allhands::{Element, ErrorKind, Op, Result};
use half::{bf16, f16};

pub fn check(comm: &Communicator) -> Result<()> {
    for len in [0, 1, 5, 70_000] {
        reductions(comm, len)?;
    }
    for root in 0..comm.world_size() {
        rooted(comm, root)?;
    }
    exchanges(comm)?;
    values(comm)?;
    unsupported(comm);
    assert_eq!(comm.newcomers()?, 0);
    comm.barrier()?;
    comm.close()
}

/// Numbers of both signs, small enough for any type to hold their sum exactly.
fn input(rank: usize, index: usize) -> i8 {
    ((5 * rank + 3 * index) % 11) as i8 - 4
}

fn reductions(comm: &Communicator, len: usize) -> Result<()> {
    macro_rules! integers {
        ($($number:ty),*) => {$(
            let cases: [(Op, fn($number, $number) -> $number); 6] = [
                (Op::Sum, <$number>::wrapping_add),
                (Op::Min, Ord::min),
                (Op::Max, Ord::max),
                (Op::BitAnd, |a, b| a & b),
                (Op::BitOr, |a, b| a | b),
                (Op::BitXor, |a, b| a ^ b),
            ];
            for (op, fold) in cases {
                reduction(comm, len, |x| x as $number, op, fold)?;
            }
        )*};
    }
    macro_rules! floats {
        ($($number:ty),*) => {$(
            reduction(comm, len, <$number>::from, Op::Sum, |a, b| a + b)?;
            reduction(comm, len, <$number>::from, Op::Min, <$number>::min)?;
            reduction(comm, len, <$number>::from, Op::Max, <$number>::max)?;
        )*};
    }
    integers!(i8, i16, i32, i64, u8, u16, u32, u64, usize);
    floats!(f16, bf16, f32, f64);
    Ok(())
}

fn reduction<T: Element + PartialEq + Debug>(
    comm: &Communicator,
    len: usize,
    convert: fn(i8) -> T,
    op: Op,
    fold: fn(T, T) -> T,
) -> Result<()> {
    let mut values: Vec<T> = (0..len).map(|index| convert(input(comm.rank(), index))).collect();
    comm.all_reduce(&mut values, op)?;
    for (index, value) in values.into_iter().enumerate() {
        let inputs = (0..comm.world_size()).map(|rank| convert(input(rank, index)));
        assert_eq!(Some(value), inputs.reduce(fold), "{op:?} of {}", std::any::type_name::<T>());
    }
    Ok(())
}

fn rooted(comm: &Communicator, root: usize) -> Result<()> {
    let (rank, n) = (comm.rank(), comm.world_size());
    let mut values = [rank; 3];
    comm.broadcast(&mut values, root)?;
    assert_eq!(values, [root; 3]);
    comm.broadcast(&mut [0u8; 0], root)?;

    let mut count = [1];
    comm.reduce(&mut count, Op::Sum, root)?;
    assert_eq!(count, [if rank == root { n } else { 1 }]);
    assert_eq!(comm.gather(&[rank], root)?, (rank == root).then(|| (0..n).collect()));

    // One more than the ranks, so rank 0 gets two.
    let dealt: Vec<usize> = (0..=n).collect();
    let hand = comm.scatter((rank == root).then_some(&dealt[..]), root)?;
    assert_eq!(hand, if rank == 0 { vec![0, 1] } else { vec![rank + 1] });

    let uneven: Vec<Vec<usize>> = (0..n).map(|r| vec![r; r]).collect();
    let at_root = (rank == root).then(|| uneven.clone());
    let gathered = comm.gather_v(&uneven[rank], root)?;
    assert_eq!(gathered.map(|it| it.parts().map(<[_]>::to_vec).collect()), at_root);
    assert_eq!(comm.scatter_v(Some(&uneven.concat()), &Vec::from_iter(0..n), root)?, uneven[rank]);
    assert_eq!(comm.gather_value(uneven[rank].clone(), root)?, at_root);
    assert_eq!(comm.scatter_value(at_root, root)?, uneven[rank]);

    let text = comm.broadcast_value((rank == root).then(|| "é".repeat(root)), root)?;
    assert_eq!(text, "é".repeat(root));
    Ok(())
}

fn exchanges(comm: &Communicator) -> Result<()> {
    let (rank, n) = (comm.rank(), comm.world_size());
    assert!(comm.all_gather(&[rank; 2])?.into_iter().eq((0..n).flat_map(|r| [r; 2])));
    assert!(comm.all_gather(&[0f32; 0])?.is_empty());

    let ragged = comm.all_gather_v(&vec![rank as u16; rank])?;
    assert!(ragged.parts().eq((0..n).map(|r| vec![r as u16; r])));
    assert_eq!(comm.all_gather_v(&[0u8; 0])?.values(), [0u8; 0]);

    let part = comm.reduce_scatter(&(0..=n).collect::<Vec<_>>(), Op::Sum)?;
    assert_eq!(part, if rank == 0 { vec![0, n] } else { vec![(rank + 1) * n] });

    let (mut inclusive, mut exclusive) = ([1, rank], [f16::ONE; 2]);
    comm.scan(&mut inclusive, Op::Sum)?;
    comm.exclusive_scan(&mut exclusive, Op::Sum)?;
    assert_eq!((inclusive, exclusive), ([rank + 1, (0..=rank).sum()], [f16::from(rank as u8); 2]));

    let label = |from: usize, to: usize| 100 * from + to;
    let outgoing: Vec<usize> = (0..n).map(|to| label(rank, to)).collect();
    assert!(comm.all_to_all(&outgoing)?.into_iter().eq((0..n).map(|from| label(from, rank))));

    let parcel = |from: usize, to: usize| vec![label(from, to); (from + 2 * to) % 3];
    let parcels: Vec<_> = (0..n).map(|to| parcel(rank, to)).collect();
    let counts: Vec<_> = parcels.iter().map(Vec::len).collect();
    let received = comm.all_to_all_v(&parcels.concat(), &counts)?;
    assert!(received.parts().eq((0..n).map(|from| parcel(from, rank))));

    let (mut first, mut second) = (vec![1; 5000], vec![2; 3000]);
    comm.all_reduce_many(&mut [&mut first, &mut [], &mut second], Op::Sum)?;
    assert_eq!((first, second), (vec![n; 5000], vec![2 * n; 3000]));
    Ok(())
}

fn values(comm: &Communicator) -> Result<()> {
    let names: Vec<String> = (0..comm.world_size()).map(|rank| "x".repeat(rank) + ",").collect();
    let ours = names[comm.rank()].clone();
    assert_eq!(comm.all_gather_value(ours.clone())?, names);
    assert_eq!(comm.all_reduce_value(ours, |lower, higher| lower + &higher)?, names.concat());
    Ok(())
}

fn unsupported(comm: &Communicator) {
    for refused in [
        comm.all_reduce(&mut [2], Op::Product),
        comm.send(&[0u8], 0, 0),
        comm.receive::<u8>(0, 0).map(drop),
        comm.split(0, 0).map(drop),
        comm.duplicate().map(drop),
    ] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
    }
}
