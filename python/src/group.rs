//! A job's groups.

use parking_lot::Mutex;
use pyo3::prelude::*;
use reknit_worker::{self as worker, Error, Outcome, Result};

use crate::calls::{blocking, to_python, usage};
use crate::ffi::array::Placer;
use crate::process_local::ProcessLocal;
use crate::request::{Answer, Call, Kind, Request};
use crate::values::array_of;

#[pyclass(frozen, module = "reknit._native")]
pub struct Group(ProcessLocal<worker::Group>);

/// The answer and its contributors; `None` if this worker was dropped meanwhile.
type Reply = Option<(Answer, Vec<String>)>;
type Values<'py> = Option<(Vec<Bound<'py, PyAny>>, Vec<String>)>;

fn run(group: &worker::Group, mut request: Request) -> Result<Reply> {
    let mut members = None;
    let answer = request.run(|kind, inputs, outputs| {
        let outcome = match kind {
            Kind::Collective(operation) => group.perform(operation, inputs, outputs)?,
            Kind::Pass(peer) => group.pass(*peer, inputs, outputs)?,
        };
        members = outcome.as_ref().map(|outcome| outcome.members().into_iter().map(Into::into).collect());
        Ok::<_, Error>(outcome.map(|Outcome { value, .. }| value).unwrap_or_default())
    })?;
    Ok(members.map(|members| (answer, members)))
}

fn values(py: Python<'_>, reply: Reply) -> PyResult<Values<'_>> {
    reply.map(|(answer, members)| Ok((answer.into_values(py)?, members))).transpose()
}

impl Group {
    pub fn new(group: worker::Group) -> Group {
        Group(ProcessLocal::new(group))
    }

    /// The group on the caller's stream, and the call's arguments.
    fn prepare(&self, py: Python<'_>, call: &Call) -> PyResult<(worker::Group, Request)> {
        let group = self.0.get()?;
        let mut placer = Placer::new(py, group.gpu())?;
        Ok((group.on_stream(placer.stream()), call.take(py, &mut placer)?))
    }
}

#[pymethods]
impl Group {
    fn name(&self) -> PyResult<&str> {
        Ok(self.0.get()?.name())
    }

    fn rank(&self) -> PyResult<Option<usize>> {
        Ok(self.0.get()?.rank())
    }

    fn size(&self) -> PyResult<usize> {
        Ok(self.0.get()?.size())
    }

    fn members(&self) -> PyResult<Vec<String>> {
        Ok(self.0.get()?.members())
    }

    fn expected_members(&self) -> PyResult<Vec<String>> {
        Ok(self.0.get()?.expected_members())
    }

    fn seats(&self) -> PyResult<Vec<String>> {
        Ok(self.0.get()?.seats())
    }

    fn bind(&self, verb: &str) -> PyResult<Option<Group>> {
        Ok(self.0.get()?.bind(verb).map_err(to_python)?.map(Group::new))
    }

    fn declare(&self, name: &str, x: &Bound<'_, PyAny>) -> PyResult<()> {
        self.0.get()?.declare(name, array_of(x)?.descriptor()).map_err(to_python)
    }

    fn refuse(&self, py: Python<'_>, verb: &str, problem: &str) -> PyResult<()> {
        let group = self.0.get()?;
        blocking(py, || group.refuse::<()>(verb, problem).map(drop))
    }

    fn perform<'py>(&self, py: Python<'py>, call: &Call) -> PyResult<Values<'py>> {
        let (group, request) = self.prepare(py, call)?;
        values(py, blocking(py, || run(&group, request))?)
    }

    /// Every member's name and note, inside a step. It is an all-gather without the cost of arrays.
    fn share(&self, py: Python<'_>, note: &[u8]) -> PyResult<Vec<(String, Vec<u8>)>> {
        let group = self.0.get()?;
        blocking(py, || {
            let notes = group.all_gather_named("notes", &note.into())?.ok_or(Error::StepAborted)?;
            notes
                .members()
                .into_iter()
                .zip(notes.iter())
                .map(|(name, note)| Ok((name.into(), note.to_vec()?)))
                .collect()
        })
    }

    /// Whether only members that have just joined differ in `kinds`, which has one for each member. It raises on those.
    fn blames_newcomers(&self, kinds: Vec<u64>, mismatch: &str) -> PyResult<bool> {
        self.0.get()?.blames_newcomers(&kinds, mismatch).map_err(to_python)
    }

    fn start(&self, py: Python<'_>, call: &Call) -> PyResult<Handle> {
        let (group, request) = self.prepare(py, call)?;
        let peer = if let Kind::Pass(peer) = *request.kind() { Some(peer) } else { None };
        let early = request.launch_ahead(&group);
        let work = move |group: &worker::Group| run(group, request);
        let handle = match peer {
            Some(peer) => group.start_pass(peer, work),
            None => group.start_launched(early, work),
        };
        Ok(Handle(ProcessLocal::new(Mutex::new(Some((handle, group))))))
    }
}

#[pyclass(frozen, module = "reknit._native")]
pub struct Handle(ProcessLocal<Mutex<Option<Started>>>);

type Started = (worker::Handle<Reply>, worker::Group);

#[pymethods]
impl Handle {
    fn is_done(&self) -> PyResult<bool> {
        Ok(self.0.get()?.lock().as_ref().is_none_or(|(handle, _)| handle.is_done()))
    }

    fn wait<'py>(&self, py: Python<'py>) -> PyResult<Values<'py>> {
        let (handle, group) =
            self.0.get()?.lock().take().ok_or_else(|| usage("another thread is waiting for this handle"))?;
        let stream = Placer::new(py, group.gpu())?.stream();
        values(py, blocking(py, || handle.on_stream(stream).wait())?)
    }
}
