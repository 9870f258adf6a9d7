//! One collective as Python asks for it, with inputs and outputs that may share memory.
#![allow(unsafe_code)]

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use reknit_collectives::{self as collectives, EarlyLaunch, Gathering, Route, Shapes, Storage};
use reknit_worker::{Group, Nested, Op, Peer, Results, Tensor, TensorMut};

use crate::arrays::{Array, Placer, structure, to_value};
use crate::calls::to_python;

#[derive(Clone)]
pub enum Kind {
    Collective(collectives::Operation),
    Pass(Peer),
}

/// A collective and its settings.
#[pyclass(frozen, module = "reknit._native")]
pub struct Operation(pub Kind);

#[pymethods]
impl Operation {
    #[new]
    #[pyo3(signature = (verb, *, op = "sum", rank = 0, name = None, concat = None, shapes = None, run = (0, 0)))]
    fn new(
        verb: &str,
        op: &str,
        rank: i64,
        name: Option<String>,
        concat: Option<isize>,
        shapes: Option<Vec<Vec<usize>>>,
        run: (u64, u64),
    ) -> PyResult<Operation> {
        use collectives::Operation as Any;
        let known = Op::ALL.into_iter().find(|known| known.to_string() == op);
        let op =
            known.ok_or_else(|| PyValueError::new_err(format!("op must be sum, prod, min, max or avg, not {op:?}")))?;
        let rank = usize::try_from(rank).map_err(|_| PyValueError::new_err(format!("there is no rank {rank}")))?;
        Ok(Operation(Kind::Collective(match verb {
            "send" => return Ok(Operation(Kind::Pass(Peer::To(rank)))),
            "recv" => return Ok(Operation(Kind::Pass(Peer::From(rank)))),
            "barrier" => Any::Barrier,
            "all_reduce" => Any::AllReduce(op),
            "reduce" => Any::Reduce(op, rank),
            "reduce_scatter" => Any::ReduceScatter(op),
            "broadcast" => Any::Broadcast(rank),
            "all_gather" => {
                Any::AllGather(Gathering { name, concat, shapes: shapes.map_or(Shapes::Discovered, Shapes::Given) })
            }
            "gather" => Any::Route(Route::Gather(rank)),
            "scatter" => Any::Route(Route::Scatter(rank)),
            "all_to_all" => Any::Route(Route::AllToAll),
            "sum_in_order" => Any::SumInOrder(run.0..run.1),
            _ => return Err(PyValueError::new_err(format!("there is no collective {verb:?}"))),
        })))
    }
}

pub struct Request {
    pub kind: Kind,
    inputs: Vec<Nested<Array>>,
    outputs: Option<Vec<Array>>,
}

/// What a request gave.
pub struct Answer {
    results: Results,
    /// The kind of array that the caller passed, which is the kind that it gets.
    mark: Option<u8>,
}

impl Answer {
    pub fn into_values(self, py: Python<'_>) -> PyResult<Vec<Bound<'_, PyAny>>> {
        self.results.into_iter().map(|result| to_value(py, result, self.mark)).collect()
    }
}

/// An operation with its arguments read, so that a mistake in them is found before the call is made. It runs once.
#[pyclass(frozen, module = "reknit._native")]
pub struct Call(Mutex<Option<Request>>);

impl Call {
    /// The number of a GPU that one of its tensors is on.
    pub fn gpu(&self) -> Option<u32> {
        let request = self.0.lock();
        let Request { inputs, outputs, .. } = request.as_ref()?;
        inputs.iter().filter_map(Nested::tensor).chain(outputs.iter().flatten()).find_map(|array| array.gpu)
    }

    /// An input on a GPU that overlaps an output is copied now, in the order of the caller's stream.
    pub fn take(&self, py: Python<'_>, placer: &mut Placer<'_>) -> PyResult<Request> {
        let taken = self.0.lock().take();
        let Request { kind, inputs, mut outputs } =
            taken.ok_or_else(|| PyValueError::new_err("this call has been made already"))?;
        outputs.iter_mut().flatten().try_for_each(|out| placer.place(py, out))?;
        let mut place = |mut array: Array| {
            placer.place(py, &mut array)?;
            if array.gpu.is_some() && outputs.iter().flatten().any(|out| out.overlaps(&array)) {
                array.placed = Some(array.tensor().and_then(|x| x.copied()).map_err(to_python)?);
            }
            Ok::<_, PyErr>(array)
        };
        let inputs = inputs.into_iter().map(|input| input.try_map(&mut place)).collect::<PyResult<_>>()?;
        Ok(Request { kind, inputs, outputs })
    }
}

#[pymethods]
impl Call {
    /// `outputs` must be writable.
    #[new]
    #[pyo3(signature = (operation, inputs, outputs = None))]
    fn new(
        operation: &Operation,
        inputs: Vec<Bound<'_, PyAny>>,
        outputs: Option<Vec<Bound<'_, PyAny>>>,
    ) -> PyResult<Call> {
        let mut inputs: Vec<_> = inputs.iter().map(structure).collect::<PyResult<_>>()?;
        let outputs: Option<Vec<_>> = outputs.map(|all| all.iter().map(Array::of).collect()).transpose()?;
        if outputs.iter().flatten().any(|out| !out.is_contiguous()) {
            return Err(PyValueError::new_err("an output is not contiguous"));
        }
        if let (Kind::Collective(operation), [Nested::Tensor(x)], Some([out])) =
            (&operation.0, &inputs[..], outputs.as_deref())
            && operation.works_in_place()
            && (&x.span, &x.descriptor, x.is_contiguous()) == (&out.span, &out.descriptor, true)
        {
            inputs.clear();
        }
        Ok(Call(Mutex::new(Some(Request { kind: operation.0.clone(), inputs, outputs }))))
    }
}

impl Request {
    /// Launches a call into one output on a GPU now, if the step's plan covers it.
    pub fn launch_ahead(&self, group: &Group) -> Option<EarlyLaunch> {
        let (Kind::Collective(operation), Some([out])) = (&self.kind, self.outputs.as_deref()) else { return None };
        let out = TensorMut::on_gpu(out.placed.as_ref()?).ok()?;
        let placed = |input: &Nested<Array>| input.tensor()?.placed.clone().map(Nested::from);
        group.launch_ahead(operation, &self.inputs.iter().map(placed).collect::<Option<Vec<_>>>()?, &out)
    }

    /// Gives `perform` the tensors. An input that overlaps an output is copied first, and an output that overlaps an
    /// earlier one is written last.
    pub fn run<E: From<collectives::Error>>(
        &self,
        perform: impl FnOnce(&[Nested<Tensor<'_>>], Option<&mut [TensorMut<'_>]>) -> Result<Results, E>,
    ) -> Result<Answer, E> {
        let outputs = self.outputs.as_deref().unwrap_or_default();
        let mut tensor = |array| match outputs.iter().any(|out| out.overlaps(array)) {
            true => array.tensor()?.into_owned(),
            false => array.tensor(),
        };
        let inputs =
            self.inputs.iter().map(|input| input.each_ref().try_map(&mut tensor)).collect::<Result<Vec<_>, _>>()?;
        let mark = inputs.first().and_then(Nested::tensor).map(Tensor::mark);

        let stand_in = |(at, out): (usize, &Array)| {
            let overlaps = out.gpu.is_none() && outputs[..at].iter().any(|earlier| earlier.overlaps(out));
            overlaps.then(|| Ok(Storage::from(out.tensor()?.as_bytes().unwrap_or_default()))).transpose()
        };
        let mut stand_ins = outputs.iter().enumerate().map(stand_in).collect::<collectives::Result<Vec<_>>>()?;
        let targets = outputs.iter().zip(&mut stand_ins).map(|(out, stand_in)| match stand_in {
            Some(bytes) => TensorMut::from_bytes(bytes, out.descriptor.clone()),
            // SAFETY: `Call::new` has checked that it is contiguous, and whatever overlaps it has been replaced by a copy.
            None => unsafe { out.tensor_mut() },
        });
        let mut targets = targets.collect::<Result<Vec<_>, _>>()?;
        let results = perform(&inputs, self.outputs.as_ref().map(|_| &mut targets[..]))?;
        drop(targets);
        for (out, bytes) in outputs.iter().zip(stand_ins).filter_map(|(out, bytes)| Some((out, bytes?))) {
            // SAFETY: the other outputs are not borrowed any more.
            unsafe { out.tensor_mut() }?.copy_from(&Tensor::from_bytes(&bytes, out.descriptor.clone())?)?;
        }
        Ok(Answer { results, mark })
    }
}
