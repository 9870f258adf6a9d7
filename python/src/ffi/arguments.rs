//! A collective's inputs and outputs, which may share memory, as tensors that do not.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use reknit_collectives::{self as collectives, Storage};
use reknit_worker::{Nested, Tensor, TensorMut};

use super::array::{Array, Placer};
use crate::calls::to_python;

pub struct Arguments {
    inputs: Vec<Nested<Array>>,
    /// All of them are contiguous.
    outputs: Option<Vec<Array>>,
}

impl Arguments {
    /// Python has checked that the outputs are writable.
    pub fn new(inputs: Vec<Nested<Array>>, outputs: Option<Vec<Array>>) -> PyResult<Arguments> {
        if outputs.iter().flatten().any(|out| !out.is_contiguous()) {
            return Err(PyValueError::new_err("an output is not contiguous"));
        }
        Ok(Arguments { inputs, outputs })
    }

    /// The number of a GPU that one of the arrays is on.
    pub fn gpu(&self) -> Option<u32> {
        self.inputs.iter().filter_map(Nested::tensor).chain(self.outputs.iter().flatten()).find_map(Array::gpu)
    }

    /// Places the arrays that are on a GPU. An input there that overlaps an output is copied now.
    pub fn place(self, py: Python<'_>, placer: &mut Placer<'_>) -> PyResult<Arguments> {
        let Arguments { inputs, mut outputs } = self;
        outputs.iter_mut().flatten().try_for_each(|out| placer.place(py, out))?;
        let mut place = |mut array: Array| {
            placer.place(py, &mut array)?;
            if array.gpu().is_some() && outputs.iter().flatten().any(|out| out.overlaps(&array)) {
                array.copy_on_gpu().map_err(to_python)?;
            }
            Ok::<_, PyErr>(array)
        };
        let inputs = inputs.into_iter().map(|input| input.try_map(&mut place)).collect::<PyResult<_>>()?;
        Ok(Arguments { inputs, outputs })
    }

    /// The inputs and the output, if there is one output and all are plain tensors on a GPU.
    pub fn on_gpu(&self) -> Option<(Vec<Nested<Tensor<'static>>>, &Tensor<'static>)> {
        let Some([out]) = self.outputs.as_deref() else { return None };
        let placed = |input: &Nested<Array>| input.tensor()?.placed().cloned().map(Nested::from);
        Some((self.inputs.iter().map(placed).collect::<Option<_>>()?, out.placed()?))
    }

    /// Gives `perform` the tensors. An input that overlaps an output is copied first, and an output that overlaps an
    /// earlier one is written last.
    pub fn lend<T, E: From<collectives::Error>>(
        &mut self,
        perform: impl FnOnce(&[Nested<Tensor<'_>>], Option<&mut [TensorMut<'_>]>) -> Result<T, E>,
    ) -> Result<T, E> {
        let outputs = self.outputs.as_deref().unwrap_or_default();
        let mut tensor = |array| match outputs.iter().any(|out| out.overlaps(array)) {
            true => array.tensor()?.into_owned(),
            false => array.tensor(),
        };
        let inputs =
            self.inputs.iter().map(|input| input.each_ref().try_map(&mut tensor)).collect::<Result<Vec<_>, _>>()?;

        let stand_in = |(at, out): (usize, &Array)| {
            let overlaps = out.gpu().is_none() && outputs[..at].iter().any(|earlier| earlier.overlaps(out));
            overlaps.then(|| Ok(Storage::from(out.tensor()?.as_bytes().unwrap_or_default()))).transpose()
        };
        let mut stand_ins = outputs.iter().enumerate().map(stand_in).collect::<collectives::Result<Vec<_>>>()?;
        let targets = outputs.iter().zip(&mut stand_ins).map(|(out, stand_in)| match stand_in {
            Some(bytes) => TensorMut::from_bytes(bytes, out.descriptor().clone()),
            // SAFETY: `new` has checked that it is contiguous, and whatever overlaps it has been replaced by a copy.
            None => unsafe { out.tensor_mut() },
        });
        let mut targets = targets.collect::<Result<Vec<_>, _>>()?;
        let value = perform(&inputs, self.outputs.as_ref().map(|_| &mut targets[..]))?;
        drop(targets);
        for (out, bytes) in outputs.iter().zip(stand_ins).filter_map(|(out, bytes)| Some((out, bytes?))) {
            // SAFETY: the other outputs are not borrowed any more.
            unsafe { out.tensor_mut() }?.copy_from(&Tensor::from_bytes(&bytes, out.descriptor().clone())?)?;
        }
        Ok(value)
    }
}
