//! One NCCL call: what it sends, what it receives, and its result.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    Send,
    Recv,
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub verb: Verb,
    pub from: u64,
    pub to: u64,
    pub count: usize,
    pub kind: i32,
    pub op: i32,
    /// The root, or the peer.
    pub other: usize,
}

impl Transfer {
    fn size(&self) -> usize {
        [1, 1, 4, 4, 8, 8, 2, 4, 8, 2][self.kind as usize]
    }

    fn bytes(&self) -> usize {
        self.count * self.size()
    }

    pub fn is_collective(&self) -> bool {
        !matches!(self.verb, Verb::Send | Verb::Recv)
    }

    pub fn sends_to(&self, rank: usize) -> bool {
        self.is_collective() || (self.verb, self.other) == (Verb::Send, rank)
    }

    pub fn receives_from(&self, rank: usize) -> bool {
        self.is_collective() || (self.verb, self.other) == (Verb::Recv, rank)
    }

    /// What must be the same at both ends. The first three words say which bytes move.
    pub fn header(&self) -> Vec<u8> {
        let (verb, root) = if self.is_collective() { (self.verb, self.other) } else { (Verb::Send, 0) };
        [verb as usize, root, self.bytes(), self.kind as usize, self.op as usize].map(usize::to_le_bytes).concat()
    }

    pub fn moves_the_same_bytes_as(&self, header: &[u8]) -> bool {
        header.starts_with(&self.header()[..3 * size_of::<usize>()])
    }

    /// The bytes that go from one rank to another.
    pub fn len(&self, from: usize, to: usize) -> usize {
        let silent =
            self.verb == Verb::Broadcast && from != self.other || self.verb == Verb::Reduce && to != self.other;
        if silent { 0 } else { self.bytes() }
    }

    pub fn output_len(&self, rank: usize, ranks: usize) -> usize {
        match self.verb {
            Verb::Send => 0,
            Verb::AllGather => ranks * self.bytes(),
            _ => self.len(self.other, rank),
        }
    }

    /// Whether the buffers that `rank` uses are aligned to 16 bytes. NCCL copies any others byte by byte.
    pub fn is_aligned(&self, rank: usize) -> bool {
        let reads = self.verb != Verb::Recv && self.len(rank, self.other) > 0;
        let writes = self.output_len(rank, 1) > 0;
        (!reads || self.from.is_multiple_of(16)) && (!writes || self.to.is_multiple_of(16))
    }

    /// The output, from the data of each rank that it receives from.
    pub fn result(&self, parts: &[Vec<u8>]) -> Vec<u8> {
        match self.verb {
            Verb::AllReduce | Verb::Reduce | Verb::ReduceScatter => self.reduce(parts),
            _ => parts.concat(),
        }
    }

    fn reduce(&self, parts: &[Vec<u8>]) -> Vec<u8> {
        macro_rules! fold {
            ($type:ty, $add:expr, $mul:expr, $ranks:expr) => {{
                let element = |at: usize| {
                    let terms =
                        parts.iter().map(|part| <$type>::from_le_bytes(part[at..at + self.size()].try_into().unwrap()));
                    let ops: [fn($type, $type) -> $type; 5] = [$add, $mul, <$type>::max, <$type>::min, $add];
                    let folded = terms.reduce(ops[self.op as usize]).unwrap();
                    if self.op == 4 { folded / $ranks } else { folded }.to_le_bytes()
                };
                (0..parts[0].len()).step_by(self.size()).flat_map(element).collect()
            }};
            ($type:ty) => {
                fold!($type, <$type>::wrapping_add, <$type>::wrapping_mul, parts.len() as $type)
            };
        }
        match self.kind {
            0 => fold!(i8),
            1 => fold!(u8),
            2 => fold!(i32),
            3 => fold!(u32),
            4 => fold!(i64),
            5 => fold!(u64),
            // Half-precision results are rounded after each rank's term, as they are at each hop of a ring.
            6 => fold!(f16, |a, b| a + b, |a, b| a * b, f16::from_f32(parts.len() as f32)),
            9 => fold!(bf16, |a, b| a + b, |a, b| a * b, bf16::from_f32(parts.len() as f32)),
            7 => fold!(f32, |a, b| a + b, |a, b| a * b, parts.len() as f32),
            8 => fold!(f64, |a, b| a + b, |a, b| a * b, parts.len() as f64),
            kind => panic!("VIOLATION: the double does not know the type {kind}"),
        }
    }
}
