//! The few kernels that NCCL lacks, as PTX for the driver to compile. They compute what the CPU's kernels do.
//!
//! Each takes six 64-bit arguments: `to`, `from`, the number of elements, and three of its own. Thread `i` makes
//! element `i`. Arithmetic names its rounding, which keeps the compiler from fusing it.

use std::ffi::CStr;

use reknit_protocol::DType;

use crate::Op;

pub(super) const ENTRY: &CStr = c"reknit";
pub(super) const THREADS: u32 = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// Reduces terms that lie `a` bytes apart. After each, the top two partial results are combined so many times.
    Fold { dtype: DType, op: Op, merges: Vec<u8> },
    /// Copies rows of `a` units of this many bytes. They start `b` bytes apart in `to`, and `c` in `from`.
    CopyRows(usize),
}

/// Instructions, and the registers that they use.
#[derive(Default)]
struct Code {
    text: String,
    registers: usize,
}

impl Code {
    /// Adds an instruction, and returns the new register that it writes. `class` is a key of `CLASSES`.
    fn add(&mut self, class: char, instruction: &str, operands: &[&str]) -> String {
        self.registers += 1;
        let register = format!("%{class}{}", self.registers);
        self.text += &format!("    {instruction} {register}, {};\n", operands.join(", "));
        register
    }

    fn store(&mut self, kind: &str, place: &str, value: &str) {
        self.text += &format!("    st.global.{kind} {place}, {value};\n");
    }
}

const CLASSES: [(char, &str); 6] =
    [('p', "pred"), ('h', "b16"), ('r', "b32"), ('l', "b64"), ('f', "f32"), ('d', "f64")];

/// A partial result: a number, a complex number, or for an average of integers a quotient and a remainder.
type Value = Vec<String>;

struct Fold<'a> {
    code: &'a mut Code,
    dtype: DType,
    op: Op,
    terms: usize,
    /// The register class and the type that arithmetic is done in.
    class: char,
    kind: &'static str,
}

impl Fold<'_> {
    /// The type of an element, or of half of a complex one, in memory.
    fn stored(&self) -> String {
        match self.kind {
            "s64" | "u64" => format!("{}{}", &self.kind[..1], 8 * self.dtype.size()),
            float => float.into(),
        }
    }

    fn math(&mut self, name: &str, a: &str, b: &str) -> String {
        let rounding = match (self.class, name) {
            ('l', "mul") => ".lo",
            ('l', _) => "",
            _ => ".rn",
        };
        self.code.add(self.class, &format!("{name}{rounding}.{}", self.kind), &[a, b])
    }

    fn load(&mut self, address: &str) -> Value {
        let (place, load) = (format!("[{address}]"), format!("ld.global.{}", self.stored()));
        match self.dtype {
            DType::F16 => {
                let bits = self.code.add('h', "ld.global.b16", &[&place]);
                vec![self.code.add('f', "cvt.f32.f16", &[&bits])]
            }
            DType::BF16 => {
                let bits = self.code.add('r', "ld.global.u16", &[&place]);
                let bits = self.code.add('r', "shl.b32", &[&bits, "16"]);
                vec![self.code.add('f', "mov.b32", &[&bits])]
            }
            DType::Complex64 | DType::Complex128 => {
                let places = [place, format!("[{address}+{}]", self.dtype.size() / 2)];
                places.map(|place| self.code.add(self.class, &load, &[&place])).into()
            }
            _ => {
                let (value, terms) = (self.code.add(self.class, &load, &[&place]), self.terms.to_string());
                // Quotients and remainders cannot overflow, as a sum could.
                let splits = self.op == Op::Avg && self.class == 'l';
                if splits { ["div", "rem"].map(|name| self.math(name, &value, &terms)).into() } else { vec![value] }
            }
        }
    }

    fn combine(&mut self, a: &Value, b: &Value) -> Value {
        match (self.op, &a[..], &b[..]) {
            (Op::Sum | Op::Avg, ..) => a.iter().zip(b).map(|(a, b)| self.math("add", a, b)).collect(),
            (Op::Prod, [a, b], [c, d]) => {
                let [ac, bd, ad, bc] = [(a, c), (b, d), (a, d), (b, c)].map(|(x, y)| self.math("mul", x, y));
                vec![self.math("sub", &ac, &bd), self.math("add", &ad, &bc)]
            }
            (Op::Prod, ..) => vec![self.math("mul", &a[0], &b[0])],
            (Op::Min | Op::Max, ..) => {
                let (a, b, test) = (&a[0], &b[0], if self.op == Op::Min { "lt" } else { "gt" });
                let mut first = self.code.add('p', &format!("setp.{test}.{}", self.kind), &[a, b]);
                if self.class != 'l' {
                    let is_nan = self.code.add('p', &format!("setp.nan.{}", self.kind), &[a, a]);
                    first = self.code.add('p', "or.pred", &[&first, &is_nan]);
                }
                vec![self.code.add(self.class, &format!("selp.{}", self.kind), &[a, b, &first])]
            }
        }
    }

    fn average(&mut self, sum: Value) -> Value {
        if self.class != 'l' {
            let terms = match self.class {
                'f' => format!("0f{:08X}", (self.terms as f32).to_bits()),
                _ => format!("0d{:016X}", (self.terms as f64).to_bits()),
            };
            return sum.iter().map(|part| self.math("div", part, &terms)).collect();
        }
        let [carry, rest] = ["div", "rem"].map(|name| self.math(name, &sum[1], &self.terms.to_string()));
        let mut quotient = self.math("add", &sum[0], &carry);
        // A remainder of the other sign means that the true quotient is nearer to zero.
        for (own, other, change) in
            [("gt", "lt", "-1"), ("lt", "gt", "1")].into_iter().take(2 * usize::from(self.kind == "s64"))
        {
            let own = self.code.add('p', &format!("setp.{own}.s64"), &[&quotient, "0"]);
            let other = self.code.add('p', &format!("setp.{other}.s64"), &[&rest, "0"]);
            let both = self.code.add('p', "and.pred", &[&own, &other]);
            let change = self.code.add('l', "selp.s64", &[change, "0", &both]);
            quotient = self.math("add", &quotient, &change);
        }
        vec![quotient]
    }

    fn store(&mut self, address: &str, value: &Value) {
        let (place, stored, code) = (format!("[{address}]"), self.stored(), &mut *self.code);
        match self.dtype {
            DType::F16 => {
                let bits = code.add('h', "cvt.rn.f16.f32", &[&value[0]]);
                code.store("b16", &place, &bits);
            }
            // To the nearest, and to even on a tie. The instruction for this needs a newer GPU.
            DType::BF16 => {
                let bits = code.add('r', "mov.b32", &[&value[0]]);
                let high = code.add('r', "shr.u32", &[&bits, "16"]);
                let odd = code.add('r', "and.b32", &[&high, "1"]);
                let half = code.add('r', "add.u32", &[&odd, "32767"]);
                let rounded = code.add('r', "add.u32", &[&bits, &half]);
                let rounded = code.add('r', "shr.u32", &[&rounded, "16"]);
                let is_nan = code.add('p', "setp.nan.f32", &[&value[0], &value[0]]);
                let bits = code.add('r', "selp.b32", &["32704", &rounded, &is_nan]);
                code.store("u16", &place, &bits);
            }
            _ => (0..).zip(value).for_each(|(at, part)| {
                code.store(&stored, &format!("[{address}+{}]", at * self.dtype.size() / 2), part)
            }),
        }
    }
}

impl Kernel {
    pub fn ptx(&self) -> String {
        let mut code = Code::default();
        let [to, from, count, a, b, c] =
            [0, 1, 2, 3, 4, 5].map(|at| code.add('l', "ld.param.u64", &[&format!("[argument{at}]")]));
        let [to, from] = [to, from].map(|address| code.add('l', "cvta.to.global.u64", &[&address]));
        let [block, thread] = ["%ctaid.x", "%tid.x"].map(|special| {
            let narrow = code.add('r', "mov.u32", &[special]);
            code.add('l', "cvt.u64.u32", &[&narrow])
        });
        let index = code.add('l', "mad.lo.u64", &[&block, &THREADS.to_string(), &thread]);
        let beyond = code.add('p', "setp.ge.u64", &[&index, &count]);
        code.text += &format!("    @{beyond} ret;\n");
        match *self {
            Kernel::CopyRows(unit) => {
                let [row, column] = ["div.u64", "rem.u64"].map(|name| code.add('l', name, &[&index, &a]));
                let [to, from] = [(to, b), (from, c)].map(|(start, pitch)| {
                    let start = code.add('l', "mad.lo.u64", &[&row, &pitch, &start]);
                    format!("[{}]", code.add('l', "mad.lo.u64", &[&column, &unit.to_string(), &start]))
                });
                let value = code.add('l', &format!("ld.global.u{}", 8 * unit), &[&from]);
                code.store(&format!("u{}", 8 * unit), &to, &value);
            }
            Kernel::Fold { dtype, op, ref merges } => {
                let (class, kind) = match dtype {
                    DType::F16 | DType::BF16 | DType::F32 | DType::Complex64 => ('f', "f32"),
                    DType::F64 | DType::Complex128 => ('d', "f64"),
                    DType::I8 | DType::I16 | DType::I32 | DType::I64 => ('l', "s64"),
                    _ => ('l', "u64"),
                };
                let [to, mut from] =
                    [to, from].map(|start| code.add('l', "mad.lo.u64", &[&index, &dtype.size().to_string(), &start]));
                let (mut fold, mut stack) =
                    (Fold { code: &mut code, dtype, op, terms: merges.len(), class, kind }, Vec::new());
                for &merges in merges {
                    let mut value = fold.load(&from);
                    for left in stack.split_off(stack.len() - usize::from(merges)).iter().rev() {
                        value = fold.combine(left, &value);
                    }
                    stack.push(value);
                    from = fold.code.add('l', "add.u64", &[&from, &a]);
                }
                let result = if op == Op::Avg { fold.average(stack.remove(0)) } else { stack.remove(0) };
                fold.store(&to, &result);
            }
        }
        let arguments = (0..6).map(|at| format!(".param .u64 argument{at}")).collect::<Vec<_>>().join(", ");
        let registers =
            CLASSES.map(|(class, kind)| format!("    .reg .{kind} %{class}<{}>;\n", code.registers + 1)).concat();
        format!(
            ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry reknit({arguments})\n{{\n{registers}{}    ret;\n}}\n",
            code.text
        )
    }
}
