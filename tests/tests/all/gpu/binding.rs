//! The binding and the kernels, against the libraries, headers and assembler in NVIDIA's wheels.

use std::path::PathBuf;
use std::process::Command;

use reknit_collectives::{DType, Kernel, Op, binding_conditions};
use reknit_tests::Process;

use super::lines_with;
use crate::REKNIT;

fn nvidia(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("NVIDIA_FILES").expect("set NVIDIA_FILES to what scripts/find-nccl prints"))
        .join(path)
}

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn the_real_libraries_load_with_every_symbol() {
    for (wheel, expected) in [("oldest", "2.18.1"), ("nccl", "2.28.9, with revoke"), ("newest", "2.32.7, with revoke")]
    {
        let mut doctor = Process::command(REKNIT, "doctor");
        let doctor = Process::spawn(doctor.env("LD_LIBRARY_PATH", nvidia(&format!("{wheel}/nvidia/nccl/lib"))));
        doctor.wait();
        assert_eq!(lines_with(&doctor, expected).len(), 1, "{:?}", doctor.stdout());
    }
}

#[test]
fn signatures_layouts_and_constants_are_those_of_the_headers() {
    let prelude = "#include <cuda.h>\n#include <nccl.h>\n#include <cstddef>\n#include <cstdio>\n#include <vector>\n\
        using Sizes = std::vector<size_t>;\n\
        template <class R, class... A> Sizes sizes(R (*)(A...)) { return {sizeof(R), sizeof(A)...}; }\n\
        #define CHECK(...) if (!(__VA_ARGS__)) { puts(#__VA_ARGS__); failed = 1; }\n\
        int main() { int failed = 0; ncclConfig_t config = NCCL_CONFIG_INITIALIZER;\n";
    for (wheel, lacks) in [("oldest", &["Revoke"][..]), ("nccl", &[]), ("newest", &[])] {
        let conditions = binding_conditions().into_iter().filter(|one| !lacks.iter().any(|newer| one.contains(newer)));
        let checks: Vec<_> = conditions.map(|condition| format!("CHECK({condition})\n")).collect();
        assert!(checks.len() > 60);
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("check.cpp"), format!("{prelude}{}return failed; }}\n", checks.concat()))
            .unwrap();
        let includes = [
            &format!("{wheel}/nvidia/nccl"),
            "runtime/nvidia/cuda_runtime",
            "nvcc/nvidia/cuda_nvcc",
            "cccl/nvidia/cuda_cccl",
        ];
        let includes = includes.map(|package| format!("-I{}/include", nvidia(package).display()));
        succeed(
            Command::new("c++")
                .args(["-std=c++17", "-w", "check.cpp", "-o", "check"])
                .args(includes)
                .current_dir(&folder),
        );
        succeed(&mut Command::new(folder.path().join("check")));
    }
}

#[test]
fn nvidias_assembler_accepts_every_kernel() {
    use DType::*;
    let dtypes = [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Complex64, Complex128];
    let folds =
        dtypes.into_iter().flat_map(|dtype| Op::ALL.map(|op| Kernel::Fold { dtype, op, merges: vec![0, 1, 0, 2] }));
    let folder = tempfile::tempdir().unwrap();
    for (kernel, gpu) in
        folds.chain([1, 2, 4, 8].map(Kernel::CopyRows)).zip(["sm_70", "sm_90", "sm_120"].iter().cycle())
    {
        std::fs::write(folder.path().join("kernel.ptx"), kernel.ptx()).unwrap();
        let mut assemble = Command::new(nvidia("nvcc/nvidia/cuda_nvcc/bin/ptxas"));
        succeed(assemble.args(["--gpu-name", gpu, "kernel.ptx"]).current_dir(&folder));
    }
}
