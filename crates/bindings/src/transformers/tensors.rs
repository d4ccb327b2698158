//! Tensors cross between tch and Python without a copy: both hold the same `at::Tensor`.

use pyo3::ffi::{PyCapsule_GetPointer, PyCapsule_New};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tch::Tensor;

/// The part of torch that converts to and from `at::Tensor*`, which is what tch wraps.
const HANDLES: &str = "torch._C._aoti";

/// A `torch.Tensor`, as an argument or a result.
pub struct PyTensor(pub Tensor);

impl From<&Tensor> for PyTensor {
    fn from(tensor: &Tensor) -> Self {
        Self(tensor.shallow_clone())
    }
}

impl FromPyObject<'_, '_> for PyTensor {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        static GIVE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let give = GIVE.import(object.py(), HANDLES, "unsafe_alloc_void_ptr_from_tensor")?;
        let capsule = give.call1((object,))?;
        // SAFETY: the capsule has no name and no destructor, and holds a new `at::Tensor`.
        Ok(Self(unsafe {
            Tensor::from_ptr(PyCapsule_GetPointer(capsule.as_ptr(), std::ptr::null()).cast())
        }))
    }
}

impl<'py> IntoPyObject<'py> for PyTensor {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(mut self, py: Python<'py>) -> PyResult<Self::Output> {
        static WRAP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let wrap = WRAP.import(py, HANDLES, "alloc_tensor_by_stealing_from_void_ptr")?;
        let pointer = self.0.as_mut_ptr().cast();
        // SAFETY: the pointer outlives the call. Despite its name, that function only copies the
        // handle, which stays ours to delete.
        let capsule = unsafe {
            Bound::from_owned_ptr_or_err(py, PyCapsule_New(pointer, std::ptr::null(), None))?
        };
        wrap.call1((capsule,))
    }
}
