//! Dispatch: which version of a kernel runs on a tensor.

use tch::{Device, Kind, Tensor};

use crate::cpu::Isa;
use crate::cuda::Gpu;

/// Every kernel matches on this in full, so a new device's variant shows where it is missing.
#[derive(Clone, Copy)]
pub(crate) enum Backend {
    Cpu(Isa),
    /// The version in `cuda` if there is one that takes the tensor, and otherwise the plain twin.
    Plain,
}

impl Backend {
    pub fn of(tensor: &Tensor) -> Self {
        match (tensor.device(), tensor.kind()) {
            (device, _) if Gpu::current(device).is_some() => Self::Plain,
            (Device::Cpu, Kind::Float | Kind::BFloat16) => Self::Cpu(Isa::best()),
            _ => Self::Plain,
        }
    }

    /// The backend of a GEMM. AMX multiplies bf16 several times as fast as vector instructions can,
    /// and only torch uses it.
    pub fn of_gemm(tensor: &Tensor) -> Self {
        match Self::of(tensor) {
            Self::Cpu(isa) if tensor.kind() == Kind::BFloat16 && isa.has_amx() => Self::Plain,
            route => route,
        }
    }
}
