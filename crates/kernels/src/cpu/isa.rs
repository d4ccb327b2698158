use std::sync::LazyLock;

/// Proof that this CPU has an instruction set: only detection makes one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Isa(Level);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
    /// AVX-512's shapes in portable code, so that any machine tests them.
    #[cfg(test)]
    WidePortable,
}

impl Isa {
    /// Every instruction set of this CPU, widest first.
    pub fn available() -> Vec<Self> {
        let mut found = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            if is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl")
            {
                if is_x86_feature_detected!("avx512bf16") {
                    found.push(Self(Level::Avx512Bf16));
                }
                found.push(Self(Level::Avx512));
            }
            found.push(Self(Level::Avx2));
        }
        found.push(Self(Level::Portable));
        #[cfg(test)]
        found.push(Self(Level::WidePortable));
        found
    }

    /// The widest one, unless torch's `ATEN_CPU_CAPABILITY` names another.
    pub fn best() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| {
            let available = Isa::available();
            let wanted = match std::env::var("ATEN_CPU_CAPABILITY").as_deref() {
                Ok("avx2") => "AVX2",
                Ok("default") => "portable",
                _ => return available[0],
            };
            *available.iter().find(|isa| isa.name() == wanted).unwrap_or(&available[0])
        });
        *BEST
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 | Level::Avx512 => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "AVX2",
            _ => "portable",
        }
    }

    /// The floats in a vector.
    pub(super) fn lanes(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 | Level::Avx512 => 16,
            #[cfg(test)]
            Level::WidePortable => 16,
            _ => 8,
        }
    }

    pub fn has_bf16(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 => true,
            _ => false,
        }
    }

    /// Whether the CPU also has Intel's matrix unit for bf16.
    pub fn has_amx(self) -> bool {
        // In a virtual machine, each `cpuid` takes microseconds.
        static HAS_AMX: LazyLock<bool> = LazyLock::new(|| cpuid(7)[3] >> 22 & 1 == 1);
        self.has_bf16() && *HAS_AMX
    }

    pub(super) fn level(self) -> Level {
        self.0
    }

    /// Compiles `body` for this instruction set and runs it.
    ///
    /// Only code that is inlined gets the wider vectors, so mark the closure, and whatever it
    /// calls in its loops, `#[inline(always)]`.
    #[inline(always)]
    pub fn run<R>(self, body: impl FnOnce() -> R) -> R {
        match self.0 {
            // SAFETY: `available` detected these features before it made `self`.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 | Level::Avx512 => unsafe { with_avx512(body) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { with_avx2(body) },
            _ => body(),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")]
pub(super) fn with_avx512_bf16<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")]
pub(super) fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
pub(super) fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// The L2 cache of one core: from 256 KB on Skylake to 2 MB on Sapphire Rapids. It decides how
/// work is cut up, never how it rounds.
pub(super) fn l2_cache_bytes() -> usize {
    static KILOBYTES: LazyLock<u32> = LazyLock::new(|| match cpuid(0x8000_0006)[2] >> 16 {
        0 => 512,
        // Intel's virtual machines may report 256 KB here, but no core with AVX-512 has so little.
        256 if Isa::available()[0].name() == "AVX-512" => 1024,
        size => size.clamp(256, 2048),
    });
    *KILOBYTES as usize * 1024
}

/// The four registers of a leaf that every x86-64 CPU with AVX2 has, or zeros on other CPUs.
fn cpuid(_leaf: u32) -> [u32; 4] {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: every x86-64 CPU has the instruction. Newer compilers call it safe.
        #[allow(unused_unsafe)]
        let found = unsafe { std::arch::x86_64::__cpuid_count(_leaf, 0) };
        return [found.eax, found.ebx, found.ecx, found.edx];
    }
    [0; 4]
}
