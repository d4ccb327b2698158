//! The functions of NVIDIA's driver that ferl calls, with the prototypes of `cuda.h`.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null;

use ferl_base::Result;

/// A `CUfunction`, `CUstream` or `CUevent`, or an address on the host.
pub type Handle = *mut c_void;

const OUT_OF_MEMORY: i32 = 2;

macro_rules! functions {
    ($($field:ident = $symbol:ident($($parameter:ty),*);)*) => {
        /// Each function returns 0, or an error for [`Self::check`].
        #[derive(Clone, Copy)]
        pub struct Driver {
            $(pub(super) $field: unsafe extern "C" fn($($parameter),*) -> i32,)*
        }

        impl Driver {
            /// # Safety
            ///
            /// `find` gives the address of the function of that name, in a library that stays loaded.
            pub unsafe fn from_symbols(find: impl Fn(&str) -> Result<usize>) -> Result<Self> {
                // SAFETY: the caller vouches for the addresses.
                unsafe {
                    Ok(Self {$(
                        $field: std::mem::transmute::<usize, unsafe extern "C" fn($($parameter),*) -> i32>(
                            find(stringify!($symbol))?,
                        ),
                    )*})
                }
            }
        }
    };
}

functions! {
    error_text = cuGetErrorString(i32, *mut *const c_char);
    // Function, grid, block, shared bytes, stream, arguments and extras.
    launch = cuLaunchKernel(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *mut Handle, *mut Handle);
    allocate_pinned = cuMemHostAlloc(*mut Handle, usize, u32);
    free_pinned = cuMemFreeHost(Handle);
    upload = cuMemcpyHtoDAsync_v2(u64, Handle, usize, Handle);
    download = cuMemcpyDtoHAsync_v2(Handle, u64, usize, Handle);
    create_stream = cuStreamCreate(*mut Handle, u32);
    destroy_stream = cuStreamDestroy_v2(Handle);
    queue_wait = cuStreamWaitEvent(Handle, Handle, u32);
    create_event = cuEventCreate(*mut Handle, u32);
    destroy_event = cuEventDestroy_v2(Handle);
    record_event = cuEventRecord(Handle, Handle);
    wait = cuEventSynchronize(Handle);
    // This function is torch's, not the driver's.
    current_stream = aoti_torch_get_current_cuda_stream(i32, *mut Handle);
}

impl Driver {
    /// Fails unless `status` is a success. `subject` names what the call was for.
    pub(super) fn check(&self, status: i32, subject: impl std::fmt::Display) {
        match status {
            0 => {}
            OUT_OF_MEMORY => fail(format!("CUDA is out of memory for {subject}")),
            _ => fail(format!("{subject} failed: {} (CUDA error {status})", self.explain(status))),
        }
    }

    fn explain(&self, status: i32) -> String {
        let mut text = null();
        // SAFETY: the driver leaves a null, or the address of a static C string.
        unsafe {
            (self.error_text)(status, &mut text);
            let text = if text.is_null() { c"unknown" } else { CStr::from_ptr(text) };
            text.to_string_lossy().into_owned()
        }
    }
}

/// Fails as libtorch's operators do, so that one handler serves both.
pub(super) fn fail(cause: String) -> ! {
    std::panic::resume_unwind(Box::new(cause))
}
