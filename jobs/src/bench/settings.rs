//! What the benchmark is to measure.

use std::fmt;

use reknit_worker::{DType, Op};

use self::Collective::*;

#[derive(Clone, Debug)]
pub struct Settings {
    pub collectives: Vec<Collective>,
    pub sizes: Vec<usize>,
    pub dtype: DType,
    pub op: Op,
    /// How all-gather learns its shapes. Without one it writes into outputs, as nccl-tests does.
    pub shapes: Option<Shapes>,
    pub warmup: u32,
    /// Without a number, small sizes are repeated more often.
    pub iterations: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    AllToAll,
    /// Each rank sends to the next, in a ring.
    SendRecv,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shapes {
    Discovered,
    Pushed,
    Given,
}

impl Shapes {
    pub const ALL: [Shapes; 3] = [Shapes::Discovered, Shapes::Pushed, Shapes::Given];
}

impl fmt::Display for Shapes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Collective {
    pub const ALL: [Collective; 9] =
        [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, Gather, Scatter, AllToAll, SendRecv];

    pub(super) fn reduces(self) -> bool {
        matches!(self, AllReduce | ReduceScatter | Reduce)
    }

    /// Whether the size is divided among the ranks.
    pub(super) fn is_divided(self) -> bool {
        matches!(self, AllGather | ReduceScatter | Gather | Scatter | AllToAll)
    }

    pub(super) fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce => 2.0 * others,
            _ if self.is_divided() => others,
            _ => 1.0,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            AllReduce => "all_reduce",
            AllGather => "all_gather",
            ReduceScatter => "reduce_scatter",
            Broadcast => "broadcast",
            Reduce => "reduce",
            Gather => "gather",
            Scatter => "scatter",
            AllToAll => "all_to_all",
            SendRecv => "sendrecv",
        })
    }
}
