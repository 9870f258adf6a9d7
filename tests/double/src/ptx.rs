//! An interpreter for straight-line PTX, so that the tests run the very text that a GPU would get.

use half::f16;

use crate::memory::with_memory;
use crate::rule;

#[derive(Clone, Copy)]
enum Operand {
    /// A register, plus an offset if it is an address.
    Register(usize, u64),
    Constant(u64),
    Argument(usize),
    Block,
    Thread,
}

/// A type: its letter and its bits.
type Kind = (u8, u32);

struct Instruction {
    name: &'static str,
    /// The word after the name, such as a comparison.
    variant: &'static str,
    /// The last two types that it names: the result's, and the operands'.
    kinds: [Kind; 2],
    operands: Vec<Operand>,
}

pub struct Kernel(Vec<Instruction>);

fn operand(text: &str) -> Operand {
    let text = text.trim_matches(['[', ']', ' ']);
    let (base, offset) = text.split_once('+').unwrap_or((text, "0"));
    match base {
        "%ctaid.x" => Operand::Block,
        "%tid.x" => Operand::Thread,
        _ if base.starts_with('%') => Operand::Register(base[2..].parse().unwrap(), offset.parse().unwrap()),
        _ if base.starts_with("argument") => Operand::Argument(base[8..].parse().unwrap()),
        _ if base.starts_with("0f") || base.starts_with("0d") => {
            Operand::Constant(u64::from_str_radix(&base[2..], 16).unwrap())
        }
        _ => Operand::Constant(base.parse::<i64>().unwrap() as u64),
    }
}

/// A value of `kind`, sign-extended or not.
fn extend(bits: u64, (letter, width): Kind) -> u64 {
    let unused = 64 - width;
    if letter == b's' { ((bits << unused) as i64 >> unused) as u64 } else { bits << unused >> unused }
}

/// Rounding a double's sum, product or quotient of two singles gives the single's own.
fn to_float(bits: u64, width: u32) -> f64 {
    match width {
        16 => f16::from_bits(bits as u16).into(),
        32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

fn from_float(value: f64, width: u32) -> u64 {
    match width {
        16 => f16::from_f32(value as f32).to_bits().into(),
        32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

impl Kernel {
    pub fn parse(source: &str) -> Kernel {
        let lines = String::leak(source.into()).lines().filter_map(|line| line.trim().strip_suffix(';'));
        let instruction = |line: &'static str| {
            let (word, operands) = line.split_once(' ')?;
            let (word, operands) = word.strip_prefix('@').map_or((word, operands), |predicate| ("ret.b32", predicate));
            let mut words = word.split('.');
            let kinds: Vec<Kind> =
                word.split('.').filter_map(|word| Some((*word.as_bytes().first()?, word[1..].parse().ok()?))).collect();
            let kinds = [kinds.first(), kinds.last()].map(|kind| *kind.unwrap_or(&(b'b', 1)));
            Some(Instruction {
                name: words.next()?,
                variant: words.next()?,
                kinds,
                operands: operands.split(',').map(operand).collect(),
            })
        };
        Kernel(lines.filter(|line| !line.starts_with('.')).filter_map(instruction).collect())
    }

    pub fn run(&self, blocks: u32, threads: u32, arguments: [u64; 6]) {
        let mut registers = vec![0; self.0.len() + 1];
        for (block, thread) in (0..blocks).flat_map(|block| (0..threads).map(move |thread| (block, thread))) {
            for instruction in &self.0 {
                let value = |at: usize| match instruction.operands.get(at) {
                    Some(&Operand::Register(number, offset)) => u64::wrapping_add(registers[number], offset),
                    Some(&Operand::Constant(constant)) => constant,
                    Some(&Operand::Argument(number)) => arguments[number],
                    Some(Operand::Block) => block.into(),
                    Some(Operand::Thread) => thread.into(),
                    None => 0,
                };
                match (instruction.name, instruction.operands[0]) {
                    ("ret", _) if value(0) != 0 => break,
                    ("ret", _) => {}
                    ("st", _) => instruction
                        .access(value(0), |bytes| bytes.copy_from_slice(&value(1).to_le_bytes()[..bytes.len()])),
                    (_, Operand::Register(number, _)) => registers[number] = instruction.compute([1, 2, 3].map(value)),
                    (name, _) => rule!(false, "{name} writes no register"),
                }
            }
        }
    }
}

impl Instruction {
    fn access<T>(&self, address: u64, action: impl FnOnce(&mut [u8]) -> T) -> T {
        let size = self.kinds[1].1 / 8;
        rule!(address.is_multiple_of(size.into()), "a misaligned access of {size} bytes");
        with_memory(address, size as usize, action)
    }

    fn compute(&self, [a, b, c]: [u64; 3]) -> u64 {
        let [result, kind @ (letter, width)] = self.kinds;
        let (x, y) = (to_float(a, width), to_float(b, width));
        let number =
            |bits: u64| if letter == b's' { i128::from(extend(bits, kind) as i64) } else { extend(bits, kind).into() };
        let (i, j) = (number(a), number(b));
        let bits = match (self.name, self.variant, letter == b'f') {
            ("ld", "global", _) => {
                self.access(a, |bytes| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)))
            }
            ("cvt", _, true) => from_float(x, result.1),
            ("ld" | "cvta" | "mov" | "cvt", ..) => a,
            ("selp", ..) => [b, a][c as usize],
            ("setp", "nan", _) => (x.is_nan() || y.is_nan()).into(),
            ("setp", "lt", float) => if float { x < y } else { i < j }.into(),
            ("setp", "gt", float) => if float { x > y } else { i > j }.into(),
            ("setp", "ge", false) => (i >= j).into(),
            ("add", _, true) => from_float(x + y, width),
            ("sub", _, true) => from_float(x - y, width),
            ("mul", _, true) => from_float(x * y, width),
            ("div", _, true) => from_float(x / y, width),
            ("add", ..) => (i + j) as u64,
            ("mul", "lo", _) => a.wrapping_mul(b),
            ("mad", "lo", _) => a.wrapping_mul(b).wrapping_add(c),
            ("div", ..) => (i / j) as u64,
            ("rem", ..) => (i % j) as u64,
            ("shl", ..) => a << b,
            ("shr", ..) => (i >> b) as u64,
            ("and", ..) => a & b,
            ("or", ..) => a | b,
            (name, variant, _) => panic!("VIOLATION: the double does not know {name}.{variant}"),
        };
        extend(bits, result)
    }
}
