//! The worker's weighted mean, over terms whose arithmetic Python does.

use pyo3::intern;
use pyo3::prelude::*;
use reknit_worker::mean;

#[pyclass(frozen, module = "reknit._native")]
pub struct Weighting(mean::Weighting);

#[pymethods]
impl Weighting {
    #[new]
    fn new(unit: u64) -> Weighting {
        Weighting(mean::Weighting { unit })
    }

    #[getter]
    fn unit(&self) -> u64 {
        self.0.unit
    }

    fn factor(&self, weight: f64) -> f64 {
        self.0.factor(weight)
    }

    fn scale(&self, total_weight: f64) -> f64 {
        self.0.scale(total_weight)
    }
}

/// A `reknit._group.mean.Term`.
struct Term<'py>(Bound<'py, PyAny>);

impl mean::Term for Term<'_> {
    type Sum = Py<PyAny>;
    type Error = PyErr;

    fn zeros(&self) -> PyResult<Py<PyAny>> {
        self.0.call_method0(intern!(self.0.py(), "zeros")).map(Bound::unbind)
    }

    fn times(&self, factor: f64) -> PyResult<Py<PyAny>> {
        self.0.call_method1(intern!(self.0.py(), "times"), (factor,)).map(Bound::unbind)
    }

    fn add_to(&self, sum: &mut Py<PyAny>, factor: f64) -> PyResult<()> {
        self.0.call_method1(intern!(self.0.py(), "add_to"), (&*sum, factor)).map(drop)
    }

    fn merge(&self, left: &mut Py<PyAny>, right: Py<PyAny>) -> PyResult<()> {
        self.0.call_method1(intern!(self.0.py(), "merge"), (&*left, right)).map(drop)
    }
}

#[pyclass(module = "reknit._native")]
pub struct WeightedSums(mean::WeightedSums<Py<PyAny>>);

#[pymethods]
impl WeightedSums {
    #[new]
    fn new(exact: bool) -> WeightedSums {
        WeightedSums(mean::WeightedSums::new(exact))
    }

    fn add(&mut self, number: u64, factor: f64, term: Bound<'_, PyAny>) -> PyResult<()> {
        self.0.add(number, factor, &Term(term))
    }

    fn sums(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        self.0.sums().iter().map(|sum| sum.clone_ref(py)).collect()
    }
}
