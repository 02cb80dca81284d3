//! A file as numbered lines of text, whatever its compression, encoding and line ends.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::Crc;
use flate2::read::MultiGzDecoder;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::MAX_LINE_BYTES;
use super::fault::{Problem, file_name};

const BUFFER_BYTES: usize = 64 << 10;

/// Files that get mistaken for text, by their first bytes.
const NOT_TEXT: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "a zip archive or a workbook"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook"),
    (b"PAR1\x15", "a Parquet file"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zXZ", "compressed with xz"),
    (b"BZh91AY", "compressed with bzip2"),
];

/// Tells files apart by the bytes read from them so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    pub bytes: u64,
    pub checksum: u32,
}

/// The count and checksum of the bytes read so far. They are shared, because the decoders that wrap the
/// file give no access to it.
type ReadSoFar = Arc<Mutex<(u64, Crc)>>;

struct Tallied(File, ReadSoFar);

impl Read for Tallied {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let (bytes, crc) = &mut *self.1.lock();
        *bytes += count as u64;
        crc.update(&buffer[..count]);
        Ok(count)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Decoding {
    /// The encoding is still unknown, since the file has had only ASCII so far.
    Open,
    Utf8,
    Windows1252,
    /// A decoder has already turned the input from this encoding into UTF-8.
    From(&'static Encoding),
}

pub(super) struct Lines {
    input: BufReader<Box<dyn Read>>,
    name: String,
    tally: ReadSoFar,
    decoding: Decoding,
    raw: Vec<u8>,
    after_carriage_return: bool,
    number: u64,
}

impl Lines {
    /// If the file has a byte-order mark, the mark decides the encoding, whatever `encoding` says.
    pub fn open(path: &Path, encoding: Option<&'static Encoding>) -> Result<Self, Problem> {
        let name = file_name(path);
        let fail = |cause: io::Error| format!("{name}: {cause}");
        let tally = ReadSoFar::default();
        let file = Tallied(File::open(path).map_err(fail)?, tally.clone());
        let (mut start, mut input) = peek(file).map_err(fail)?;
        if start.starts_with(b"\x1f\x8b") {
            (start, input) = peek(MultiGzDecoder::new(input)).map_err(fail)?;
        }
        if let Some((_, what)) = NOT_TEXT.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(format!("{name}: this is {what}; only text is read, plain or gzipped"));
        }
        let unmarked = match start[..] {
            [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
            [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
            _ => None,
        };
        let marked = Encoding::for_bom(&start).map(|(encoding, _)| encoding);
        let decoding = match marked.or(encoding).or(unmarked) {
            None => Decoding::Open,
            Some(encoding) if encoding == UTF_8 => Decoding::Utf8,
            Some(encoding) => {
                let mut decoder = DecodeReaderBytesBuilder::new();
                input = Box::new(decoder.encoding(Some(encoding)).build(input));
                Decoding::From(encoding)
            }
        };
        let input = BufReader::with_capacity(BUFFER_BYTES, input);
        let raw = Vec::new();
        Ok(Self { input, name, tally, decoding, raw, after_carriage_return: false, number: 0 })
    }

    /// Puts the next line in `line`, without its end, or returns false at the end of the file.
    pub fn read(&mut self, line: &mut String) -> Result<bool, Problem> {
        self.number += 1;
        if !self.read_raw().map_err(|cause| self.fault(self.number, cause))? {
            self.number -= 1;
            return Ok(false);
        }
        line.clear();
        self.decode(line).map_err(|cause| self.fault(self.number, cause))?;
        Ok(true)
    }

    fn read_raw(&mut self) -> io::Result<bool> {
        self.raw.clear();
        loop {
            let available = self.input.fill_buf()?;
            let Some(&first) = available.first() else { return Ok(!self.raw.is_empty()) };
            if std::mem::take(&mut self.after_carriage_return) && first == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = memchr::memchr3(b'\n', b'\r', 0, available);
            let text = end.unwrap_or(available.len());
            self.raw.extend_from_slice(&available[..text]);
            if self.raw.len() > MAX_LINE_BYTES {
                let limit = MAX_LINE_BYTES >> 20;
                return Err(io::Error::other(format!("the line is over the limit of {limit} MiB")));
            }
            match end.map(|end| available[end]) {
                None => self.input.consume(text),
                Some(0) => return Err(io::Error::other("there is a NUL byte, which is not text")),
                Some(byte) => {
                    self.after_carriage_return = byte == b'\r';
                    self.input.consume(text + 1);
                    return Ok(true);
                }
            }
        }
    }

    fn decode(&mut self, line: &mut String) -> Result<(), String> {
        match (str::from_utf8(&self.raw), self.decoding) {
            (Ok(text), _) if text.is_ascii() => line.push_str(text),
            (Ok(text), Decoding::From(encoding)) if text.contains(char::REPLACEMENT_CHARACTER) => {
                return Err(format!("this is not valid {}", encoding.name()));
            }
            (Ok(text), Decoding::Open | Decoding::Utf8 | Decoding::From(_)) => {
                line.push_str(text.trim_start_matches('\u{feff}'));
                if self.decoding == Decoding::Open {
                    self.decoding = Decoding::Utf8;
                }
            }
            (Err(_), Decoding::Open | Decoding::Windows1252) => {
                line.push_str(&WINDOWS_1252.decode_without_bom_handling(&self.raw).0);
                self.decoding = Decoding::Windows1252;
            }
            _ => {
                let mixed = "the file is partly UTF-8 and partly not";
                return Err(format!("{mixed}; save it again, or name its --encoding"));
            }
        }
        Ok(())
    }

    /// The number of the latest line, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn guessed_windows_1252(&self) -> bool {
        self.decoding == Decoding::Windows1252
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let (bytes, crc) = &*self.tally.lock();
        Fingerprint { bytes: *bytes, checksum: crc.sum() }
    }

    pub fn fault(&self, line: u64, cause: impl Display) -> Problem {
        format!("{}, line {line}: {cause}", self.name)
    }
}

/// The first few bytes, and a reader that still starts with them.
fn peek(mut input: impl Read + 'static) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut start = Vec::new();
    input.by_ref().take(8).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(input))))
}
