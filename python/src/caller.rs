//! Finds the line of the user's program that is making a call, for errors to show.

use std::collections::BTreeMap;

use allhands::binding::ForeignLine;
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

/// The packages whose frames are skipped in the search for the user's line.
const GO_BETWEENS: [&str; 4] = ["allhands", "torch", "contextlib", "typing_extensions"];
/// The most entries in the cache. Entries are never freed, and a program can compile new code without
/// end.
const MAX_LINES: usize = 65_536;

static UNKNOWN: ForeignLine = ForeignLine("an unknown Python line");

/// What the cache knows of one instruction. It holds the code object so that no other code object gets
/// the same address. `line` is `None` if the code belongs to one of the [`GO_BETWEENS`].
struct Entry {
    _code: Py<PyAny>,
    line: Option<&'static ForeignLine>,
}

/// The cache. Its key is the code object's address and the instruction's offset, which are quicker to
/// get than a line number.
static LINES: Mutex<BTreeMap<(usize, isize), Entry>> = Mutex::new(BTreeMap::new());

pub fn line(py: Python<'_>) -> &'static ForeignLine {
    static GET_FRAME: PyOnceLock<(Py<PyAny>, Py<PyTuple>)> = PyOnceLock::new();
    let get_frame = GET_FRAME.get_or_try_init(py, || {
        // Frame 0 is always a method of our own package.
        PyResult::Ok((
            py.import("sys")?.getattr("_getframe")?.unbind(),
            PyTuple::new(py, [1])?.unbind(),
        ))
    });
    let frame = get_frame.and_then(|(function, depth)| function.bind(py).call1(depth.bind(py)));
    frame.map_or(&UNKNOWN, line_from)
}

pub fn line_from(frame: Bound<'_, PyAny>) -> &'static ForeignLine {
    find(frame).unwrap_or(&UNKNOWN)
}

fn find(mut frame: Bound<'_, PyAny>) -> PyResult<&'static ForeignLine> {
    while !frame.is_none() {
        if let Some(line) = line_of(&frame)? {
            return Ok(line);
        }
        frame = frame.getattr(intern!(frame.py(), "f_back"))?;
    }
    Ok(&UNKNOWN)
}

fn line_of(frame: &Bound<'_, PyAny>) -> PyResult<Option<&'static ForeignLine>> {
    let code = frame.getattr(intern!(frame.py(), "f_code"))?;
    let key = (code.as_ptr().addr(), frame.getattr(intern!(frame.py(), "f_lasti"))?.extract()?);
    match &*LINES.lock() {
        lines if let Some(entry) = lines.get(&key) => return Ok(entry.line),
        lines if lines.len() >= MAX_LINES => return Ok(Some(&UNKNOWN)),
        _ => {}
    }
    let module = frame.getattr("f_globals")?.call_method1("get", ("__name__", ""))?.to_string();
    let is_go_between = module.split('.').next().is_some_and(|name| GO_BETWEENS.contains(&name));
    let text = format!("{}:{}", code.getattr("co_filename")?, frame.getattr("f_lineno")?);
    let line = (!is_go_between).then(|| &*Box::leak(Box::new(ForeignLine(text.leak()))));
    Ok(LINES.lock().entry(key).or_insert(Entry { _code: code.unbind(), line }).line)
}
