//! Files that cannot be read, or could be read in two ways, are refused by file, line and cause.

use allhands::ErrorKind;

use crate::{gzipped, read_alone};

#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, flags: &str, text: &str) {
    let error = read_alone(bytes, flags).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains(text), "{error}");
}

#[test]
fn a_stray_word_does_not_retype_a_column() {
    let text = "a,b\r\n\r\n1,\"x\r\ny\"\r\n2,z\r\noops,z\r\n";
    assert_refused(text, "", r#"t.csv, line 6: "oops" is not a number, unlike most of column "a""#);
    assert_refused("a\nx\nx\nx\n5\n", "", r#"line 5: "5" is a number among the words"#);
    assert_refused("a\n$5\n$6\n", "", r#"line 2: "$5" in column "a" is a number with a unit"#);
    assert_refused("a,b\n1,2\na,b\n3,4\n", "", r#"line 3: "a" is not a number"#);
}

#[test]
fn numbers_that_could_mean_two_things() {
    assert_refused("a;b\n1;1.234\n", "", r#"line 2: "1.234" may have decimals or thousands"#);
    assert_refused("a\tb\n1\t1,234\n", "", r#"line 2: "1,234" may have decimals or thousands"#);
    assert_refused(
        "a;b\n1,5;2\n3;4.5\n",
        "",
        r#"line 3: "4.5" has another decimal mark than "1,5""#,
    );
    assert_refused("a\n1.5\n", "--decimal ,", r#"line 2: "1.5" is not a number with the mark"#);
    assert_refused("a\n1,5\n2,5\n", "", "line 2: the number of cells is 2 here and 1 on line 1");
}

#[test]
fn numbers_out_of_range() {
    assert_refused("a\n1\n-inf\n", "", r#"line 3: "-inf" in column "a" is not finite"#);
    assert_refused("a\n1e39\n", "", r#"line 2: "1e39" in column "a" is not finite"#);
}

#[test]
fn weights_that_mean_nothing() {
    assert_refused("a,w\n1,-1\n", "--weight w", r#"line 2: "-1" in column "w" is a negative"#);
    assert_refused("a,w\n1,1\n2,NA\n", "--weight w", "line 3: the weight is missing");
    assert_refused("a,w\n1,x\n", "--weight w", r#"line 2: "x" is in the weight column"#);
    assert_refused("a,w\n1,1\n", "--weight v", r#"there is no column "v"; there are "a", "w""#);
    assert_refused("w,w\n1,1\n", "--weight w", r#"several columns are "w""#);
}

#[test]
fn rows_that_do_not_fit() {
    assert_refused("a,b\n1,2\n3\n4,5\n", "", "line 3: the number of cells is 1 here and 2");
    assert_refused("a,b\n1,2\n3,4,5\n6,7\n", "", "line 3: the number of cells is 3 here and 2");
    assert_refused("iris,1\nrose,4\n", "", "line 1: with both \"iris\" and \"1\"");
    assert_refused("a b c\n1 2 3\n4 5 6\n", "", "parted by spaces");

    let totals = "town,n\nBern,1\nBiel,2\nTotal,3\n";
    assert_refused(totals, "", "line 4: this looks like a row of totals");
    assert_eq!(read_alone(totals, "--keep-totals").unwrap().0.rows.len(), 3);
}

#[test]
fn a_stray_quote_does_not_swallow_rows() {
    assert_refused("a,b\n1,x\n2,\"y\n3,z\n", "", "line 3: a cell opens with a quote");
    assert_refused("a,b\n1,\"x\n2,y\n3,\"z\"\n", "", "line 2: a cell opens with a quote");
}

#[test]
fn files_that_are_not_whole_text() {
    assert_refused("", "", "t.csv: the file has no header and no rows");
    assert_refused(b"PK\x03\x04...", "", "t.csv: this is a zip archive or a workbook");
    assert_refused("a,b\n1,x\0\n", "", "line 2: there is a NUL byte");
    assert_refused(b"a\n\xc3\xa9\n\xe9\n", "", "line 3: the file is partly UTF-8");
    assert_refused(b"\xff\xfea\0\n\0\0\xd8\n\0", "", "line 2: this is not valid UTF-16LE");
    let packed = gzipped("a\n1\n2\n3\n4\n5\n".as_bytes());
    assert_refused(&packed[..packed.len() - 4], "", "t.csv, line ");
}

#[test]
fn bad_libsvm() {
    assert_refused("1 1:1\n0 2:1 oops\n", "", r#"line 2: "oops" is not index:value"#);
    assert_refused("1 1:1 2:1 1:3\n", "", "line 1: index 1 is given twice");
    assert_refused("1,2 1:1\n", "", "line 1: a row must start with one label");
    assert_refused("1 1:1\n1 1:x\n", "", r#"line 2: "x" is not a number"#);
}

#[test]
fn limits() {
    assert_refused("1 2000000:1\n", "", "line 1: index 2000000 is over the limit of 2000000");
    let wide = "a,".repeat(2_000_000) + "a";
    assert_refused(wide, "--delimiter ,", "line 1: this is over the limit of 2000000 columns");
    assert_refused("a".repeat((64 << 20) + 1), "", "line 1: the line is over the limit of 64 MiB");
    let ids: String = (0..1_000_002).map(|id| format!("id{id}\n")).collect();
    assert_refused(ids, "", "line 1000002: column \"id0\" is over the limit of 1000000 categories");
}

#[test]
fn a_files_text_cannot_steer_a_terminal() {
    assert_refused("a\n1\n2\n\"\x1b[2J\nx\"\n", "", r#"line 4: "\u{1b}[2J\nx" is not a number"#);
}

#[test]
fn any_damage_ends_in_a_result_or_a_message() {
    const DAMAGE: [&[u8]; 14] = [
        b",",
        b";",
        b"\t",
        b"\"",
        b"\n",
        b"\r",
        b" ",
        b":",
        b"#",
        b".",
        b"7",
        b"\xe9",
        b"\xef\xbb\xbf",
        b"",
    ];
    let samples = ["Title\n\na,b,c\n1.5,\"x y\",3\n,z,4\n", "1 1:2 3:4\n0 qid:1 2:5\n"];
    for seed in 0..600 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = samples[seed as usize % 2].as_bytes().to_vec();
        for _ in 0..rng.usize(1..5) {
            let start = rng.usize(..bytes.len());
            let end = bytes.len().min(start + rng.usize(..3));
            bytes.splice(start..end, rng.choice(DAMAGE).unwrap().iter().copied());
        }
        match read_alone(&bytes, "") {
            Ok((contents, _)) => {
                for (index, column) in contents.columns.iter().enumerate() {
                    let missing = contents.rows.iter().filter(|row| row[index].is_none()).count();
                    assert_eq!(missing as u64, column.missing(), "seed {seed}");
                }
            }
            Err(error) => {
                let text = error.to_string();
                assert!(text.contains("t.csv") && !text.contains("changed"), "seed {seed}: {text}");
            }
        }
    }
}
