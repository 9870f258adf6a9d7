//! Handing a tensor to torch through DLPack.

use std::ffi::{CStr, c_void};

use pyo3::ffi;
use pyo3::prelude::*;
use reknit_worker::{DType, Tensor};

#[repr(C)]
struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

/// DLPack's `DLManagedTensor`, followed by what it points into.
#[repr(C)]
struct Managed {
    data: usize,
    device: [i32; 2],
    dims: i32,
    dtype: DataType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    owned: (Tensor<'static>, Vec<i64>),
}

const CAPSULE: &CStr = c"dltensor";
const CPU: i32 = 1;
const CUDA: i32 = 2;

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: the pointer came from a box, and DLPack has its deleter called once.
    drop(unsafe { Box::from_raw(managed) });
}

unsafe extern "C" fn delete_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule. A consumer renames it, and then owns the tensor.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, CAPSULE.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, CAPSULE.as_ptr()).cast());
        }
    }
}

/// The address of a contiguous tensor, and the number of its GPU if it is on one.
pub fn location(tensor: &Tensor<'static>) -> (usize, Option<u32>) {
    match tensor.device_buffer() {
        Some(buffer) => (buffer.address() as usize, Some(buffer.index())),
        None => (tensor.as_bytes().expect("the tensor is contiguous").as_ptr() as usize, None),
    }
}

/// A capsule that keeps `tensor` alive, which must be contiguous. A dtype that older consumers lack goes as unsigned
/// integers of its size.
pub fn capsule<'py>(py: Python<'py>, tensor: &Tensor<'static>) -> PyResult<Bound<'py, PyAny>> {
    let (address, gpu) = location(tensor);
    let code = match tensor.dtype() {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0,
        DType::F16 | DType::F32 | DType::F64 => 2,
        DType::BF16 => 4,
        DType::Complex64 | DType::Complex128 => 5,
        DType::Bool => 6,
        _ => 1,
    };
    let shape: Vec<i64> = tensor.shape().iter().map(|&dim| dim as i64).collect();
    let managed = Box::into_raw(Box::new(Managed {
        data: address,
        device: gpu.map_or([CPU, 0], |index| [CUDA, index as i32]),
        dims: shape.len() as i32,
        dtype: DataType { code, bits: (tensor.dtype().size() * 8) as u8, lanes: 1 },
        shape: shape.as_ptr(),
        strides: std::ptr::null(),
        byte_offset: 0,
        context: std::ptr::null_mut(),
        deleter: delete,
        owned: (tensor.clone(), shape),
    }));
    // SAFETY: the name is static, and the new reference is owned by the result.
    unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(managed.cast(), CAPSULE.as_ptr(), Some(delete_unused)))
    }
}
