//! A memory limit for each query.
//!
//! SQLite's own limit covers the whole process, so one greedy query would fail its neighbours.
//! Instead its allocator is wrapped, and counts by thread: a query lives on one thread throughout.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{LazyLock, OnceLock};

use rusqlite::ffi;

thread_local! {
    /// Bytes that this thread's query may still take. `None` outside a query.
    static REMAINING: Cell<Option<isize>> = const { Cell::new(None) };
}

/// Limits this thread's memory in SQLite until it is dropped.
pub struct Budget(());

impl Budget {
    pub fn open(bytes: usize) -> Result<Self, String> {
        install_allocator()?;
        REMAINING.set(Some(bytes.try_into().unwrap_or(isize::MAX)));
        Ok(Self(()))
    }

    /// Counts memory that is held outside SQLite. False if it does not fit.
    pub fn take(&self, bytes: usize) -> bool {
        charge(bytes as isize)
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        REMAINING.set(None);
    }
}

/// A negative amount is a refund.
fn charge(bytes: isize) -> bool {
    match REMAINING.get() {
        Some(remaining) if bytes > remaining => return false,
        Some(remaining) => REMAINING.set(Some(remaining.saturating_sub(bytes))),
        None => {}
    }
    true
}

/// SQLite's own allocator.
struct Inner {
    malloc: unsafe extern "C" fn(c_int) -> *mut c_void,
    realloc: unsafe extern "C" fn(*mut c_void, c_int) -> *mut c_void,
    free: unsafe extern "C" fn(*mut c_void),
    size: unsafe extern "C" fn(*mut c_void) -> c_int,
}

static INNER: OnceLock<Inner> = OnceLock::new();

/// Must come before any other use of SQLite in the process.
pub fn install_allocator() -> Result<(), String> {
    static INSTALLED: LazyLock<Option<()>> = LazyLock::new(|| {
        // SAFETY: all zeroes is a valid table of methods. Both options take a pointer to one, which
        // SQLite copies to or from. Once SQLite is in use it refuses both and changes nothing.
        unsafe {
            let mut methods: ffi::sqlite3_mem_methods = std::mem::zeroed();
            ffi::sqlite3_config(ffi::SQLITE_CONFIG_GETMALLOC, &raw mut methods);
            let inner = Inner {
                malloc: methods.xMalloc?,
                realloc: methods.xRealloc?,
                free: methods.xFree?,
                size: methods.xSize?,
            };
            INNER.set(inner).ok()?;
            methods.xMalloc = Some(malloc);
            methods.xRealloc = Some(realloc);
            methods.xFree = Some(free);
            let status = ffi::sqlite3_config(ffi::SQLITE_CONFIG_MALLOC, &raw const methods);
            (status == ffi::SQLITE_OK).then_some(())
        }
    });
    INSTALLED.ok_or_else(|| "SQLite was in use before ferl could limit its memory".into())
}

// SQLite rounds each size before it asks, so that `Inner::size` gives back what was charged.

unsafe extern "C" fn malloc(bytes: c_int) -> *mut c_void {
    if !charge(bytes as isize) {
        return ptr::null_mut();
    }
    // SAFETY: SQLite's request goes unchanged to its own allocator.
    unsafe { (INNER.wait().malloc)(bytes) }
}

unsafe extern "C" fn realloc(block: *mut c_void, bytes: c_int) -> *mut c_void {
    let inner = INNER.wait();
    // SAFETY: SQLite passes only live blocks, and all of them came from `inner`.
    unsafe {
        if charge((bytes - (inner.size)(block)) as isize) {
            (inner.realloc)(block, bytes)
        } else {
            ptr::null_mut()
        }
    }
}

unsafe extern "C" fn free(block: *mut c_void) {
    let inner = INNER.wait();
    // SAFETY: SQLite passes only live blocks, and all of them came from `inner`.
    unsafe {
        charge(-(inner.size)(block) as isize);
        (inner.free)(block);
    }
}
