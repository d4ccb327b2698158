//! Calls an operator that tch lacks, through torch's stable C interface.

use std::ffi::{CStr, c_char};
use std::mem::ManuallyDrop;

use tch::Tensor;

/// The torch whose encoding of values this file follows: 2.11.
const ENCODING: u64 = 2 << 56 | 11 << 48;

unsafe extern "C" {
    fn torch_call_dispatcher(
        name: *const c_char,
        overload: *const c_char,
        stack: *mut u64,
        version: u64,
    ) -> i32;

    /// C++'s `operator new`, since torch deletes the box of an optional value.
    #[link_name = "_Znwm"]
    fn operator_new(bytes: usize) -> *mut u64;
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Tensor(&'a Tensor),
    Int(i64),
    Float(f64),
    Bool(bool),
    /// For a parameter of an optional type, such as `Tensor?`.
    Some(&'a Value<'a>),
    None,
}

impl Value<'_> {
    /// torch takes ownership of whatever this points to.
    fn encode(self) -> u64 {
        match self {
            Self::Tensor(tensor) => ManuallyDrop::new(tensor.shallow_clone()).as_ptr() as u64,
            // SAFETY: the new box has the size and the alignment of a u64.
            Self::Some(value) => unsafe {
                let boxed = operator_new(size_of::<u64>());
                boxed.write(value.encode());
                boxed as u64
            },
            Self::Int(value) => value as u64,
            Self::Float(value) => value.to_bits(),
            Self::Bool(value) => value.into(),
            Self::None => 0,
        }
    }
}

/// `None` if the operator fails. The interface has no way to return the reason, so torch prints it.
///
/// # Safety
///
/// `arguments` match every parameter in the operator's schema, and it returns `N` tensors.
pub unsafe fn call<const N: usize>(name: &CStr, arguments: &[Value]) -> Option<[Tensor; N]> {
    let mut stack: Vec<u64> = arguments.iter().map(|value| value.encode()).collect();
    stack.resize(stack.len().max(N), 0);
    // SAFETY: the stack holds the arguments, and after a success it starts with owning pointers
    // to `at::Tensor`s, which is what tch wraps.
    unsafe {
        let status =
            torch_call_dispatcher(name.as_ptr(), c"".as_ptr(), stack.as_mut_ptr(), ENCODING);
        (status == 0).then(|| std::array::from_fn(|i| Tensor::from_ptr(stack[i] as *mut _)))
    }
}
