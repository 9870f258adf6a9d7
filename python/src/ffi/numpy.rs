//! The C side of NumPy's array interface: a fast path for plain contiguous arrays.

use std::ffi::{c_char, c_int, c_void};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use reknit_worker::{DType, Descriptor, Tensor};

/// NumPy's `PyArrayInterface`.
#[repr(C)]
struct Interface {
    two: c_int,
    dims: c_int,
    kind: c_char,
    item_size: c_int,
    flags: c_int,
    shape: *const isize,
    strides: *const isize,
    data: usize,
    fields: *mut c_void,
}

/// C-contiguous, aligned, and in this machine's byte order.
const PLAIN: c_int = 0x1 | 0x100 | 0x200;
const WRITABLE: c_int = 0x400;

const KINDS: [(u8, &[DType]); 5] = {
    use DType::*;
    [
        (b'f', &[F16, F32, F64]),
        (b'i', &[I8, I16, I32, I64]),
        (b'u', &[U8, U16, U32, U64]),
        (b'b', &[Bool]),
        (b'c', &[Complex64, Complex128]),
    ]
};

pub fn kind_of(dtype: DType) -> Option<u8> {
    KINDS.iter().find(|(_, dtypes)| dtypes.contains(&dtype)).map(|(kind, _)| *kind)
}

/// The address and descriptor of `value`, if it is such an array, and of no subclass.
pub fn describe(value: &Bound<'_, PyAny>) -> PyResult<Option<(usize, Descriptor)>> {
    static ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if !value.get_type().is(ARRAY.import(value.py(), "numpy", "ndarray")?) {
        return Ok(None);
    }
    let capsule = value.getattr(pyo3::intern!(value.py(), "__array_struct__"))?;
    // SAFETY: NumPy's own class gives a capsule without a name, which holds an `Interface` for as long as it lives.
    let interface = unsafe { &*ffi::PyCapsule_GetPointer(capsule.as_ptr(), std::ptr::null()).cast::<Interface>() };
    let dtypes = KINDS.iter().filter(|(kind, _)| *kind == interface.kind as u8).flat_map(|(_, dtypes)| *dtypes);
    let dtype = dtypes.copied().find(|dtype| dtype.size() == interface.item_size as usize);
    // SAFETY: the shape has `dims` sizes.
    let shape = || (0..interface.dims as usize).map(|at| unsafe { *interface.shape.add(at) } as usize).collect();
    Ok(dtype
        .filter(|_| interface.flags & PLAIN == PLAIN)
        .map(|dtype| (interface.data, Descriptor { dtype, shape: shape() })))
}

/// An `Interface`, followed by what it points into.
#[repr(C)]
struct Shown(Interface, Vec<isize>);

unsafe extern "C" fn delete(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule once, and its pointer came from a box.
    drop(unsafe { Box::from_raw(ffi::PyCapsule_GetPointer(capsule, std::ptr::null()).cast::<Shown>()) });
}

/// The `__array_struct__` of an object that owns `tensor`, which must be contiguous and on the host. NumPy keeps that
/// object alive.
pub fn show<'py>(py: Python<'py>, tensor: &Tensor<'static>, kind: u8) -> PyResult<Bound<'py, PyAny>> {
    let (bytes, descriptor) =
        (tensor.as_bytes().expect("the tensor is contiguous and on the host"), tensor.descriptor());
    let shape: Vec<_> = descriptor.shape.iter().map(|&dim| dim as isize).collect();
    let interface = Interface {
        two: 2,
        dims: shape.len() as c_int,
        kind: kind as c_char,
        item_size: descriptor.dtype.size() as c_int,
        flags: PLAIN | WRITABLE,
        shape: shape.as_ptr(),
        strides: std::ptr::null(),
        data: bytes.as_ptr() as usize,
        fields: std::ptr::null_mut(),
    };
    let shown = Box::into_raw(Box::new(Shown(interface, shape)));
    // SAFETY: the new reference is owned by the result.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(shown.cast(), std::ptr::null(), Some(delete))) }
}
