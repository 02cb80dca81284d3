//! Files as people save them give what a clean one gives.

use allhands::aggregate::Split;
use allhands::table::{Options, Table};
use allhands::{Config, blocking};
use encoding_rs::{WINDOWS_1251, WINDOWS_1252};

use crate::{Contents, Folder, gzipped, read_alone};

const CLEAN: &str = "town,height,count\nZürich,1.5,1200\nBern,NA,7\nZürich,-2.25,\n";

fn clean() -> Contents {
    let (contents, notes) = read_alone(CLEAN, "").unwrap();
    assert_eq!(notes, "");
    contents
}

#[track_caller]
fn assert_reads_clean(bytes: impl AsRef<[u8]>, flags: &str, note: &str) {
    let (contents, notes) = read_alone(bytes, flags).unwrap();
    assert_eq!(contents, clean());
    assert!(notes.contains(note) && notes.is_empty() == note.is_empty(), "{notes}");
}

fn names(contents: &Contents) -> Vec<&str> {
    contents.columns.iter().map(|column| column.name()).collect()
}

#[test]
fn a_clean_file() {
    let contents = clean();
    assert_eq!(names(&contents), ["town", "height", "count"]);
    assert_eq!(contents.columns[0].categories().unwrap(), ["Bern", "Zürich"]);
    assert_eq!(Vec::from_iter(contents.columns.iter().map(|column| column.missing())), [0, 1, 1]);
    let rows = [
        [Some(1.0), Some(1.5), Some(1200.0)],
        [Some(0.0), None, Some(7.0)],
        [Some(1.0), Some(-2.25), None],
    ];
    assert_eq!(contents.rows, rows);
}

#[test]
fn delimiters_line_ends_spaces_and_blank_rows() {
    for (from, to) in [
        (",", "\t"),
        (",", ";"),
        (",", "|"),
        (",", " , "),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", "\r\r\n"),
        ("\n", ",\n"),
        ("\nBern", "\n\n   \n,,\n\"\",\"\"\nBern"),
        ("Bern,NA", "\"Bern\", \"\" "),
        ("1.5", "\"1.5\""),
        ("-2.25,\nZ", "−2.25,\nZ"),
        ("\nZürich,-", "\nZu\u{308}rich,-"),
    ] {
        assert_reads_clean(CLEAN.replace(from, to), "", "");
    }
    assert_reads_clean(CLEAN.trim_end(), "", "");
    assert_reads_clean(CLEAN.replace(',', "~"), "--delimiter ~", "");
}

#[test]
fn decimal_commas_and_thousands() {
    let european = CLEAN.replace(',', ";").replace('.', ",");
    assert_reads_clean(&european, "", "");
    assert_reads_clean(european.replace("1200", "1\u{a0}200"), "", "");
    assert_reads_clean(european.replace("1200", "1.200"), "", "\"1.200\" is read as thousands");
    assert_reads_clean(CLEAN.replace("1200", "\"1,200.00\""), "", "");
    assert_reads_clean(CLEAN.replace("1.5", "\"1,5\"").replace("-2.25", "\"-2,25\""), "", "");

    for (flags, value) in [("--decimal .", 1.2), ("--decimal ,", 1200.0)] {
        assert_eq!(read_alone("a;b\n1.200;1\n", flags).unwrap().0.rows[0][0], Some(value));
    }
}

#[test]
fn encodings_and_gzip() {
    let marked = format!("\u{feff}{CLEAN}");
    assert_reads_clean(&marked, "", "");
    assert_reads_clean(WINDOWS_1252.encode(CLEAN).0, "", "read as Windows-1252");
    for text in [CLEAN, &marked] {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<u8> = text.encode_utf16().flat_map(order).collect();
            assert_reads_clean(&bytes, "", "");
            assert_reads_clean(gzipped(&bytes), "", "");
        }
    }
    let (first, rest) = CLEAN.as_bytes().split_at(30);
    assert_reads_clean([gzipped(first), gzipped(rest)].concat(), "", "");

    let russian = read_alone(WINDOWS_1251.encode("город\nОмск\n").0, "--encoding cp1251");
    assert_eq!(russian.unwrap().0.columns[0].categories().unwrap(), ["Омск"]);
}

#[test]
fn lines_above_the_header() {
    for (above, header_line) in [
        ("Towns of 2024\n", 2),
        ("Towns,,\n,,\n", 3),
        ("sep=,\n", 2),
        ("# made by a script, twice\n", 2),
        ("Exported,2024-01-01\nRows,3\n\n", 4),
    ] {
        let note = format!("line {header_line}: this is the header");
        assert_reads_clean(format!("{above}{CLEAN}"), "", &note);
    }
    assert_reads_clean(format!("a,b,\"c\n{CLEAN}"), "--skip-lines 1", "");
}

#[test]
fn headers_that_are_absent_or_partly_blank() {
    let (bare, note) = read_alone("1,2\n3,4\n", "").unwrap();
    assert_eq!((names(&bare), bare.rows.len()), (vec!["column 1", "column 2"], 2));
    assert!(note.contains("line 1: this row is all numbers"), "{note}");

    assert_eq!(names(&read_alone("land,2019\nx,4\n", "--header yes").unwrap().0), ["land", "2019"]);
    assert_eq!(read_alone("iris,1\nrose,4\n", "--header no").unwrap().0.rows.len(), 2);
    assert_eq!(names(&read_alone(",mass\n0,4.5\n", "").unwrap().0), ["column 1", "mass"]);
    assert_eq!(read_alone("a,b\n", "").unwrap().0.rows.len(), 0);
}

#[test]
fn a_last_column_without_a_name_is_kept_if_it_has_values() {
    let (contents, _) = read_alone("group,score,,\na,1,2,\nb,3,,\n", "").unwrap();
    assert_eq!(names(&contents), ["group", "score", "column 3"]);
    assert_eq!(contents.rows[0], [Some(0.0), Some(1.0), Some(2.0)]);
}

#[test]
fn a_first_row_of_words_is_never_dropped_without_a_note() {
    for (text, rows, note) in [
        ("low,red\nhigh,red\nlow,blue\n", 3, "line 1: each word here recurs"),
        ("low,NA\nhigh,1\nlow,2\n", 3, "line 1: each word here recurs"),
        ("mid,red\nhigh,red\nlow,blue\n", 2, "line 1: this row of words is taken as the header"),
        ("size,hue\nlow,red\nsize,hue\nlow,red\n", 3, "is taken as the header"),
    ] {
        let (contents, notes) = read_alone(text, "").unwrap();
        assert_eq!(contents.rows.len(), rows, "{text}");
        assert!(notes.contains(note), "{notes}");
        assert_eq!(read_alone(text, "--header no").unwrap().1, "");
    }
}

#[test]
fn columns_that_are_parted_by_spaces() {
    let read = |text: &str| {
        let (folder, mut options) = (Folder::new(), Options::default());
        options.delimiter = Some(' ');
        let comm = blocking::Communicator::join(Config::default()).unwrap();
        let table = Table::open(&comm, [folder.write("t", text)], Split::Rows, options).unwrap();
        crate::contents(&comm, &table).unwrap()
    };
    let padded =
        "town    height  count\nZürich    1.5 \t 1200 \n \"Bern\"    NA     7\nZürich  -2.25  NA\n";
    assert_eq!(read(padded), clean());
    assert_eq!(read(&CLEAN.replace("NA", "").replace(',', " ")), clean());
    let rows = [[Some(1.5), Some(20.0)], [Some(12.5), Some(3.0)]];
    assert_eq!(read(" 1.5  20.0 \n12.5   3.0 \n").rows, rows);

    let error = read_alone("town   height\nAarau     1.5\nBern      2.5\n", "").unwrap_err();
    assert!(error.to_string().contains("pass --delimiter ' '"), "{error}");
}

#[test]
fn quoted_cells_keep_delimiters_quotes_and_line_breaks() {
    let text = "n,say\n1, \"a, b\"\n2,\"\"\"c\"\"\r\n\r\nd\"\n3,5\" nail\n";
    let (contents, _) = read_alone(text, "").unwrap();
    assert_eq!(contents.columns[1].categories().unwrap(), ["\"c\"\n\nd", "5\" nail", "a, b"]);
}

#[test]
fn numbers_among_many_words_are_categories_too() {
    let models = ('a'..='l').map(|letter| format!("model {letter}\n")).collect::<String>();
    let (contents, note) = read_alone(format!("car\n911\n{models}0911\n"), "").unwrap();
    assert!(note.contains(r#"line 2: "911" is text, like most of column "car""#), "{note}");
    assert_eq!(contents.columns[0].categories().unwrap()[..3], ["0911", "911", "model a"]);
    assert_eq!((contents.rows[0][0], contents.rows[13][0]), (Some(1.0), Some(0.0)));
}

#[test]
fn options_settle_what_a_word_among_numbers_means() {
    let text = CLEAN.replace("NA", "unknown");
    assert_reads_clean(&text, "--missing unknown", "");
    let (contents, _) = read_alone(&text, "--categorical Height --ignore town").unwrap();
    assert_eq!(contents.columns[0].categories().unwrap(), ["-2.25", "1.5", "unknown"]);
    assert_eq!(names(&read_alone(&text, "--columns count,town").unwrap().0), ["town", "count"]);
}

#[test]
fn categories_that_differ_only_in_case_are_pointed_out() {
    let (_, note) = read_alone("town\nBern\nbern\n", "").unwrap();
    assert!(note.contains(r#"both "Bern" and "bern""#), "{note}");
}

#[test]
fn libsvm() {
    let text = "# two features\n0\n+1 qid:4 3:0.5 1:2 # a comment\n\n-1\t1:1.234\n";
    let (contents, _) = read_alone(text, "").unwrap();
    assert_eq!(names(&contents), ["label", "1", "2", "3"]);
    assert_eq!(contents.rows[1], [Some(1.0), Some(2.0), None, Some(0.5)]);
    assert_eq!(contents.rows[2], [Some(-1.0), Some(1.234), None, None]);
    assert_eq!(names(&read_alone("cat 1:?\ndog 1:2\n", "").unwrap().0), ["label", "1"]);
    assert_eq!(names(&read_alone("1 0:1 1:1\n", "--ignore label").unwrap().0), ["0", "1"]);
}
