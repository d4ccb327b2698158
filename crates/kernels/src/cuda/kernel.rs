use serde::{Deserialize, Serialize};

/// A family of GPU kernels, which the self-check accepts or disables as a whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kernel {
    Norm,
    Rope,
    Swiglu,
    LogProbs,
    Sample,
    Adamw,
    /// A GEMM that adds a bias, scales or accumulates in the same launch.
    Epilogue,
    /// A GEMM of bf16 operands into an f32 result.
    WideProduct,
    /// Sorts tokens by expert.
    Sort,
    /// The grouped product, and the sum of each token's experts.
    Experts,
    FlashAttention,
    PagedAttention,
    DeltaRule,
    Graph,
}

impl Kernel {
    /// In the order of the self-check, in which each kernel's case uses only the kernels before it.
    pub const ALL: [Self; 14] = [
        Self::Norm,
        Self::Rope,
        Self::Swiglu,
        Self::LogProbs,
        Self::Sample,
        Self::Adamw,
        Self::Epilogue,
        Self::WideProduct,
        Self::Sort,
        Self::Experts,
        Self::FlashAttention,
        Self::PagedAttention,
        Self::DeltaRule,
        Self::Graph,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Norm => "RMS norm",
            Self::Rope => "RoPE",
            Self::Swiglu => "SwiGLU",
            Self::LogProbs => "log-probs",
            Self::Sample => "sampling",
            Self::Adamw => "AdamW",
            Self::Epilogue => "product with a bias, scale or sum",
            Self::WideProduct => "bf16 product into f32",
            Self::Sort => "sorting by expert",
            Self::Experts => "experts",
            Self::FlashAttention => "flash attention",
            Self::PagedAttention => "paged attention",
            Self::DeltaRule => "delta rule",
            Self::Graph => "graph replay",
        }
    }

    /// The CUDA source, which is empty for the kernels that are torch's.
    pub(crate) fn source(self) -> &'static str {
        macro_rules! joined {
            ($($file:literal),*) => { concat!(include_str!("common.cuh") $(, include_str!($file))*) };
        }
        match self {
            Self::Norm => joined!("norm.cu"),
            Self::Rope => joined!("rope.cuh", "rope.cu"),
            Self::Swiglu => joined!("swiglu.cu"),
            Self::LogProbs => joined!("softmax.cuh", "log_probs.cu"),
            Self::Sample => joined!("softmax.cuh", "sample.cu"),
            Self::Adamw => joined!("adamw.cu"),
            Self::Sort => joined!("sort.cu"),
            Self::Experts => joined!("combine.cu", "grouped.cu"),
            Self::PagedAttention => {
                joined!("rope.cuh", "paged.cu", "paged_f32.cu", "paged_bf16.cu")
            }
            Self::DeltaRule => joined!("delta.cu"),
            Self::Epilogue | Self::WideProduct | Self::FlashAttention | Self::Graph => "",
        }
    }
}

/// What a kernel's source is compiled for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    pub kernel: Kernel,
    pub is_bf16: bool,
    /// H, G, d, e, and the query heads of one warp.
    pub heads: Option<[usize; 5]>,
}

impl Variant {
    pub fn source(self) -> String {
        let names = ["QUERY_HEADS", "KEY_VALUE_HEADS", "WIDTH", "VALUE_WIDTH", "HEADS"];
        let sizes = names.iter().zip(self.heads.into_iter().flatten());
        let sizes: String = sizes.map(|(name, size)| format!("#define {name} {size}\n")).collect();
        let (is_bf16, source) = (u8::from(self.is_bf16), self.kernel.source());
        format!("#define IS_BF16 {is_bf16}\n{sizes}{source}")
    }
}
