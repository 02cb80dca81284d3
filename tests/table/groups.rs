//! Several ranks, and several files.

use allhands::aggregate::Split;
use allhands::table::Table;
use allhands::{ErrorKind, Op, Result};

use crate::{Contents, Folder, contents, on_ranks, options, read_alone};

const TEXT: &str = "town,a,b,c\nBern,1,2,3\nBiel,4,5,6\n\nChur,7,,9\nAarau,10,11,12\n";

/// Each rank opens a file of its own with the given text.
fn read_on_ranks(texts: &[&str], split: Split, flags: &str) -> Vec<Result<Contents>> {
    let folder = Folder::new();
    on_ranks(texts.len(), |comm| {
        let file = folder.write(&format!("{}.csv", comm.rank()), texts[comm.rank()]);
        let table = Table::open(comm, [file], split, options(flags));
        let read = table.and_then(|table| contents(comm, &table));
        assert_eq!(comm.all_gather(&[1u8]).unwrap().len(), texts.len(), "the group goes on");
        read
    })
}

#[track_caller]
fn assert_all_fail(reads: Vec<Result<Contents>>, kind: ErrorKind, ranks: &[usize], text: &str) {
    for error in reads.into_iter().map(Result::unwrap_err) {
        assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{error}");
        assert!(error.to_string().contains(text), "{error}");
    }
}

#[test]
fn ranks_deal_out_the_rows_and_share_one_dictionary() {
    let whole = read_alone(TEXT, "").unwrap().0;
    for ranks in [3, 5] {
        for (rank, read) in read_on_ranks(&vec![TEXT; ranks], Split::Rows, "").iter().enumerate() {
            let read = read.as_ref().unwrap();
            assert_eq!(read.columns, whole.columns);
            assert!(read.rows.iter().eq(whole.rows.iter().skip(rank).step_by(ranks)));
        }
    }
}

#[test]
fn ranks_divide_the_columns_in_order() {
    let whole = read_alone(TEXT, "").unwrap().0;
    for ranks in [2, 6] {
        let reads = read_on_ranks(&vec![TEXT; ranks], Split::Columns, "");
        let parts: Vec<Contents> = reads.into_iter().map(Result::unwrap).collect();
        assert!(parts.iter().all(|part| part.columns.len() <= 2));
        assert!(parts.iter().flat_map(|part| &part.columns).eq(&whole.columns));
        for (index, row) in whole.rows.iter().enumerate() {
            assert!(parts.iter().flat_map(|part| &part.rows[index]).eq(row));
        }
    }
}

#[test]
fn in_a_vertical_split_only_rank_0_gets_labels() {
    let folder = Folder::new();
    let file = folder.write("t.csv", TEXT);
    let sums = on_ranks(2, |comm| {
        let mut options = options("--weight c");
        options.label = Some("a".to_owned());
        let table = Table::open(comm, [&file], Split::Vertical, options).unwrap();
        let (mut labels, mut weights) = (0.0, 0.0);
        let add = |row: &allhands::table::Row| {
            labels += row.label.unwrap_or(0.0);
            weights += row.weight;
        };
        table.read(comm, add).unwrap();
        (table.label().is_some(), table.columns().len(), labels, weights)
    });
    assert_eq!(sums, [(true, 1, 22.0, 30.0), (false, 1, 0.0, 30.0)]);
}

#[test]
fn own_files_are_read_whole_with_one_dictionary() {
    let texts = ["x,town\n1,Chur\n2,Bern\n", "x;town\n", "x\ttown\n3\tAarau\n"];
    let reads = read_on_ranks(&texts, Split::Rows, "--own-files");
    let rows: Vec<_> = reads.into_iter().map(|read| read.unwrap().rows.concat()).collect();
    assert_eq!(rows, [&[1.0, 2.0, 2.0, 1.0].map(Some)[..], &[], &[3.0, 0.0].map(Some)]);
}

#[test]
fn own_files_of_a_column_split_have_their_own_columns() {
    let texts = ["a,id\n1,7\n2,8\n", "b\n3\n4\n"];
    let reads = read_on_ranks(&texts, Split::Columns, "--own-files --ignore id");
    let rows: Vec<_> = reads.into_iter().map(|read| read.unwrap().rows.concat()).collect();
    assert_eq!(rows, [[1.0, 2.0].map(Some), [3.0, 4.0].map(Some)]);

    let misspelt = read_on_ranks(&texts, Split::Columns, "--own-files --ignore ib");
    assert_all_fail(misspelt, ErrorKind::InvalidInput, &[], "no rank has a column \"ib\"");
    let uneven = read_on_ranks(&[texts[0], "c\n5\n", texts[1]], Split::Columns, "--own-files");
    assert_all_fail(uneven, ErrorKind::Mismatch, &[1], "rank 1 has 1 rows, not 2");
}

#[test]
fn own_files_must_fit_together() {
    let renamed = read_on_ranks(&["a,b\n1,2\n", "a,c\n1,2\n"], Split::Rows, "--own-files");
    assert_all_fail(renamed, ErrorKind::InvalidInput, &[], r#"1.csv: column 2 is "c", not "b""#);
    let retyped = read_on_ranks(&["a\n1\n2\n", "a\nx\n"], Split::Rows, "--own-files");
    assert_all_fail(retyped, ErrorKind::InvalidInput, &[], r#"1.csv, line 2: "x" is not a number"#);
}

#[test]
fn ranks_that_see_different_files_fail() {
    for other in [TEXT.replace("12", "13"), TEXT.replace("12", "120")] {
        let reads = read_on_ranks(&[TEXT, TEXT, &other], Split::Rows, "");
        assert_all_fail(reads, ErrorKind::Mismatch, &[2], "rank 2 has other contents in");
    }
}

#[test]
fn a_bad_row_on_one_rank_fails_all() {
    for (bad, cause) in [("Biel,4", "the number of cells"), ("Biel,inf,5,6", "\"inf\"")] {
        let text = TEXT.replace("Biel,4,5,6", bad);
        let reads = read_on_ranks(&[&text[..]; 3], Split::Rows, "");
        assert_all_fail(reads, ErrorKind::InvalidInput, &[1], &format!("1.csv, line 3: {cause}"));
    }
}

#[test]
fn ranks_that_differ_in_options_fail() {
    let folder = Folder::new();
    let file = folder.write("t.csv", TEXT);
    let reads = on_ranks(3, |comm| {
        let flags = if comm.rank() == 0 { "--weight a" } else { "" };
        let opened = Table::open(comm, [&file], Split::Rows, options(flags));
        comm.all_reduce(&mut [1][..], Op::Sum).unwrap();
        opened.and_then(|table| contents(comm, &table))
    });
    assert_all_fail(reads, ErrorKind::Mismatch, &[0], "rank 0 has other options");
}

#[test]
fn files_follow_each_other_and_may_not_change() {
    let folder = Folder::new();
    let files = [folder.write("1.csv", "a\n1\n"), folder.write("2.csv", "a\n2\n")];
    on_ranks(1, |comm| {
        let table = Table::open(comm, &files, Split::Rows, options("")).unwrap();
        assert_eq!(contents(comm, &table).unwrap().rows, [[Some(1.0)], [Some(2.0)]]);
        folder.write("2.csv", "a\n3\n");
        let error = contents(comm, &table).unwrap_err().to_string();
        assert!(error.ends_with("2.csv: the file changed while it was being read"), "{error}");
    });
}
