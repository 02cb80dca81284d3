//! The functions that we need of LightGBM's shared library, which its Python package has loaded.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

/// Combines `len` bytes of the first buffer into the second, in items of `item_size`.
pub type Reducer = unsafe extern "C" fn(*const u8, *mut u8, item_size: c_int, len: i32);
/// The arguments of this callback and of [`AllGather`] are named in the module `callbacks`.
pub type ReduceScatter = unsafe extern "C-unwind" fn(
    *mut u8,
    i32,
    c_int,
    *const i32,
    *const i32,
    c_int,
    *mut u8,
    i32,
    &Reducer,
);
pub type AllGather =
    unsafe extern "C-unwind" fn(*const u8, i32, *const i32, *const i32, c_int, *mut u8, i32);

type Init = extern "C" fn(size: c_int, rank: c_int, ReduceScatter, AllGather) -> c_int;
type Free = extern "C" fn() -> c_int;
type Throw = unsafe extern "C-unwind" fn(*const c_char) -> !;

/// `std::__throw_runtime_error` in libstdc++ and in libc++.
const THROW_NAMES: [&CStr; 2] =
    [c"_ZSt21__throw_runtime_errorPKc", c"_ZNSt3__121__throw_runtime_errorEPKc"];

static LIBRARY: OnceLock<Library> = OnceLock::new();

pub struct Library {
    /// Gives LightGBM the network of this thread. It fails only if it cannot allocate a megabyte, and
    /// then LightGBM refuses to train in parallel.
    pub init: Init,
    pub free: Free,
    pub uses_libstdcxx: bool,
    throw: Throw,
}

impl Library {
    /// A process has one copy of LightGBM's package, so later calls ignore `path` and return that library.
    pub fn open(path: &CStr) -> Result<&'static Self, String> {
        if let Some(library) = Self::opened() {
            return Ok(library);
        }
        // SAFETY: the path is a C string, and with `RTLD_NOLOAD` no code runs. It is never closed.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        if library.is_null() {
            return Err(format!("LightGBM has not been loaded from {path:?}"));
        }
        let find = |names: &[&CStr]| {
            // SAFETY: the library is open, and the name is a C string.
            let mut found = names.iter().map(|name| unsafe { libc::dlsym(library, name.as_ptr()) });
            found.find(|it| !it.is_null()).ok_or_else(|| format!("{path:?} has no {:?}", names[0]))
        };
        let (init, free) =
            (find(&[c"LGBM_NetworkInitWithFunctions"])?, find(&[c"LGBM_NetworkFree"])?);
        let throw = find(&THROW_NAMES)?;
        // SAFETY: these are the types in LightGBM's `c_api.h` and `meta.h`, and in the C++ libraries.
        let functions = unsafe {
            Self {
                init: transmute::<*mut c_void, Init>(init),
                free: transmute::<*mut c_void, Free>(free),
                uses_libstdcxx: find(&THROW_NAMES[..1]).is_ok(),
                throw: transmute::<*mut c_void, Throw>(throw),
            }
        };
        Ok(LIBRARY.get_or_init(|| functions))
    }

    pub fn opened() -> Option<&'static Self> {
        LIBRARY.get()
    }

    /// Throws a C++ exception, as LightGBM's own sockets do when they fail. Its C interface catches that,
    /// whereas catching a Rust panic would abort the process.
    ///
    /// # Safety
    ///
    /// LightGBM must have called us, and no Rust frame since then may catch panics.
    pub unsafe fn throw(&self, text: &CStr) -> ! {
        // SAFETY: it copies the text, and unwinds only through frames that allow it.
        unsafe { (self.throw)(text.as_ptr()) }
    }
}
