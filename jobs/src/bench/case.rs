//! One collective at one size: its buffers, one call of it, and the check of its result.

use reknit_worker::{Descriptor, Error, Group, Job, Result, Tensor, TensorMut};

use super::settings::Collective::{self, *};
use super::settings::{Settings, Shapes};
use super::values::Values;

pub(super) struct Case {
    pub kind: Collective,
    pub count: usize,
    values: Values,
    shapes: Option<Shapes>,
    rank: usize,
    ranks: usize,
    /// One part, or one for each rank.
    input: Tensor<'static>,
    /// The parts of a result that is written in place, as words so that they are aligned.
    outputs: Vec<Vec<u64>>,
    /// Used instead of `outputs` on a GPU.
    on_gpu: Vec<Tensor<'static>>,
    /// The parts of a result that is returned.
    results: Vec<Tensor<'static>>,
}

impl Case {
    pub fn new(kind: Collective, size: usize, settings: &Settings, job: &Job) -> Result<Case> {
        let world = job.world();
        let (rank, ranks, dtype) = (world.rank().unwrap_or(0), world.size().max(1), settings.dtype);
        if kind == SendRecv && ranks == 1 {
            return Err(Error::Invalid("sendrecv needs two workers or more".into()));
        }
        let count = size / dtype.size() / if kind.is_divided() { ranks } else { 1 };
        let values = Values { dtype, op: settings.op };
        let elements = count * if matches!(kind, ReduceScatter | Scatter | AllToAll) { ranks } else { 1 };
        let words = |elements: usize| {
            let words = bytemuck::try_zeroed_vec::<u64>((elements * dtype.size()).div_ceil(8));
            words.map_err(|()| Error::Invalid(format!("there is not enough memory for {kind} of {size} bytes")))
        };
        let mut input = words(elements)?;
        let bytes = &mut bytemuck::cast_slice_mut(&mut input)[..elements * dtype.size()];
        bytes.iter_mut().zip(values.input(rank, 0..elements)).for_each(|(to, byte)| *to = byte);
        let outputs = match kind {
            Broadcast if rank == 0 => vec![bytemuck::pod_collect_to_vec(bytes)],
            AllReduce | ReduceScatter | Broadcast => vec![words(count)?],
            AllGather if settings.shapes.is_some() => Vec::new(),
            AllGather | AllToAll => (0..ranks).map(|_| words(count)).collect::<Result<_>>()?,
            _ => Vec::new(),
        };
        // The input stays in a `Vec`'s ordinary pages, as a program's own tensors do.
        let input = Tensor::from(input).part(0, Descriptor { dtype, shape: vec![elements] })?;
        let (results, on_gpu) = (Vec::new(), Vec::new());
        let mut case =
            Case { kind, count, values, shapes: settings.shapes, rank, ranks, input, outputs, on_gpu, results };
        if let Some(gpu) = job.gpu() {
            let upload = |words: &Vec<u64>| {
                gpu.upload(&Tensor::from_bytes(&bytemuck::cast_slice(words)[..case.part_len()], case.part())?)
            };
            (case.input, case.on_gpu) =
                (gpu.upload(&case.input)?, case.outputs.iter().map(upload).collect::<Result<_, _>>()?);
            case.outputs.clear();
        }
        Ok(case)
    }

    fn part(&self) -> Descriptor {
        Descriptor { dtype: self.values.dtype, shape: vec![self.count] }
    }

    pub fn size(&self) -> usize {
        self.part_len() * if self.kind.is_divided() { self.ranks } else { 1 }
    }

    fn part_len(&self) -> usize {
        self.count * self.values.dtype.size()
    }

    pub fn repeat(&mut self, world: &Group, times: u32) -> Result<()> {
        let (x, op, len, rank, ranks) = (&self.input, self.values.op, self.part_len(), self.rank, self.ranks);
        let part = self.part();
        let outputs = self.outputs.iter_mut().map(|words| &mut bytemuck::cast_slice_mut(words)[..len]);
        let mut outputs = outputs
            .map(|bytes| TensorMut::from_bytes(bytes, part.clone()))
            .chain(self.on_gpu.iter().map(TensorMut::on_gpu))
            .collect::<Result<Vec<_>, _>>()?;
        let (parts, shapes) = (x.split(ranks)?, vec![part.shape.clone(); ranks]);
        for _ in 0..times {
            self.results.clear();
            let results = match (self.kind, self.shapes) {
                (AllReduce, _) => world.all_reduce_into(x, op, &mut outputs[0])?.map(|_| Vec::new()),
                (AllGather, None) => world.all_gather_into(x, &mut outputs)?.map(|_| Vec::new()),
                (AllGather, Some(Shapes::Discovered)) => world.all_gather(x)?.map(|all| all.value),
                (AllGather, Some(Shapes::Pushed)) => world.all_gather_named("bench", x)?.map(|all| all.value),
                (AllGather, Some(Shapes::Given)) => world.all_gather_given(x, &shapes)?.map(|all| all.value),
                (ReduceScatter, _) => world.reduce_scatter_into(&parts, op, &mut outputs[0])?.map(|_| Vec::new()),
                (Broadcast, _) => world.broadcast_in_place(&mut outputs[0], 0)?.map(|_| Vec::new()),
                (Reduce, _) => world.reduce(x, op, 0)?.map(|sum| sum.value.into_iter().collect()),
                (Gather, _) => world.gather(x, 0)?.map(|all| all.value),
                (Scatter, _) => world.scatter(&parts, 0)?.map(|own| vec![own.value]),
                (AllToAll, _) => world.all_to_all_into(&parts, &mut outputs)?.map(|_| Vec::new()),
                (SendRecv, _) => {
                    let sending = world.start_send(x.clone(), (rank + 1) % ranks);
                    let received = world.recv((rank + ranks - 1) % ranks)?;
                    sending.wait()?.and(received).map(|received| vec![received.value])
                }
            };
            self.results = results.ok_or(Error::StepAborted)?;
        }
        Ok(())
    }

    /// How many elements of the last result are wrong or missing.
    pub fn count_wrong(&self) -> Result<usize> {
        let Case { values, count, rank, ranks, .. } = *self;
        let (whole, own) = (0..count, rank * count..(rank + 1) * count);
        let expected: Vec<Box<dyn Iterator<Item = u8>>> = match self.kind {
            Reduce | Gather if rank != 0 => Vec::new(),
            AllReduce | Reduce => vec![Box::new(values.reduced(ranks, whole))],
            ReduceScatter => vec![Box::new(values.reduced(ranks, own))],
            AllGather | Gather => (0..ranks).map(|from| Box::new(values.input(from, whole.clone())) as _).collect(),
            AllToAll => (0..ranks).map(|from| Box::new(values.input(from, own.clone())) as _).collect(),
            Broadcast => vec![Box::new(values.input(0, whole))],
            Scatter => vec![Box::new(values.input(0, own))],
            SendRecv => vec![Box::new(values.input((rank + ranks - 1) % ranks, whole))],
        };
        let written = self.outputs.iter().map(|words| &bytemuck::cast_slice(words)[..self.part_len()]);
        let others = self.on_gpu.iter().chain(&self.results).map(Tensor::to_host).collect::<Result<Vec<_>, _>>()?;
        let mut parts = written.chain(others.iter().filter_map(Tensor::as_bytes));
        let wrong_in = |mut expected: Box<dyn Iterator<Item = u8>>| {
            let elements = parts.next().unwrap_or_default().chunks(values.dtype.size());
            let is_right =
                |element: &&[u8]| element.iter().fold(true, |right, &byte| right & (Some(byte) == expected.next()));
            count.abs_diff(elements.filter(is_right).count())
        };
        Ok(expected.into_iter().map(wrong_in).sum())
    }
}
