//! `Op::Average`, in each call that reduces.

use allhands::{ErrorKind, Op};
use half::{bf16, f16};

use crate::support::{Fabric, run};

#[test]
fn an_average_is_the_sum_divided_once_and_only_where_the_result_goes() {
    run(Fabric::Memory, 3, |comm| {
        let own = (comm.rank() + 1) as f32;
        let (mut short, mut long) = ([own; 3], vec![own; 300_000]);
        comm.all_reduce_many(&mut [&mut short, &mut [], &mut long], Op::Average).unwrap();
        assert!(short.iter().chain(&long).all(|&it| it == 2.0));

        let mut values = [f64::from(own)];
        comm.reduce(&mut values, Op::Average, 2).unwrap();
        assert_eq!(values, [[1.0, 2.0, 2.0][comm.rank()]]);
        assert_eq!(
            comm.reduce_scatter(&[f16::from_f32(own); 3], Op::Average).unwrap(),
            [f16::from_f32(2.0)]
        );
        assert_eq!(
            comm.reduce_scatter(&[bf16::from_f32(own); 3], Op::Average).unwrap(),
            [bf16::from_f32(2.0)]
        );
    });
}

#[test]
fn an_average_is_of_floats_and_does_not_match_a_sum() {
    run(Fabric::Memory, 2, |comm| {
        let error = comm.all_reduce(&mut [1], Op::Average).unwrap_err();
        assert!(error.to_string().contains("Average is not defined for i32"), "{error}");
    });
    run(Fabric::Memory, 2, |comm| {
        let error = comm.all_reduce(&mut [1.0], [Op::Sum, Op::Average][comm.rank()]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
    });
}
