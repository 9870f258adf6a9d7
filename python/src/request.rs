//! One collective as Python asks for it.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use reknit_collectives::{self as collectives, EarlyLaunch, Gathering, Route, Shapes};
use reknit_worker::{Group, Nested, Op, Peer, Results, Tensor, TensorMut};

use crate::ffi::arguments::Arguments;
use crate::ffi::array::Placer;
use crate::values::{array_of, structure, to_value};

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
    #[pyo3(signature = (verb, *, op = "sum", rank = 0, name = None, concat = None, shapes = None, runs = Vec::new()))]
    fn new(
        verb: &str,
        op: &str,
        rank: i64,
        name: Option<String>,
        concat: Option<isize>,
        shapes: Option<Vec<Vec<usize>>>,
        runs: Vec<(u64, u64)>,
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
            "sum_in_order" => Any::SumRunsInOrder(runs.into_iter().map(|(start, end)| start..end).collect()),
            _ => return Err(PyValueError::new_err(format!("there is no collective {verb:?}"))),
        })))
    }
}

/// An operation with its arguments read, so that a mistake in them is found before the call is made. It runs once.
#[pyclass(frozen, module = "reknit._native")]
pub struct Call {
    request: Mutex<Option<Request>>,
    finished: OnceLock<Finished>,
}

/// Where a tracked call leaves [`TensorMut::finished`] of its output.
type Finished = Arc<OnceLock<Vec<Range<usize>>>>;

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
        let outputs: Option<Vec<_>> = outputs.map(|all| all.iter().map(array_of).collect()).transpose()?;
        if let (Kind::Collective(operation), [Nested::Tensor(x)], Some([out])) =
            (&operation.0, &inputs[..], outputs.as_deref())
            && operation.works_in_place()
            && x.is_same_as(out)
        {
            inputs.clear();
        }
        let request =
            Request { kind: operation.0.clone(), arguments: Arguments::new(inputs, outputs)?, finished: None };
        Ok(Call { request: Mutex::new(Some(request)), finished: OnceLock::new() })
    }

    /// Makes an all-reduce into an output keep its `finished_bytes`.
    fn track(&self) {
        self.finished.get_or_init(Finished::default);
    }

    /// The ranges of the output's bytes that hold the result, once a tracked call has ended in any way.
    fn finished_bytes(&self) -> Vec<(usize, usize)> {
        let ranges = self.finished.get().and_then(|finished| finished.get());
        ranges.into_iter().flatten().map(|range| (range.start, range.end)).collect()
    }
}

impl Call {
    /// The number of a GPU that one of its tensors is on.
    pub fn gpu(&self) -> Option<u32> {
        self.request.lock().as_ref()?.arguments.gpu()
    }

    pub fn take(&self, py: Python<'_>, placer: &mut Placer<'_>) -> PyResult<Request> {
        let taken = self.request.lock().take();
        let Request { kind, arguments, .. } =
            taken.ok_or_else(|| PyValueError::new_err("this call has been made already"))?;
        Ok(Request { kind, arguments: arguments.place(py, placer)?, finished: self.finished.get().cloned() })
    }
}

/// A [`Call`] that is ready to run, on any thread.
pub struct Request {
    kind: Kind,
    arguments: Arguments,
    finished: Option<Finished>,
}

impl Request {
    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    /// Launches a call into one output on a GPU now, if the step's plan covers it.
    pub fn launch_ahead(&self, group: &Group) -> Option<EarlyLaunch> {
        let Kind::Collective(operation) = &self.kind else { return None };
        let (inputs, out) = self.arguments.on_gpu()?;
        group.launch_ahead(operation, &inputs, &TensorMut::on_gpu(out).ok()?)
    }

    /// Gives `perform` the operation, and the inputs and the outputs as tensors.
    pub fn run<E: From<collectives::Error>>(
        &mut self,
        perform: impl FnOnce(&Kind, &[Nested<Tensor<'_>>], Option<&mut [TensorMut<'_>]>) -> Result<Results, E>,
    ) -> Result<Answer, E> {
        self.arguments.lend(|inputs, mut outputs| {
            let mark = inputs.first().and_then(Nested::tensor).map(Tensor::mark);
            let results = perform(&self.kind, inputs, outputs.as_deref_mut());
            if let (Some(finished), Some([out])) = (&self.finished, outputs) {
                finished.get_or_init(|| out.finished());
            }
            Ok(Answer { results: results?, mark })
        })
    }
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
